"""What `vllm serve` makes of a request, before any engine sees it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers

from .. import protocol
from ..protocol import Json, Prompt, Reading, ServedChat, implements
from ..releases.chat_api import CONTEXT_LENGTH, ChatHandler
from ..releases.detokenizers import detokenize
from .chat import as_prompt


@implements(protocol.open_chat_handler)
def open_chat_handler(folder: Path, options: Json, adapter: Path | None) -> Any:
    return ChatHandler(str(folder), options, str(adapter) if adapter else None)


@implements(protocol.render_as_server)
def render_as_server(
    handler: Any, request: Json, template: str | None, content_format: str
) -> Prompt:
    ids, _ = handler.chat(request, template, content_format)
    return as_prompt(handler.tokenizer.decode(ids, skip_special_tokens=False), ids)


@implements(protocol.read_as_served)
def read_as_served(handler: Any, texts: list[str], with_text: bool) -> list[Reading]:
    """How /v1/completions reads each text, and what a client gets if the model writes those ids."""

    def ids_of(text: str, add_special_tokens: bool) -> list[int]:
        body = {"prompt": text, "add_special_tokens": add_special_tokens}
        return list(handler.complete(body)[0])

    prompt, sampling = handler.complete({"prompt": "Say:"})
    return [
        {
            "ids": (ids := ids_of(text, False)),
            "whole": ids_of(text, True),
            "pieces": list(map(str, handler.tokenizer.convert_ids_to_tokens(ids))),
            "text": detokenize(handler.tokenizer, prompt, ids, sampling) if with_text else None,
        }
        for text in texts
    ]


@implements(protocol.served_vocabulary)
def served_vocabulary(handler: Any, tokens: list[str]) -> tuple[int, dict[str, int | None]]:
    """One more than the tokenizer's highest id, and the id that it has for each of `tokens`."""
    vocabulary = handler.tokenizer.get_vocab()
    return max(vocabulary.values()) + 1, {token: vocabulary.get(token) for token in tokens}


@implements(protocol.served_sampling)
def served_sampling(handler: Any, fields: Json) -> Json:
    """The sampling parameters of a chat request with only these fields. No cap is None."""
    # A base model has no template, and Mistral's tokenizers take none.
    takes_template = isinstance(handler.tokenizer, transformers.PreTrainedTokenizerBase)
    body = {"messages": [{"role": "user", "content": "Hello"}], **fields}
    _, sampling = handler.chat(body, "{{ 'Hello' }}" if takes_template else None)
    names = getattr(sampling, "__struct_fields__", None) or vars(sampling)
    values = {name: getattr(sampling, name) for name in names if name[0] != "_"}
    if (values["max_tokens"] or CONTEXT_LENGTH) > CONTEXT_LENGTH // 2:
        values["max_tokens"] = None
    values["top_k"] = max(values["top_k"], 0)  # Releases spell "off" as -1 or 0.
    plain = (int, float, type(None))
    return {name: v for name, v in values.items() if isinstance(v, plain) or name == "stop"}


@implements(protocol.served_chat)
def served_chat(handler: Any, request: Json, template: str | None) -> ServedChat:
    ids, sampling = handler.chat(request, template)
    is_usual = isinstance(handler.tokenizer, transformers.PreTrainedTokenizerBase)
    as_it_is = {"clean_up_tokenization_spaces": False} if is_usual else {}
    return {
        "ids": ids,
        "text": handler.tokenizer.decode(ids, skip_special_tokens=False, **as_it_is),
        "stops": handler.stop_tokens(sampling),
        "stop_texts": list(sampling.stop),
        "size": len(handler.tokenizer),
    }
