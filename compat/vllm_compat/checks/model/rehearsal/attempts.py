"""Start a model for a described card, and record how far the release came."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime.cards import NamedCard
from vllm_compat_worker import protocol
from ..checkpoint.full_size import FullSize
from ..engine.options import needed_options

SPLITS = ("tensor_parallel_size", "pipeline_parallel_size")
MAX_CARDS = 256


@dataclass(frozen=True)
class SetUp:
    """The user's engine options, and any environment variables that a fix adds."""

    options: dict[str, Any]
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def cards(self) -> int:
        sizes = [self.options.get(name, 1) for name in SPLITS]
        # The release itself refuses any other value.
        return math.prod(size for size in sizes if type(size) is int and size > 0)

    def changed(self, **options: Any) -> "SetUp":
        """An option of None is left out."""
        kept = {name: value for name, value in self.options.items() if name not in options}
        given = {name: value for name, value in options.items() if value is not None}
        return SetUp({**kept, **given}, self.variables)


@dataclass
class Attempt:
    """One rank's start. `vllm_compat_worker.rehearsal.start` fills the facts in. Sizes are bytes."""

    set_up: SetUp
    rank: int
    stage: str
    crash: Crash | None
    facts: dict[str, Any]
    # What stopped the step that arranges the weights for the kernels.
    unarranged: Crash | None = None

    @property
    def is_sized(self) -> bool:
        return "cache" in self.facts

    @property
    def needed(self) -> int:
        return int(self.facts["weights"] + (self.facts["fixed_cache"] or self.facts["cache"]))

    @property
    def spare(self) -> int:
        """What is left of vLLM's share of the card, beyond the margin for activations."""
        return int(self.facts["budget"] - self.needed - self.facts["margin"])

    @property
    def is_comfortable(self) -> bool:
        return self.crash is None and self.spare >= 0


class Rehearser:
    """One model at its real size, on one release, for one card."""

    def __init__(self, full: FullSize, card: NamedCard) -> None:
        self.full, self.card, self.model = full, card, full.model
        self.worker = full.worker.rehearsing(card.description())
        weights = Weights(self.model) if self.model.has_weights else None
        self.weights = weights if weights and weights.files else None
        self.folder = full.stage(self.weights) if self.weights else full.subject.folder

    def options(self, set_up: SetUp) -> dict[str, Any]:
        """Nothing of ours but what the folder lacks, so that the release makes every choice."""
        ours = needed_options(self.full.subject, self.full.known_options)
        return {**ours, **({} if self.weights else {"load_format": "dummy"}), **set_up.options}

    def attempt(self, set_up: SetUp) -> Attempt:
        """Start the first and the last rank, and return the one that fares worse."""
        _require_one_engine(set_up)
        first = self._start(set_up, 0)
        if set_up.cards == 1 or not first.is_sized:
            return first
        last = self._start(set_up, set_up.cards - 1)
        if not last.is_sized:
            return last
        return min(first, last, key=lambda attempt: (attempt.crash is None, attempt.spare))

    def _start(self, set_up: SetUp, rank: int) -> Attempt:
        call = protocol.rehearse(self.folder, self.options(set_up), set_up.variables, rank)
        with self.worker.job(self.full.settings.timeout) as job:
            try:
                report = job.call(call)
            except Crash as crash:
                return Attempt(set_up, rank, "engine", crash, {})
        crashes = {k: report[k] and Crash.from_json(report[k]) for k in ("crash", "unarranged")}
        if stopped := crashes["crash"]:
            stopped.message = stopped.message.replace(str(self.folder), self.model.source)
        return Attempt(set_up, rank, **{**report, **crashes})


@contextlib.contextmanager
def rehearser_for(workspace: Workspace, model: Model, card: NamedCard) -> Iterator[Rehearser]:
    with tempfile.TemporaryDirectory(dir=workspace.worker.scratch) as scratch:
        try:
            full = FullSize(workspace.worker, model, None, workspace.settings, Path(scratch))
        except Crash as crash:
            raise Untested(
                f"The model cannot be laid out for a rehearsal ({crash}); check it without --for-gpu first."
            ) from None
        yield Rehearser(full, card)


def _require_one_engine(set_up: SetUp) -> None:
    for name, value in set_up.options.items():
        if name.endswith("_parallel_size") and name not in SPLITS and value != 1:
            raise Untested(f"A rehearsal does not cover {name}; leave it out to judge one engine.")
        if "offload" in name and name != "cpu_offload_gb" and value:
            raise Untested(f"A rehearsal cannot count the memory that {name} saves; leave it out.")
    if set_up.cards > MAX_CARDS:
        raise Untested(f"A rehearsal covers at most {MAX_CARDS} cards; name fewer.")
