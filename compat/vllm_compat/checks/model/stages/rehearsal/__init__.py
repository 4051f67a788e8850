"""The model starts for the named GPU and fits it, by the release's CUDA platform without a card."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_compat.checks import blame
from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.core.errors import HarnessError, NoUsableGpu, Unsupported, Untested
from vllm_compat.inputs.models import PLAIN_MODEL
from vllm_compat.runtime import gpu_workers
from vllm_compat.runtime.cards import NamedCard
from vllm_compat.runtime.gpus import GIB
from vllm_compat_worker import protocol
from ...answers import Answer, Gap, Held, Note
from ...blame import card as card_rules
from ...miniature.trial import Trial
from ...stage import Stage, Subject
from .starting import SPLITS, TOO_TIGHT, Rehearsal, Start, changes_for_memory, changes_for_refusal

CHOICES = ("engine", "attention", "dtype", "quantization")
FIGURES = ("cards", "max_model_len", "weights", "cache", "margin", "budget")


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
        changes=list(changes_for_refusal(rehearsal, start)),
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
    yield Fault(
        "gpu.memory",
        (
            model.name,
            rehearsal.card.name,
            rehearsal.cards,
            facts["max_model_len"],
            facts["weights"],
            facts["budget"],
        ),
        f"The model {'does' if is_certain else 'may'} not fit {cards}. {sizes}",
        "error" if is_certain else "warning",
        error=start.crash.summary if start.crash else TOO_TIGHT,
        script=rehearsal.script(start, about_memory=True),
        advice="Use more or larger cards, a lower max_model_len, or quantized weights.",
        # An architecture has no size of its own to make room for.
        changes=list(changes_for_memory(rehearsal, start)) if model.folder else [],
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


STAGE = Stage(
    "gpu-start",
    run,
    applies=lambda subject: subject.cell.for_gpu is not None,
    inputs=lambda subject: subject.cell.model and subject.cell.model.fingerprint,
)
