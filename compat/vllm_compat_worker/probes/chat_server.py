"""Render conversations as `vllm serve` does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .. import protocol
from ..protocol import Json, Prompt, implements
from ..releases.chat_api import ChatHandler
from .chat import as_prompt


@implements(protocol.open_chat_handler)
def open_chat_handler(folder: Path, trust: bool) -> Any:
    return ChatHandler(str(folder), trust)


@implements(protocol.render_as_server)
def render_as_server(
    handler: Any, request: Json, template: str | None, content_format: str
) -> Prompt:
    ids = handler.token_ids(request, template, content_format)
    return as_prompt(handler.tokenizer.decode(ids, skip_special_tokens=False), ids)
