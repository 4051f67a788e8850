"""Render conversations as a client that calls transformers does."""

from __future__ import annotations

import resource
from pathlib import Path
from typing import Any

import transformers

from .. import protocol
from ..protocol import Json, Prompt, TokenizerFacts, Tokens, implements

MAX_PROMPT_CHARACTERS = 4_000_000


@implements(protocol.open_tokenizer)
def open_tokenizer(folder: Path, trust: bool) -> Any:
    return transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust)


@implements(protocol.describe_tokenizer)
def describe_tokenizer(tokenizer: Any) -> TokenizerFacts:
    return {
        "template": tokenizer.chat_template,
        "falls_back_to_default": hasattr(type(tokenizer), "default_chat_template"),
        "bos": tokenizer.bos_token_id,
        "eos": tokenizer.eos_token_id,
        "added": tokenizer.get_added_vocab(),
    }


@implements(protocol.tokenize)
def tokenize(tokenizer: Any, text: str) -> Tokens:
    return list(tokenizer.encode(text, add_special_tokens=False))


@implements(protocol.limit_memory)
def limit_memory(extra_bytes: int) -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY or in_use + extra_bytes < limit:
        resource.setrlimit(resource.RLIMIT_AS, (in_use + extra_bytes,) * 2)


@implements(protocol.render_with_transformers)
def render_with_transformers(tokenizer: Any, request: Json, template: str | None) -> Prompt:
    options: Json = {k: request[k] for k in ("tools", "add_generation_prompt") if k in request}
    options = {"add_generation_prompt": True, **options, **request.get("chat_template_kwargs", {})}
    options.update(chat_template=template, tokenize=False)
    text = tokenizer.apply_chat_template(request["messages"], **options)
    return as_prompt(text, tokenize(tokenizer, text[:200]))


def as_prompt(text: str, ids: Tokens) -> Prompt:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise MemoryError(f"the prompt has {len(text):,} characters")
    return {"text": text, "first_ids": ids[:4]}
