"""Find the parts of `vllm serve`, wherever a release keeps them."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

MODULES = (
    "entrypoints.launchers.api_server.entry",
    "entrypoints.launchers.api_server.app_state",
    "entrypoints.launchers.app",
    "entrypoints.common.cli_args",
    "entrypoints.openai.api_server",
    "entrypoints.openai.cli_args",
)
PARSER_CLASS = ("FlexibleArgumentParser", "utils.argparse_utils", "utils")
MANAGERS = {
    "tool": ("ToolParserManager", "tool_parsers", "entrypoints.openai.tool_parsers"),
    "reasoning": ("ReasoningParserManager", "reasoning", "entrypoints.openai.reasoning_parsers"),
}


@functools.cache
def part(name: str, *modules: str) -> Any:
    """Return `name` from the first of these modules that has it, or None."""
    for module in modules or MODULES:
        try:
            if found := getattr(importlib.import_module(f"vllm.{module}"), name, None):
                return found
        except ModuleNotFoundError as error:
            if not f"vllm.{module}".startswith(error.name or "?"):
                raise
    return None


def call_by_names(function: Callable[..., Any], **known: Any) -> Any:
    """Pass those of the known arguments that this release's function takes."""
    return function(**{n: known[n] for n in inspect.signature(function).parameters if n in known})


@functools.cache
def argument_parser() -> Any:
    return part("make_arg_parser")(part(*PARSER_CLASS)())


def parser_names(kind: str) -> list[str]:
    """Return the release's tool or reasoning parsers."""
    if (manager := part(*MANAGERS[kind])) is None:
        return []
    if hasattr(manager, "list_registered"):
        return sorted(manager.list_registered())
    return sorted(getattr(manager, f"{kind}_parsers"))


def has_second_engine() -> bool:
    """Return whether the server runs on V1 unless told otherwise."""
    return hasattr(part("AsyncLLM", "v1.engine.async_llm"), "from_vllm_config")


def has_first_engine() -> bool:
    return part("_AsyncLLMEngine", "engine.async_llm_engine") is not None
