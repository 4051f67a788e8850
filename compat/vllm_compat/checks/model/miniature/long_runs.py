"""The requests that stand for long prompts, and what a config says about its length."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_compat.checks.attempt import ask
from vllm_compat.core.crash import Crash
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import Call, Json
from .folder import ModelFolder
from .options import SAMPLING, context_of, prompts_for, random_prompts

# Tokens to a step. It divides neither the prompts nor a cache block.
CHUNK = 13
WINDOW = 24
WINDOW_KEYS = ("sliding_window", "sliding_window_size", "attention_chunk_size")
# A chunk of local attention must be a whole number of cache blocks.
BLOCK = 32
ROPE_KEYS = ("rope_parameters", "rope_scaling")
ORIGINAL_LENGTH = "original_max_position_embeddings"
# The first reach, as a multiple of the original length, or else in positions. Rounding grows with
# the position, so the model's last one is held to a wider tolerance.
PAST_ORIGINAL, USUAL_REACH = 4, 32_768
# Spread so little that the short prompts have vouched for the positions.
CONTROL_STRIDE = 2


@dataclass
class LongRun:
    kind: str  # "chunks", "control", "positions" or "window".
    prompts: list[list[int]]
    stride: int = 1
    chunk: int = 0
    steps: int = SAMPLING["max_tokens"]
    # What `generate_long` answered, once it is sent.
    report: Json = field(default_factory=dict)
    crash: Crash | None = None

    @property
    def reach(self) -> int:
        """The last position that is rotated."""
        return (max(map(len, self.prompts)) + self.steps - 2) * self.stride

    def call(self) -> Call[Json]:
        sampling = {**SAMPLING, "max_tokens": self.steps}
        return protocol.generate_long(protocol.LLM, self.prompts, sampling, self.stride, self.chunk)


@dataclass(frozen=True)
class Rope:
    key: str  # Where the config has it.
    types: frozenset[str]
    original_length: int | None

    def needs_own_engine(self, length: int) -> bool:
        """Return whether this is LongRoPE, whose long factors only an engine for long prompts takes."""
        return bool(self.types & {"longrope", "su"}) and length > (self.original_length or length)


def send(job: Job, runs: list[LongRun]) -> None:
    """Send each run, and record its report. After a crash the rest are not sent."""
    for run in runs:
        if isinstance(report := ask(job, run.call(), is_under_test=True), Crash):
            run.crash = report
            return
        run.report = report


def usable_length(files: ModelFolder, length: int) -> int:
    """Return how much of `length` the miniature has. One for millions of positions has fewer."""
    key = "max_position_embeddings"
    real, kept = (
        (config.get("text_config") or config).get(key)
        for config in (files.full_config, files.config)
    )
    return min(length, kept) if type(real) is type(kept) is int and kept < real else length


def runs_in_any_engine(files: ModelFolder, length: int) -> list[LongRun]:
    """Return the runs that need no engine of their own.

    Each has its own prompts, so that none is answered from the prefix cache.
    """
    runs = [LongRun("chunks", prompts_for(files, seed=1), chunk=CHUNK)]
    rope = rope_of(files)
    if rope and "dynamic" not in rope.types and length > 2 * context_of(files):
        runs.append(LongRun("control", prompts_for(files, seed=2)[-1:], CONTROL_STRIDE))
        runs += [] if rope.needs_own_engine(length) else far_runs(files, rope, length)
    return runs


def far_runs(files: ModelFolder, rope: Rope, length: int) -> list[LongRun]:
    first = PAST_ORIGINAL * rope.original_length if rope.original_length else USUAL_REACH
    runs = []
    for reach in sorted({min(first, length), length}):
        prompts = [prompts_for(files, seed=reach + n)[-1] for n in range(2)]
        tokens = LongRun("positions", prompts).reach
        runs.append(LongRun("positions", prompts, max((reach - 1) // tokens, 1)))
    return runs


def window_run(files: ModelFolder, decodes_exactly: bool) -> LongRun:
    longest = context_of(files) - SAMPLING["max_tokens"] - 3
    prompts = random_prompts(files, [longest, longest * 3 // 4, WINDOW - 1], seed=3)
    steps = SAMPLING["max_tokens"] if decodes_exactly else 1
    return LongRun("window", prompts, chunk=CHUNK, steps=steps)


def rope_of(files: ModelFolder) -> Rope | None:
    text = _text_settings(files)
    keys = [key for key, value in text.items() if value and ("rope" in key or "rotary" in key)]
    if not keys or text.get("alibi"):
        return None
    tables = [table for key in ROPE_KEYS for table in _tables(text.get(key))]
    # With an alpha, dynamic scaling is fixed after all.
    types = {t.get("rope_type") or t.get("type") for t in tables if "alpha" not in t}
    lengths = [t[ORIGINAL_LENGTH] for t in (*tables, text) if type(t.get(ORIGINAL_LENGTH)) is int]
    written = {**files.config, **(files.config.get("text_config") or {})}
    key = next((key for key in (*ROPE_KEYS, *keys) if written.get(key)), keys[0])
    return Rope(key, frozenset(map(str, types)), max(lengths, default=None))


def windows_of(files: ModelFolder, length: int) -> dict[str, Any]:
    """Return the keys that set a window which a prompt of the model's `length` would exceed."""
    text = _text_settings(files)
    if text.get("use_sliding_window") is False:
        return {}
    return {
        key: text[key]
        for key in WINDOW_KEYS
        if any(type(size) is int and 0 < size < length for size in _listed(text.get(key)))
    }


def with_short_windows(
    files: ModelFolder, windows: dict[str, Any], offset: int = 0
) -> dict[str, Any]:
    """Return the miniature's config with windows that a short prompt exceeds. No tensor changes."""

    def short(size: Any, limit: int) -> Any:
        if isinstance(size, list):
            return [short(one, limit) for one in size]
        # One key may count the token itself, and another not.
        return min(size, limit + (size - 1 in sizes)) if type(size) is int else size

    sizes, config = [size for size in windows.values() if type(size) is int], files.config
    changes = {
        key: short(size, BLOCK if "chunk" in key else WINDOW + offset)
        for key, size in windows.items()
    }
    if isinstance(config.get("text_config"), dict):
        return {**config, "text_config": {**config["text_config"], **changes}}
    return {**config, **changes}


def _text_settings(files: ModelFolder) -> dict[str, Any]:
    parts = [part.get("text_config") or part for part in (files.settings, files.config)]
    return {**parts[0], **parts[1]}


def _tables(rope: Any) -> Iterator[dict[str, Any]]:
    """Yield the table of rope settings, and any that it has for each kind of layer."""
    if isinstance(rope, dict):
        yield rope
        yield from (inner for inner in rope.values() if isinstance(inner, dict))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
