"""Start a model at its real size for a described card, and record how far that came."""

import dataclasses
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_compat.checks.attempt import reported
from vllm_compat.checks.flags import as_arguments
from vllm_compat.checks.script import Script, literal
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.inputs import drafts
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime.cards import NamedCard
from vllm_compat_worker import protocol
from ...checkpoint.full_size import FullSize
from ...checkpoint.scripts import Layout
from ...libraries import overlay_for_quantization
from ...miniature.assembly import add_processor
from ...miniature.options import needed_options
from ...stage import Subject

# The options whose product is the number of cards. The first two divide one engine.
SPLITS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "prefill_context_parallel_size",
)
MAX_CARDS = 256
TOO_TIGHT = "AssertionError: the memory that is left is within the margin of doubt"


@dataclass
class Start:
    """One rank's start. `vllm_compat_worker.rehearsal.start` fills the facts in. Sizes are bytes."""

    rank: int
    stage: str
    crash: Crash | None
    facts: dict[str, Any] = field(default_factory=dict)
    # What stopped the step that arranges the weights for the kernels.
    unarranged: Crash | None = None
    # What cut the profiling pass short, and the kernels whose own memory it could not count.
    unprofiled: Crash | None = None
    unfinished: list[str] = field(default_factory=list)

    @property
    def is_sized(self) -> bool:
        """Whether it came as far as the KV cache. Then a crash is a lack of memory."""
        return "cache" in self.facts

    @property
    def spare(self) -> int:
        """The room for the KV cache, less what it needs."""
        return int(self.facts["room"] - self.facts["cache"])


class Rehearsal:
    """One model with its options, on one release, for one card."""

    def __init__(
        self, subject: Subject, model: Model, card: NamedCard, with_media: bool = True
    ) -> None:
        self.subject, self.model, self.card = subject, model, card
        self.full, self.weights, self._folder = self._lay_out(model, with_media)
        files = self.full.files
        # Nothing of ours but what the folder lacks, so that the release makes every choice.
        ours = needed_options(files, self.full.known_options, with_media=bool(files.calls))
        self.options = {**ours, **model.options}
        self.draft_weights, self._draft = None, None
        self._draft_config: dict[str, Any] = {}
        if draft := drafts.named_in(model.options) and model.draft:
            full, self.draft_weights, self._draft = self._lay_out(draft, with_media=False)
            self._draft_config = full.files.config
        # One loader reads both models.
        self.reads_weights = bool(self.weights and (self.draft_weights or not self._draft))
        if not self.reads_weights:
            self.options["load_format"] = "dummy"
        self._overlay = overlay_for_quantization(subject.workspace.environment, model)
        sizes = [model.options.get(name, 1) for name in SPLITS]
        # The release itself refuses any other value.
        self.sizes = [size if type(size) is int and size > 0 else 1 for size in sizes]
        self.cards = math.prod(self.sizes)

    def _lay_out(self, model: Model, with_media: bool) -> tuple[FullSize, Weights | None, Path]:
        workspace = self.subject.workspace
        full = FullSize(workspace, model, self.subject.scratch)
        if with_media and full.files.media and not full.files.has_own_processor:
            add_processor(full.files, workspace.worker, workspace.settings.timeout)
        weights = Weights(model) if model.has_weights else None
        if weights and weights.files:
            return full, weights, full.stage(weights)
        return full, None, full.files.folder

    @property
    def has_generated_processor(self) -> bool:
        return bool(self.full.files.calls)

    def start(self) -> Start:
        """Start the first and the last rank of an engine, and return the one that fares worse."""
        self._require_countable()
        first, last_rank = self._start(0), self.sizes[0] * self.sizes[1] - 1
        # Within one stage, the ranks differ only in the parts of the files that they read.
        if not (last_rank and first.is_sized and (self.reads_weights or self.sizes[1] > 1)):
            return first
        last = self._start(last_rank)
        if not last.is_sized:
            return last
        worse = min(first, last, key=lambda start: (start.crash is None, start.spare))
        # In a pipeline, only the last stage has the draft model.
        of_draft = {name: last.facts[name] for name in ("drafts", "unfilled_in_draft")}
        return dataclasses.replace(
            worse, facts={**worse.facts, **of_draft}, unprofiled=first.unprofiled or last.unprofiled
        )

    def script(self, start: Start, condition: tuple[str, str] | None = None) -> Script:
        """Return a script that ends as `start` did, and then asserts the `condition`, with its error."""
        files, environment = self.full.files, self.subject.workspace.environment
        pins = self._overlay.pins if self._overlay else ()
        layout = Layout(
            environment, self.model, self.weights, config=files.config, card=self.card, pins=pins
        )
        script, draft = layout.script(), ""
        script.add(*(script.call(call, folder="folder") for call in files.calls))
        if self._draft and self.model.draft:
            drafting = Layout(
                environment, self.model.draft, self.draft_weights, None, self._draft_config
            )
            script.add(drafting.setting("draft", script.copies).rstrip())
            draft = ", draft=draft"
        if self.model.variables:
            script.add(f"os.environ.update({literal(self.model.variables)})")
        script.add(f"# vLLM's own CUDA platform, for the {self.card}. No kernel runs.")
        arguments = ", ".join(filter(None, ["folder", as_arguments(self.options)]))
        rehearsal = f"Rehearsal({arguments}, rank={start.rank}{draft})"
        if condition is None:
            crash = None if start.is_sized else start.crash
            return script.add(f"print({rehearsal}.whatever_its_size().facts)", ending_in=crash)
        test, error = condition
        return script.add(
            f"print(facts := {rehearsal}.run().facts)",
            f"assert {test}, {error.partition(' ')[2]!r}",
            ending_in=start.crash,
        )

    def script_for_memory(self, start: Start) -> Script:
        return self.script(start, ('facts["room"] - facts["cache"] >= facts["doubt"]', TOO_TIGHT))

    def _start(self, rank: int) -> Start:
        workspace = self.subject.workspace
        call = protocol.rehearse(
            self._folder, self.options, self.model.variables, rank, self._draft
        )
        worker = workspace.worker.rehearsing(self.card.description(), self._overlay)
        report = workspace.ask(call, worker, is_under_test=True)
        if isinstance(report, Crash):
            return Start(rank, "engine", report)
        start = Start(rank, report["stage"], None, report["facts"], unfinished=report["unfinished"])
        start.unarranged, start.unprofiled = (
            report[name] and Crash.from_json(report[name]) for name in ("unarranged", "unprofiled")
        )
        if report["crash"]:  # The worker itself may be the one to say that the memory is too small.
            start.crash = (Crash.from_json if start.is_sized else reported)(report["crash"])
        if start.crash:
            message = start.crash.message.replace(str(self._folder), self.model.source)
            start.crash.message = re.sub(rf"{re.escape(str(worker.scratch))}/\w+/", "", message)
        return start

    def _require_countable(self) -> None:
        for name, value in self.model.options.items():
            if "offload" in name and name != "cpu_offload_gb" and value:
                raise Untested(
                    f"A rehearsal cannot count the memory that {name} saves; leave it out."
                )
        if self.cards > MAX_CARDS:
            raise Untested(f"A rehearsal covers at most {MAX_CARDS} cards; name fewer.")

    @property
    def named_cards(self) -> str:
        return f"{self.cards} × {self.card}" if self.cards > 1 else f"one {self.card}"


def rehearse(subject: Subject, model: Model, card: NamedCard) -> tuple[Rehearsal, Start]:
    """Start the model. Where a processor that we generated may be what stops it, do without."""
    rehearsal = Rehearsal(subject, model, card)
    start = rehearsal.start()
    if rehearsal.has_generated_processor and (start.unprofiled or not start.is_sized):
        without = Rehearsal(subject, model, card, with_media=False)
        other = without.start()
        if not (start.is_sized and other.unprofiled):
            return without, other
    return rehearsal, start
