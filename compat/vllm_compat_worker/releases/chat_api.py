"""Run the release's own chat handler as far as the point where it would call an engine."""

from __future__ import annotations

import asyncio
import inspect
import sys
import types
from collections.abc import Awaitable, Callable
from typing import Any

import vllm

from .server_api import part

PLACES = {
    "ChatCompletionRequest": ("openai.chat_completion.protocol", "openai.protocol"),
    "OpenAIServingChat": ("openai.chat_completion.serving", "openai.serving_chat"),
    "OpenAIServingModels": ("openai.models.serving", "openai.serving_models"),
    "BaseModelPath": ("openai.models.protocol", "openai.serving_models", "openai.serving_engine"),
    "OpenAIModelRegistry": ("openai.models.serving",),
    "OpenAIServingRender": ("serve.render.serving",),
    "OnlineRenderer": (".renderers.online_renderer",),
}
SERVED_NAME = "model"
# Conversations are judged for what the template does, not for their length.
CONTEXT_LENGTH = 2**22


class ReachedEngine(BaseException):
    """Carries the prompt out past the handler's own `except Exception`."""


class RequestRejected(Exception):
    """The handler answered with an error response of its own."""


class ChatHandler:
    def __init__(self, folder: str, trust: bool) -> None:
        options = {"enforce_eager": True, "trust_remote_code": trust, "dtype": "float32"}
        self.config = vllm.EngineArgs(model=folder, **options).create_engine_config()
        self.config.model_config.max_model_len = CONTEXT_LENGTH
        self.loop = asyncio.new_event_loop()
        self.request_class = find("ChatCompletionRequest")
        self.known: dict[str, Any] = {
            "model_config": self.config.model_config,
            "served_model_names": [SERVED_NAME],
            "response_role": "assistant",
            "chat_template_content_format": "auto",
        }
        self.tokenizer = self._load_tokenizer(folder, trust)
        self.handler, self.handle = self.loop.run_until_complete(self._build())
        self.handler.create_error_response = _raise_the_cause

    def token_ids(
        self, body: dict[str, Any], template: str | None, content_format: str = "auto"
    ) -> list[int]:
        request = self.request_class(model=SERVED_NAME, **body)
        # "auto" asks for a parser of the model's answers, which has no part in the prompt.
        request.tool_choice = None
        self._use_template(template, content_format)
        try:
            _, (prompt,) = self.loop.run_until_complete(self.handle(request))
        except ReachedEngine as reached:
            prompt = reached.args[0]
        return list(
            prompt["prompt_token_ids"] if isinstance(prompt, dict) else prompt.prompt_token_ids
        )

    def _use_template(self, template: str | None, content_format: str) -> None:
        """Set the template: on the renderer in later releases, and on the handler in earlier ones."""
        settings, renderer = self.handler, self.known.get("renderer")
        if configure := getattr(renderer, "set_chat_template_config", None):
            settings = type(self.handler.chat_template_config)()
        settings.chat_template, settings.chat_template_content_format = template, content_format
        if configure:
            configure(settings)

    def _load_tokenizer(self, folder: str, trust: bool) -> Any:
        if make_renderer := part("renderer_from_config", "renderers.registry"):
            takes_model_config = "ModelConfig" in str(inspect.signature(make_renderer))
            config = self.config.model_config if takes_model_config else self.config
            self.known["renderer"] = make_renderer(config)
            return self.known["renderer"].tokenizer
        get = part("get_tokenizer", "tokenizers", "transformers_utils.tokenizer")
        return get(folder, trust_remote_code=trust)

    async def _build(self) -> tuple[Any, Callable[[Any], Awaitable[Any]]]:
        known = self.known
        names = ("engine", "async_engine_client", "engine_client")
        known.update(dict.fromkeys(names, self._absent_engine()))
        if path_class := find("BaseModelPath"):
            known["base_model_paths"] = [path_class(name=SERVED_NAME, model_path=SERVED_NAME)]
        if registry_class := find("OpenAIModelRegistry"):
            known["model_registry"] = _construct(registry_class, known)
        renderer_class = find("OnlineRenderer") or find("OpenAIServingRender")
        if hasattr(renderer_class, "render_chat"):
            renderer = _construct(renderer_class, known)
            return renderer, renderer.render_chat
        if models_class := find("OpenAIServingModels"):
            known["models"] = _construct(models_class, known)
        serving = _construct(find("OpenAIServingChat"), known)
        return serving, serving.create_chat_completion

    def _absent_engine(self) -> Any:
        def answer(value: Any) -> Callable[..., Awaitable[Any]]:
            return lambda *args, **kwargs: asyncio.sleep(0, value)

        def generate(prompt: Any, *args: Any, **kwargs: Any) -> None:
            raise ReachedEngine(prompt)

        processor = types.SimpleNamespace(
            tokenizer=self.tokenizer, process_inputs=lambda _, prompt, *a, **k: generate(prompt)
        )
        return types.SimpleNamespace(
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
