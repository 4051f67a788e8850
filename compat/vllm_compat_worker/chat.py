"""Render conversations as `vllm serve` does, or as a client that calls transformers does."""

from __future__ import annotations

import resource
from pathlib import Path
from typing import Any

import transformers

MAX_PROMPT_CHARACTERS = 4_000_000
_open: dict[str, Any] = {}


def open_tokenizer(folder: str, trust: bool) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    _open["tokenizer"] = tokenizer
    return {
        "template": tokenizer.chat_template,
        "falls_back_to_default": hasattr(type(tokenizer), "default_chat_template"),
        "bos": tokenizer.bos_token_id,
        "eos": tokenizer.eos_token_id,
        "added": tokenizer.get_added_vocab(),
    }


def open_server_path(folder: str, trust: bool) -> bool:
    """Return whether a reproduction can take the same path through `LLM.chat`."""
    from .releases.chat_api import ChatHandler, offline_chat_has_tools

    _open["handler"] = ChatHandler(folder, trust)
    return offline_chat_has_tools()


def limit_memory(extra_bytes: int) -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + extra_bytes,) * 2)


def render(
    request: dict[str, Any], template: str | None, via: str, content_format: str
) -> dict[str, Any]:
    tokenizer = _open["tokenizer"]
    if via == "vllm":
        ids = _open["handler"].token_ids(request, template, content_format)
        text = _open["handler"].tokenizer.decode(ids, skip_special_tokens=False)
    else:
        text = tokenizer.apply_chat_template(
            request["messages"],
            chat_template=template,
            tokenize=False,
            add_generation_prompt=request.get("add_generation_prompt", True),
            **({"tools": request["tools"]} if "tools" in request else {}),
            **request.get("chat_template_kwargs", {}),
        )
        ids = tokenize(text[:200])
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise MemoryError(f"the prompt has {len(text):,} characters")
    return {"text": text, "first_ids": ids[:4]}


def tokenize(text: str) -> list[int]:
    return list(_open["tokenizer"].encode(text, add_special_tokens=False))
