"""Put `vllm serve` together in this process, by its own functions and from its own flags."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
import os
from pathlib import Path
from typing import Any
from unittest import mock

import httpx
import jinja2
import openai
import transformers
from starlette.datastructures import State

from ..releases.chat_api import SERVED_NAME
from ..releases.server_api import (
    argument_parser,
    call_by_names,
    has_first_engine,
    has_second_engine,
    part,
)

FLAGS = (
    f"--served-model-name={SERVED_NAME}",
    "--disable-log-stats",
    "--dtype=bfloat16",
    "--enforce-eager",
)
# What an engine says that it can do, by kind of model. A release knows only some of the names.
TASKS = {
    "generate": ("generate",),
    "embed": ("embed", "token_embed", "encode"),
    "classify": ("classify", "token_classify", "score", "encode"),
    "token-scores": ("token_classify", "encode"),
}
# The arguments that only the routes read, so that the engine can stay.
ROUTE_ARGUMENTS = ("chat_template", "enable_auto_tool_choice", "tool_call_parser")


class ScriptedServer:
    """The release's app, with a client that hands it requests. It listens on no port."""

    def __init__(self) -> None:
        # As on a GPU. Some releases that have both engines choose the first one on a CPU.
        os.environ.update(VLLM_ALLOW_LONG_MAX_MODEL_LEN="1", VLLM_USE_V1="1")
        compile_each_template_once()
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        self.engine: Any = None
        self.tokenizer: Any = None
        self.parses_reasoning = False
        self._folder: Path | None = None
        self._app: Any = None
        self._engine_key = self._engine_arguments = None
        self._running = contextlib.AsyncExitStack()

    def start(self, folder: Path, flags: list[str], kind: str = "generate") -> None:
        """Start anew with these flags. Raises whatever would stop the real server."""
        if folder != self._folder:
            trust = "--trust-remote-code" in flags
            load = transformers.AutoTokenizer.from_pretrained
            self.tokenizer, self._folder = load(str(folder), trust_remote_code=trust), folder
        self.started_with = folder, flags, kind
        known = part("POOLING_TASKS", "tasks") or ()
        tasks = tuple(task for task in TASKS[kind] if task in ("generate", *known))
        self.loop.run_until_complete(self._start(folder, flags, tasks))
        if kind in ("classify", "token-scores"):
            self.core.scores = self.model_config.hf_config.num_labels

    def body_types(self, route: str) -> list[Any]:
        """Return the classes as which the route reads a body."""
        return [
            body.field_info.annotation
            for one in self._app.routes
            if getattr(one, "path", None) == route and hasattr(one, "dependant")
            for body in one.dependant.body_params
        ]

    async def _build_engine(self, args: Any, tasks: tuple[str, ...]) -> None:
        build = part("build_async_engine_client")
        if has_second_engine() and (os.environ["VLLM_USE_V1"] != "0" or not has_first_engine()):
            from .core import ScriptedCore, script_every_engine

            script_every_engine()
            ScriptedCore.tasks = tasks
            try:
                self.engine = await self._running.enter_async_context(build(args))
                self.core: Any = self.engine.engine_core
                return
            except NotImplementedError:  # Left to itself, the release would now fall back too.
                if not has_first_engine():
                    raise
        from .first_core import script_first_engine

        script_first_engine()
        args.disable_frontend_multiprocessing = True
        with mock.patch.dict(os.environ, VLLM_USE_V1="0"):
            self.engine = await self._running.enter_async_context(build(args))
        self.core = self.engine.engine.model_executor

    async def _start(self, folder: Path, flags: list[str], tasks: tuple[str, ...]) -> None:
        # The server writes into the objects that are the parser's defaults.
        args = copy.deepcopy(argument_parser().parse_args([f"--model={folder}", *FLAGS, *flags]))
        for name in ("validate_parsed_serve_args", "validate_api_server_args"):
            if validate := part(name):
                validate(args)
        self.parses_reasoning = bool(getattr(args, "reasoning_parser", None))
        key: Any = repr({k: v for k, v in vars(args).items() if k not in ROUTE_ARGUMENTS})
        if key != self._engine_key or self.engine.errored:
            self._engine_key = None
            await self._running.aclose()
            await self._build_engine(args, tasks)
            self.core.engine = self.engine
            self._engine_key, self._engine_arguments = key, args
        # Building the engine fills some of the arguments in.
        kept = self._engine_arguments
        vars(kept).update({name: getattr(args, name) for name in ROUTE_ARGUMENTS})
        holder = getattr(self.engine, "engine", self.engine)
        self.model_config = holder.model_config
        known = {
            "args": kept,
            "engine_client": self.engine,
            "model_config": self.model_config,
            "supported_tasks": tasks,
            "vllm_config": getattr(holder, "vllm_config", None),
        }
        if self._app is None:
            self._app = call_by_names(part("build_app"), **known)
            self._app_state = dict(self._app.state._state)
            transport = httpx.ASGITransport(self._app, raise_app_exceptions=False)
            address = "http://127.0.0.1"
            self.http = httpx.AsyncClient(transport=transport, base_url=address, trust_env=False)
            self.client = openai.AsyncOpenAI(
                base_url=f"{address}/v1", api_key="none", max_retries=0, http_client=self.http
            )
        self._app.state = State({**self._app_state, "args": kept, "server": mock.Mock()})
        starting = call_by_names(part("init_app_state"), state=self._app.state, **known)
        if inspect.isawaitable(starting):
            await starting


def compile_each_template_once() -> None:
    """Make Jinja remember what it compiled, since that is most of what a start costs."""
    compile_anew: Any = jinja2.Environment.compile
    compiled: dict[Any, Any] = {}

    def compile(environment: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not isinstance(source, str):
            return compile_anew(environment, source, *args, **kwargs)
        names = ("extensions", "filters", "tests")
        plain = [item for item in vars(environment).items() if isinstance(item[1], (str, bool))]
        key = source, type(environment), *plain, *(tuple(getattr(environment, n)) for n in names)
        if key not in compiled:
            compiled[key] = compile_anew(environment, source)
        return compiled[key]

    jinja2.Environment.compile = compile
