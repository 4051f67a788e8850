"""Take the argument parser out of a release's own entry point, before anything is started."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.metadata
import importlib.util
import logging
import runpy
import sys
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ..protocol import MODULE, SERVE
from .server_api import PARSER_CLASS, part


class Caught(BaseException):
    """Carries the parser out of the entry point."""


@functools.cache
def parser_of(entry: str) -> tuple[Any, list[str]]:
    """Return the parser, or None if there is no such entry point, and notices that deprecate it."""

    def catch(parser: Any, *args: Any, **kwargs: Any) -> None:
        raise Caught(parser)

    with contextlib.ExitStack() as stack:
        parser_class = part(*PARSER_CLASS) or argparse.ArgumentParser
        stack.enter_context(mock.patch.object(parser_class, "parse_args", catch))
        stack.enter_context(mock.patch.object(sys, "argv", ["vllm", *[SERVE] * (entry == SERVE)]))
        said = stack.enter_context(deprecations())
        try:
            _enter(entry)
        except Caught as caught:
            return caught.args[0], [text for text in said if entry in text and "python -m" in text]
    return None, []


def _enter(entry: str) -> None:
    distribution = importlib.metadata.distribution("vllm")
    if entry == SERVE:
        for script in distribution.entry_points:
            if (script.group, script.name) == ("console_scripts", "vllm"):
                script.load()()
    elif importlib.util.find_spec("vllm.entrypoints.openai") and importlib.util.find_spec(MODULE):
        runpy.run_module(MODULE, run_name="__main__")


def server_parser(parser: Any) -> Any:
    """Return the part of the parser that has the server's flags."""
    commands = (a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return next(commands, {}).get(SERVE, parser)


@contextlib.contextmanager
def deprecations() -> Iterator[list[str]]:
    """Collect every warning, whether it is logged or raised."""
    said: list[str] = []
    handler, logger = logging.Handler(logging.WARNING), logging.getLogger("vllm")
    vars(handler)["emit"] = lambda record: said.append(record.getMessage())
    with contextlib.suppress(AttributeError):  # Otherwise some are logged only once.
        sys.modules["vllm.logger"]._print_warning_once.cache_clear()
    with warnings.catch_warnings(), mock.patch.object(logger, "handlers", [handler]):
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *args, **kwargs: said.append(str(message))
        yield said
