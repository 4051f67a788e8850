"""Take an engine past short prompts, at the cost of short ones."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import vllm

from .. import protocol
from ..positions import spread
from ..protocol import Json, Tokens, implements
from ..releases.engine_api import as_objects, chunking_scheduler, running_model
from .engine import MAX_STEPS, generate


@implements(protocol.own_length)
def own_length(folder: Path, options: Json) -> int:
    """Configure an engine, and return its `max_model_len`."""
    names = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    given = {k: v for k, v in as_objects(options).items() if k in names}
    config = vllm.EngineArgs(str(folder), **given).create_engine_config()
    return int(config.model_config.max_model_len)


@implements(protocol.generate_long)
def generate_long(llm: Any, prompts: list[Tokens], sampling: Json, stride: int, chunk: int) -> Json:
    """Generate with `stride` positions to a token, and with at most `chunk` tokens to a step.

    Beside the "answers" come the "rows" of the shortest table of rotations, and "is_chunked".
    """
    model, scheduler = running_model(llm), chunking_scheduler(llm)
    is_chunked, seen = bool(chunk) and scheduler is not None, None
    with contextlib.ExitStack() as changes:
        if stride > 1 and model is not None:
            seen = changes.enter_context(spread(model, stride))
        if is_chunked:
            changes.enter_context(_with_budget(scheduler, chunk))
        answers = generate(llm, prompts, sampling)
    rows = min(seen.rows, default=None) if seen else None
    return {"answers": answers, "rows": rows, "is_chunked": is_chunked}


@contextlib.contextmanager
def _with_budget(scheduler: Any, tokens: int) -> Iterator[None]:
    schedule, steps = scheduler.schedule, iter(range(MAX_STEPS))

    def counted(*given: Any, **named: Any) -> Any:
        if next(steps, None) is None:
            raise NotImplementedError(f"the scheduler does not get on with {tokens} tokens a step")
        return schedule(*given, **named)

    with mock.patch.multiple(scheduler, max_num_scheduled_tokens=tokens, schedule=counted):
        yield
