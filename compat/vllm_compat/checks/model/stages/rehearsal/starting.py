"""Start a model at its real size for a described card, and record how far the release came."""

import math
from dataclasses import dataclass, field
from typing import Any

from vllm_compat.checks.flags import as_arguments
from vllm_compat.checks.script import Script, literal
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime.cards import NamedCard
from vllm_compat_worker import protocol
from ...attempt import ask, reported
from ...checkpoint.full_size import FullSize
from ...checkpoint.scripts import Layout
from ...miniature.options import needed_options
from ...stage import Subject

SPLITS = ("tensor_parallel_size", "pipeline_parallel_size")
MAX_CARDS = 256
TOO_TIGHT = "AssertionError: too little memory is left for activations"


@dataclass
class Start:
    """One rank's start. `vllm_compat_worker.rehearsal.start` fills the facts in. Sizes are bytes."""

    rank: int
    stage: str
    crash: Crash | None
    facts: dict[str, Any] = field(default_factory=dict)
    # What stopped the step that arranges the weights for the kernels.
    unarranged: Crash | None = None

    @property
    def is_sized(self) -> bool:
        """Whether it came as far as the KV cache. Then a crash is a lack of memory."""
        return "cache" in self.facts

    @property
    def needed(self) -> int:
        return int(self.facts["weights"] + (self.facts["fixed_cache"] or self.facts["cache"]))

    @property
    def spare(self) -> int:
        """What is left of vLLM's share of the card, beyond the margin for activations."""
        return int(self.facts["budget"] - self.needed - self.facts["margin"])


class Rehearsal:
    """One model with its options, on one release, for one card."""

    def __init__(self, subject: Subject, model: Model, card: NamedCard) -> None:
        self.model, self.card = model, card
        self.full = full = FullSize(subject.workspace, model, subject.scratch)
        weights = Weights(model) if model.has_weights else None
        self.weights = weights if weights and weights.files else None
        self._folder = full.stage(self.weights) if self.weights else full.files.folder
        # Nothing of ours but what the folder lacks, so that the release makes every choice.
        ours = needed_options(full.files, full.known_options)
        self.options = {
            **ours,
            **({} if self.weights else {"load_format": "dummy"}),
            **model.options,
        }
        sizes = [model.options.get(name, 1) for name in SPLITS]
        # The release itself refuses any other value.
        self.cards = math.prod(size for size in sizes if type(size) is int and size > 0)

    def start(self) -> Start:
        """Start the first and the last rank, and return the one that fares worse."""
        self._require_one_engine()
        first = self._start(0)
        if self.cards == 1 or not first.is_sized:
            return first
        last = self._start(self.cards - 1)
        if not last.is_sized:
            return last
        return min(first, last, key=lambda start: (start.crash is None, start.spare))

    def script(self, start: Start, about_memory: bool = False) -> Script:
        """Return a script that ends as `start` did, and passes if there is room to spare."""
        environment, config = self.full.workspace.environment, self.full.files.config
        script = Layout(
            environment, self.model, self.weights, config=config, card=self.card
        ).script()
        if self.model.variables:
            script.add(f"os.environ.update({literal(self.model.variables)})")
        script.add(f"# vLLM's own CUDA platform, for the {self.card}. No kernel runs.")
        arguments = ", ".join(filter(None, ["folder", as_arguments(self.options)]))
        rehearsal = f"Rehearsal({arguments}, rank={start.rank})"
        if self.model.folder is None and not about_memory:  # An architecture has no size.
            crash = None if start.is_sized else start.crash
            return script.add(f"print({rehearsal}.whatever_its_size().facts)", ending_in=crash)
        return script.add(
            f"facts = {rehearsal}.run().facts",
            "print(facts)",
            'needed = facts["weights"] + (facts["fixed_cache"] or facts["cache"]) + facts["margin"]',
            f'assert needed <= facts["budget"], {TOO_TIGHT.partition(" ")[2]!r}',
            ending_in=start.crash,
        )

    def _start(self, rank: int) -> Start:
        workspace = self.full.workspace
        call = protocol.rehearse(self._folder, self.options, self.model.variables, rank)
        with workspace.worker.rehearsing(self.card.description()).job(
            workspace.settings.timeout
        ) as job:
            report = ask(job, call, is_under_test=True)
        if isinstance(report, Crash):
            return Start(rank, "engine", report)
        start = Start(rank, report["stage"], None, report["facts"])
        start.unarranged = report["unarranged"] and Crash.from_json(report["unarranged"])
        if report["crash"]:  # The worker itself may be the one to say that the memory is too small.
            start.crash = (Crash.from_json if start.is_sized else reported)(report["crash"])
        if start.crash:
            start.crash.message = start.crash.message.replace(str(self._folder), self.model.source)
        return start

    def _require_one_engine(self) -> None:
        for name, value in self.model.options.items():
            if name.endswith("_parallel_size") and name not in SPLITS and value != 1:
                raise Untested(
                    f"A rehearsal does not cover {name}; leave it out to judge one engine."
                )
            if "offload" in name and name != "cpu_offload_gb" and value:
                raise Untested(
                    f"A rehearsal cannot count the memory that {name} saves; leave it out."
                )
        if self.cards > MAX_CARDS:
            raise Untested(f"A rehearsal covers at most {MAX_CARDS} cards; name fewer.")
