"""Add the rehearsal's verdict to what the CPU showed of a model."""

import dataclasses
import re
from collections.abc import Callable

from vllm_compat.checks.context import Context
from vllm_compat.checks.fix import Fix
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.errors import HarnessError, NoUsableGpu, Unsupported, Untested
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime import gpu_workers
from vllm_compat.runtime.cards import NamedCard
from vllm_compat.runtime.gpus import GIB
from vllm_compat_worker import protocol
from ..self_test import KNOWN_GOOD
from . import rules, scripts
from .attempts import Attempt, Rehearser, SetUp, rehearser_for

# Options that say how a model lies on its cards. The rehearsal judges them, in the miniature's place.
CARD_OPTION = re.compile(
    r"parallel|^gpu_|_gpu_|kv_cache|attention_config|backend$|enforce_eager|compilation|cuda_?graph"
    r"|offload|^max_model_len|^max_num_|block_size|swap_space|all_reduce|chunked_prefill"
)
CHOICES = ("engine", "attention", "dtype", "quantization")
FIGURES = ("cards", "max_model_len", "weights", "cache", "margin", "budget")


def without_card(cell: Cell) -> Cell:
    """The part of the cell that the CPU can run."""
    if cell.for_gpu is None or cell.model is None:
        return cell
    options = {k: v for k, v in cell.model.options.items() if not CARD_OPTION.search(k)}
    model = dataclasses.replace(cell.model, options=options)
    return dataclasses.replace(cell, model=model, for_gpu=None)


def run(
    cell: Cell, workspace: Workspace, context: Context, on_cpu: Callable[[Cell], Outcome]
) -> Outcome:
    assert cell.model is not None
    assert cell.for_gpu is not None
    card, model = cell.for_gpu, cell.model
    context.once(("kernels", cell.environment, card), lambda: _require_kernels(workspace, card))
    outcome = on_cpu(without_card(cell))
    outcome.details = {k: v for k, v in outcome.details.items() if k not in CHOICES}
    notes = outcome.details["notes"] = [
        note for note in outcome.details.get("notes", ()) if "--for-gpu" not in note
    ]
    if outcome.status in ("fail", "unsupported", "error"):
        notes.append("it was not rehearsed, since the checks on the CPU stop it first")
        return outcome
    try:
        with rehearser_for(workspace, model, card) as rehearser:
            attempt = workspace.latest(
                "rehearsal",
                (model.fingerprint, card),
                lambda: rehearser.attempt(SetUp(model.options)),
            )
            _record(attempt, card, outcome)
            if attempt.is_sized:
                _judge_memory(rehearser, attempt, outcome)
            else:
                context.once(
                    ("rehearsal", cell.environment, card), lambda: _self_test(workspace, card)
                )
                rules.rule_out_others(rehearser, attempt)
                _report_refusal(rehearser, attempt, outcome)
    except Untested as stop:
        outcome.status, outcome.reason = "untested", f"{stop} On the CPU: {outcome.reason}"
        outcome.details["blame"] = stop.rule
    return outcome


def _require_kernels(workspace: Workspace, card: NamedCard) -> None:
    with workspace.job() as job:
        cuda, architectures = job.call(protocol.describe_build())
    if cuda is None:
        raise Untested(
            "A rehearsal needs vLLM's CUDA build, and this torch is for the CPU; leave out --python."
        )
    if not gpu_workers.has_kernels(card.capability, architectures):
        raise Unsupported(f"This release has no kernels for the {card}.")


def _self_test(workspace: Workspace, card: NamedCard) -> None:
    """A refusal counts only where a known-good model starts for the same card."""
    with rehearser_for(workspace, KNOWN_GOOD, card) as rehearser:
        attempt = rehearser.attempt(SetUp({"dtype": "float16"}))
    if not attempt.is_sized:
        stop = NoUsableGpu if attempt.crash and attempt.crash.is_refusal else HarnessError
        raise stop(f"Not even a known-good model starts for the {card} ({attempt.crash}).")


def _record(attempt: Attempt, card: NamedCard, outcome: Outcome) -> None:
    facts = attempt.facts
    outcome.details.update({name: facts[name] for name in CHOICES if facts.get(name)})
    figures = {name: facts[name] for name in FIGURES if name in facts}
    outcome.details["rehearsal"] = {"card": str(card), **figures}
    outcome.details["notes"].append(f"the {card.name} was only described to vLLM, so no kernel ran")
    if attempt.unarranged:
        outcome.details["notes"].append(
            f"its weights could not be arranged for the kernels ({attempt.unarranged})"
        )


def _report_refusal(rehearser: Rehearser, attempt: Attempt, outcome: Outcome) -> None:
    assert attempt.crash is not None
    message = f"vLLM refuses to start this model for {_cards(rehearser, attempt)}."
    if rehearser.model.folder is None:
        message += " It has transformers' default sizes, from which a checkpoint's may differ."
    finding = attempt.crash.as_finding("gpu.refused", "error", "vllm", message)
    finding = dataclasses.replace(finding, id=_id_for(finding, rehearser, attempt))
    scripts.for_attempt(rehearser, attempt).attach(finding, outcome)
    outcome.add(finding)
    outcome.reason = f"{message} ({attempt.crash})"


def _id_for(finding: Finding, rehearser: Rehearser, attempt: Attempt) -> str:
    """The fix and the reproduction are for one model on one card."""
    cause = finding.id, rehearser.model.name, rehearser.card.name, attempt.set_up.options
    return Finding.of(finding.code, cause, finding.severity, finding.layer, message="").id


def _judge_memory(rehearser: Rehearser, attempt: Attempt, outcome: Outcome) -> None:
    model, facts, cards = rehearser.model, attempt.facts, _cards(rehearser, attempt)
    outcome.covered.append("gpu-start")
    if model.folder and not model.reference:
        outcome.covered.append("gpu-memory")
    sizes = describe_memory(attempt)
    if model.folder is None:
        sizes += " That is at the size of transformers' default config; name a checkpoint."
    elif model.reference:
        sizes += " That is at the size of the files that the export was tried on."
    if not attempt.is_comfortable:
        # Without that step, weights that the release quantizes as it loads are counted too large.
        is_unsure = attempt.unarranged and "quantization" in model.options
        if attempt.crash and is_unsure:
            raise Untested(
                f"Its size once quantized is unknown ({attempt.unarranged}); run it on the card."
            )
        is_certain = bool(attempt.crash and model.folder)
        message = f"The model {'does' if is_certain else 'may'} not fit {cards}. {sizes}"
        error = attempt.crash.summary if attempt.crash else scripts.TOO_TIGHT
        severity = "error" if is_certain else "warning"
        finding = Finding.of("gpu.memory", message, severity, "vllm", message=message, error=error)
        finding.id = _id_for(finding, rehearser, attempt)
        scripts.for_attempt(rehearser, attempt, about_memory=True).attach(finding, outcome)
        advice = "Use more or larger cards, a lower max_model_len, or quantized weights."
        Fix(advice, None, None, None).attach(finding, outcome)
        outcome.add(finding)
    else:
        outcome.details["notes"].append(f"{sizes[0].lower()}{sizes[1:-1]}")
    if facts.get("weights_as_loaded", 0) > rehearser.card.memory >= facts["weights"]:
        outcome.details["notes"].append(
            "before they are quantized its weights are larger than the card, "
            "which stops a release that loads them all first"
        )
    if outcome.status != "fail":
        if attempt.crash:
            cards += ", memory aside"
        chosen = f"{facts['engine']} engine and {facts['dtype']}"
        outcome.reason = f"vLLM starts it for {cards}, with its {chosen}; no kernel ran. On the CPU: {outcome.reason}"


def describe_memory(attempt: Attempt) -> str:
    facts = attempt.facts
    weights, cache, margin, budget = (facts[name] / GIB for name in FIGURES[2:])
    cache = (facts["fixed_cache"] or 0) / GIB or cache
    return (
        f"{'Each card' if facts['cards'] > 1 else 'It'} needs {weights + cache:.1f} GiB "
        f"({attempt.needed / 1e9:.1f} GB): {weights:.1f} GiB for the weights and {cache:.1f} GiB for "
        f"the KV cache of {facts['max_model_len']:,} tokens, and an assumed {margin:.1f} GiB more for "
        f"activations, where vLLM may use {budget:.1f} GiB."
    )


def _cards(rehearser: Rehearser, attempt: Attempt) -> str:
    count = attempt.set_up.cards
    return f"{count} × {rehearser.card}" if count > 1 else f"one {rehearser.card}"
