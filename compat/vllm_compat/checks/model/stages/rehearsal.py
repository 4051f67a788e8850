"""The model starts for the named GPU and fits it, by the release's CUDA platform without a card."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.checks.attempt import reported
from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.flags import as_arguments
from vllm_compat.checks.script import Script, literal
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, NoUsableGpu, Unsupported, Untested
from vllm_compat.inputs.models import PLAIN_MODEL, Model
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime import gpu_workers
from vllm_compat.runtime.cards import NamedCard
from vllm_compat.runtime.gpus import GIB
from vllm_compat_worker import protocol
from ..answers import Answer, Gap, Held, Note
from ..blame import card as card_rules
from ..checkpoint.full_size import FullSize
from ..checkpoint.scripts import Layout
from ..miniature.options import needed_options
from ..miniature.trial import Trial
from ..stage import Stage, Subject

CHOICES = ("engine", "attention", "dtype", "quantization")
FIGURES = ("cards", "max_model_len", "weights", "cache", "margin", "budget")
SPLITS = ("tensor_parallel_size", "pipeline_parallel_size")
MAX_CARDS = 256
TOO_TIGHT = "AssertionError: too little memory is left for activations"
BACKENDS = ("TRITON_ATTN", "FLEX_ATTENTION", "XFORMERS", "FLASHINFER")
SHORTEST_CONTEXT = 2048
LARGER_SHARE = 0.95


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
        if not self.weights:
            ours["load_format"] = "dummy"
        self.options = {**ours, **model.options}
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
        worker = workspace.worker.rehearsing(self.card.description())
        report = workspace.ask(call, worker, is_under_test=True)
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


def run(subject: Subject) -> Iterator[Answer]:
    card, model = subject.cell.for_gpu, subject.cell.model
    assert card is not None
    assert model is not None
    if not gpu_workers.has_kernels(card.capability, built_for(subject)):
        raise Unsupported(f"This release has no kernels for the {card}.")
    rehearsal = Rehearsal(subject, model, card)
    start = rehearsal.start()
    facts = start.facts
    figures = {"card": str(card), **{name: facts[name] for name in FIGURES if name in facts}}
    chosen = {name: facts[name] for name in CHOICES if facts.get(name)}
    yield Note(
        f"the {card.name} was only described to vLLM, so no kernel ran",
        {**chosen, "rehearsal": figures},
    )
    if start.unarranged:
        yield Gap(f"Its weights could not be arranged for the kernels ({start.unarranged}).")
    yield from _sized(rehearsal, start) if start.is_sized else [_refused(subject, rehearsal, start)]


def built_for(subject: Subject) -> list[str]:
    """Return the GPU architectures that the release's torch has kernels for."""
    with subject.workspace.job() as job:
        cuda, architectures = job.call(protocol.describe_build())
    if cuda is None:
        raise Untested(
            "A described card needs vLLM's CUDA build, and this torch is for the CPU; leave out --python."
        )
    return architectures


def _refused(subject: Subject, rehearsal: Rehearsal, start: Start) -> Fault[None]:
    """Return the fault. Raises `NoVerdict` unless the release would stop so on the real card."""
    crash, model, card = start.crash, rehearsal.model, rehearsal.card
    assert crash is not None

    def is_about_split() -> bool:
        if rehearsal.cards == 1 or start.stage not in ("model", "weights"):
            return False
        whole = Change(options=dict.fromkeys(SPLITS)).applied_to(model)
        return Rehearsal(subject, whole, card).start().is_sized

    if not crash.ending:
        key = "rehearsal", subject.cell.environment, card
        subject.context.once(key, lambda: _require_known_good(subject, card))
    trial = Trial(subject.workspace, rehearsal.full.files, rehearsal.options)
    failure = card_rules.RehearsalFailure(
        crash, protocol.REHEARSAL, trial, is_about_split=is_about_split
    )
    blame.apply(card_rules.REHEARSAL, failure)
    message = f"vLLM refuses to start this model for {_cards(rehearsal)}."
    if model.folder is None:
        message += " It has transformers' default sizes, from which a checkpoint's may differ."
    return Fault(
        "gpu.refused",
        # The fix and the reproduction are for one model on one card.
        (crash.cause, model.name, card.name),
        message,
        crash=crash,
        script=rehearsal.script(start),
        changes=list(_changes_for_refusal(rehearsal, start)),
    )


def _require_known_good(subject: Subject, card: NamedCard) -> None:
    """A refusal counts only where a known-good model starts for the same card."""
    start = Rehearsal(subject, replace(PLAIN_MODEL, options={"dtype": "float16"}), card).start()
    if not start.is_sized:
        stop = NoUsableGpu if start.crash and start.crash.is_refusal else HarnessError
        raise stop(f"Not even a known-good model starts for the {card} ({start.crash}).")


def _sized(rehearsal: Rehearsal, start: Start) -> Iterator[Answer]:
    model, facts, cards = rehearsal.model, start.facts, _cards(rehearsal)
    sizes = _describe_memory(start)
    if model.folder is None:
        sizes += " That is at the size of transformers' default config; name a checkpoint."
    elif model.reference:
        sizes += " That is at the size of the files that the export was tried on."
    yield Held(
        f"vLLM starts it for {cards}{', memory aside' if start.crash else ''}, with its "
        f"{facts['engine']} engine, {facts['dtype']} and attention by {facts['attention']}; no kernel ran.",
        rehearsal.script(start),
    )
    # Without that step, weights that the release quantizes as it loads are counted too large.
    if start.crash and start.unarranged and "quantization" in model.options:
        raise Untested(
            f"Its size once quantized is unknown ({start.unarranged}); run it on the card."
        )
    if model.folder and not model.reference:
        yield Held(sizes, name="gpu-memory")
    if facts.get("weights_as_loaded", 0) > rehearsal.card.memory >= facts["weights"]:
        yield Note(
            "before they are quantized its weights are larger than the card, "
            "which stops a release that loads them all first"
        )
    if start.crash is None and start.spare >= 0:
        yield Note(f"{sizes[0].lower()}{sizes[1:-1]}")
        return
    is_certain = bool(start.crash and model.folder)
    figures = facts["max_model_len"], facts["weights"], facts["budget"]
    yield Fault(
        "gpu.memory",
        (model.name, rehearsal.card.name, rehearsal.cards, *figures),
        f"The model {'does' if is_certain else 'may'} not fit {cards}. {sizes}",
        "error" if is_certain else "warning",
        error=start.crash.summary if start.crash else TOO_TIGHT,
        script=rehearsal.script(start, about_memory=True),
        advice="Use more or larger cards, a lower max_model_len, or quantized weights.",
        # An architecture has no size of its own to make room for.
        changes=list(_changes_for_memory(rehearsal, start)) if model.folder else [],
    )


def _describe_memory(start: Start) -> str:
    facts = start.facts
    weights, cache, margin, budget = (facts[name] / GIB for name in FIGURES[2:])
    cache = (facts["fixed_cache"] or 0) / GIB or cache
    return (
        f"{'Each card' if facts['cards'] > 1 else 'It'} needs {weights + cache:.1f} GiB "
        f"({start.needed / 1e9:.1f} GB): {weights:.1f} GiB for the weights and {cache:.1f} GiB for "
        f"the KV cache of {facts['max_model_len']:,} tokens, and an assumed {margin:.1f} GiB more for "
        f"activations, where vLLM may use {budget:.1f} GiB."
    )


def _cards(rehearsal: Rehearsal) -> str:
    return (
        f"{rehearsal.cards} × {rehearsal.card}" if rehearsal.cards > 1 else f"one {rehearsal.card}"
    )


def _changes_for_refusal(rehearsal: Rehearsal, start: Start) -> Iterator[Change]:
    """Yield changes, first those that the error's words point to. They only order the tries."""
    crash, options = start.crash, rehearsal.model.options
    assert crash is not None
    if re.search(r"kv.cache", crash.message, re.IGNORECASE) and "dtype" in start.facts:
        yield _set(kv_cache_dtype=start.facts["dtype"])
    if re.search(r"float(16|32)|dtype", crash.message, re.IGNORECASE):
        others = [d for d in ("bfloat16", "float16", "float32") if d != start.facts.get("dtype")]
        yield from (_set(dtype=dtype) for dtype in others)
    users = rehearsal.model.dispensable_options
    named = [name for name in users if name in crash.message or str(options[name]) in crash.message]
    yield from (Change(options={name: None}) for name in named)
    if any("attention" in frame.module for frame in crash.frames):
        if "attention_backend" in rehearsal.full.known_options:
            yield from (_set(attention_backend=name) for name in BACKENDS)
        else:
            yield Change(variables={"VLLM_USE_V1": "0"})
            yield from (Change(variables={"VLLM_ATTENTION_BACKEND": name}) for name in BACKENDS)
    if (count := rehearsal.cards) > 1:
        yield from [_split(size, 1) for size in (32, 16, 8, 4, 2) if size < count][:2]
        yield _split(1, count)
        yield _split(1, 1)
    yield from (Change(options={name: None}) for name in users)


def _changes_for_memory(rehearsal: Rehearsal, start: Start) -> Iterator[Change]:
    """Yield the changes that would make room, if the figures hold."""
    facts = start.facts
    if facts["fixed_cache"]:
        yield _set(kv_cache_memory_bytes=None)
    if start.spare + facts["budget"] * (LARGER_SHARE / facts["share"] - 1) >= 0:
        yield _set(gpu_memory_utilization=LARGER_SHARE)
    if facts["dtype"] == "float32":
        yield from (_set(dtype=dtype) for dtype in ("bfloat16", "float16"))
    length, room = facts["max_model_len"], start.spare + facts["cache"]
    shorter = min(int(length * room / max(facts["cache"], 1)), length - 1) // 1024 * 1024
    if shorter >= SHORTEST_CONTEXT:
        yield _set(max_model_len=shorter)
    elif length > 2 * SHORTEST_CONTEXT and facts["budget"] - facts["weights"] > facts["margin"] / 4:
        yield _set(max_model_len=2 * SHORTEST_CONTEXT)  # The margin may fall with the context too.
    factor = 2
    while (facts["weights"] + facts["margin"]) / factor > facts["budget"]:
        factor *= 2
    tensor, pipeline = (rehearsal.model.options.get(name, 1) for name in SPLITS)
    if rehearsal.cards * factor <= MAX_CARDS:
        yield _split(tensor * factor, pipeline)
        yield _split(tensor, pipeline * factor)


def _set(**options: object) -> Change:
    return Change(options=options)


def _split(tensor: int, pipeline: int) -> Change:
    sizes = [size if size > 1 else None for size in (tensor, pipeline)]
    return Change(options=dict(zip(SPLITS, sizes, strict=True)))


STAGE = Stage(
    "gpu-start",
    run,
    applies=lambda subject: subject.cell.for_gpu is not None,
    inputs=lambda subject: subject.cell.model and subject.cell.model.fingerprint,
)
