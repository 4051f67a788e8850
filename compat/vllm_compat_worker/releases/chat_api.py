"""Run the release's own request handlers as far as the point where they would call an engine."""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
import sys
import types
from collections.abc import Awaitable, Callable
from typing import Any

import vllm
from starlette.requests import Request

from .engine_api import as_objects
from .server_api import part

PLACES = {
    "ChatCompletionRequest": ("openai.chat_completion.protocol", "openai.protocol"),
    "OpenAIServingChat": ("openai.chat_completion.serving", "openai.serving_chat"),
    "CompletionRequest": ("openai.completion.protocol", "openai.protocol"),
    "OpenAIServingCompletion": ("openai.completion.serving", "openai.serving_completion"),
    "OpenAIServingModels": ("openai.models.serving", "openai.serving_models"),
    "BaseModelPath": ("openai.models.protocol", "openai.serving_models", "openai.serving_engine"),
    "OpenAIModelRegistry": ("openai.models.serving",),
    "OpenAIServingRender": ("serve.render.serving",),
    "OnlineRenderer": (".renderers.online_renderer",),
}
SERVED_NAME = "model"
# Conversations are judged for what the template does, not for their length.
CONTEXT_LENGTH = 2**22
# Each of a renderer's threads gets a copy of the tokenizer, and requests come one at a time.
OPTIONS = {"enforce_eager": True, "dtype": "float32", "renderer_num_workers": 1}


class ReachedEngine(BaseException):
    """Carries the prompt and its sampling parameters out past the handler's own `except Exception`."""


class RequestRejected(Exception):
    """The handler answered with an error response of its own."""


class ChatHandler:
    """The handlers of /v1/chat/completions and /v1/completions. They need no weights."""

    def __init__(self, folder: str, options: dict[str, Any], adapter: str | None = None) -> None:
        known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
        options = {**OPTIONS, **as_objects(options)}
        arguments = vllm.EngineArgs(folder, **{k: v for k, v in options.items() if k in known})
        self.config = arguments.create_engine_config()
        self.config.model_config.max_model_len = CONTEXT_LENGTH
        self.loop = asyncio.new_event_loop()
        self.known: dict[str, Any] = {
            "model_config": self.config.model_config,
            "served_model_names": [SERVED_NAME],
            "response_role": "assistant",
            "chat_template_content_format": "auto",
        }
        self.tokenizer = self._load_tokenizer(adapter)
        self.loop.run_until_complete(self._build())

    def chat(
        self, body: dict[str, Any], template: str | None, content_format: str = "auto"
    ) -> tuple[list[int], Any]:
        """Return the prompt's ids and the sampling parameters that reach the engine."""
        request = find("ChatCompletionRequest")(model=SERVED_NAME, **body)
        # "auto" asks for a parser of the model's answers, which has no part in the prompt.
        request.tool_choice = None
        self._use_template(template, content_format)
        return self._reach_engine(self._chat.create_chat_completion(request))

    def complete(self, body: dict[str, Any]) -> tuple[list[int], Any]:
        """As `chat`, for a request with a plain `prompt`."""
        request = find("CompletionRequest")(model=SERVED_NAME, **body)
        raw = Request({"type": "http", "headers": []})
        return self._reach_engine(self._completion.create_completion(request, raw))

    def stop_tokens(self, sampling: Any) -> list[int]:
        """Return the ids that end an answer, once the engine has added the checkpoint's."""
        config, end = self.config.model_config, self.tokenizer.eos_token_id
        read = getattr(type(config), "try_get_generation_config", None)
        read = read or part("_load_generation_config_dict", "engine.llm_engine")
        sampling.update_from_generation_config(read(config), end)
        return sorted({end, *sampling.stop_token_ids} - {None})

    def _reach_engine(self, handling: Awaitable[Any]) -> tuple[list[int], Any]:
        try:
            reply = self.loop.run_until_complete(handling)
        except ReachedEngine as reached:
            prompt, sampling = reached.args
            ids = (
                prompt["prompt_token_ids"] if isinstance(prompt, dict) else prompt.prompt_token_ids
            )
            return list(ids), sampling
        raise RequestRejected(reply)

    def _use_template(self, template: str | None, content_format: str) -> None:
        """Set the template: on the renderer in later releases, and on the handler in earlier ones."""
        settings, renderer = self._template_owner, self.known.get("renderer")
        if configure := getattr(renderer, "set_chat_template_config", None):
            settings = type(settings.chat_template_config)()
        settings.chat_template, settings.chat_template_content_format = template, content_format
        if configure:
            configure(settings)

    def _load_tokenizer(self, adapter: str | None) -> Any:
        model = self.config.model_config
        if make_renderer := part("renderer_from_config", "renderers.registry"):
            takes_model_config = "ModelConfig" in str(inspect.signature(make_renderer))
            self.known["renderer"] = make_renderer(model if takes_model_config else self.config)
            return self.known["renderer"].tokenizer
        homes = "tokenizers", "transformers_utils.tokenizer"
        # Earlier releases serve an adapter with its own tokenizer, if it has one.
        source = adapter if adapter and part("get_lora_tokenizer", *homes) else model.tokenizer
        return part("get_tokenizer", *homes)(
            source, tokenizer_mode=model.tokenizer_mode, trust_remote_code=model.trust_remote_code
        )

    async def _build(self) -> None:
        known, renderer = self.known, None
        names = ("engine", "async_engine_client", "engine_client")
        known.update(dict.fromkeys(names, self._absent_engine()))
        if path_class := find("BaseModelPath"):
            known["base_model_paths"] = [path_class(name=SERVED_NAME, model_path=SERVED_NAME)]
        if registry_class := find("OpenAIModelRegistry"):
            known["model_registry"] = _construct(registry_class, known)
        renderer_class = find("OnlineRenderer") or find("OpenAIServingRender")
        if hasattr(renderer_class, "render_chat"):
            renderer = _construct(renderer_class, known)
            known.update(online_renderer=renderer, openai_serving_render=renderer)
        if models_class := find("OpenAIServingModels"):
            known["models"] = _construct(models_class, known)
        self._chat = _construct(find("OpenAIServingChat"), known)
        self._completion = _construct(find("OpenAIServingCompletion"), known)
        self._template_owner = renderer or self._chat
        for handler in (self._template_owner, self._chat, self._completion):
            handler.create_error_response = _raise_the_cause

    def _absent_engine(self) -> Any:
        def answer(value: Any) -> Callable[..., Awaitable[Any]]:
            return lambda *args, **kwargs: asyncio.sleep(0, value)

        def generate(prompt: Any, sampling: Any, *args: Any, **kwargs: Any) -> None:
            raise ReachedEngine(prompt, sampling)

        processor = types.SimpleNamespace(
            tokenizer=self.tokenizer, process_inputs=lambda _, *given, **named: generate(*given)
        )
        return types.SimpleNamespace(
            check_admission=lambda *args: None,
            errored=False,
            generate=generate,
            get_decoding_config=answer(getattr(self.config, "decoding_config", None)),
            get_tokenizer=answer(self.tokenizer),
            input_processor=processor,
            io_processor=None,
            is_tracing_enabled=answer(False),
            model_config=self.config.model_config,
            processor=processor,
            renderer=self.known.get("renderer"),
            vllm_config=self.config,
        )


def find(name: str) -> Any:
    return part(name, *(p[1:] if p.startswith(".") else f"entrypoints.{p}" for p in PLACES[name]))


def _construct(kind: Any, known: dict[str, Any]) -> Any:
    """Pass what we know by name, and None for any other required argument."""
    parameters = inspect.signature(kind).parameters.values()
    wanted = [p.name for p in parameters if p.name in known or p.default is p.empty]
    return kind(**{name: known.get(name) for name in wanted})


def _raise_the_cause(message: Any, *args: Any, **kwargs: Any) -> None:
    """Raise in place of making an error response, which would lose the traceback."""
    cause = message if isinstance(message, BaseException) else sys.exc_info()[1]
    raise cause or RequestRejected(message)
