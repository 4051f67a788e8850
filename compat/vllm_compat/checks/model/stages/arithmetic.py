"""Log-probabilities, embeddings and scores agree with transformers'."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import Script, assertion
from vllm_compat.core.errors import HarnessError, NoVerdict, Unsupported, Untested
from vllm_compat.inputs.adapters import design_of
from vllm_compat_worker import comparing, protocol
from vllm_compat_worker.comparing import flatten, shape
from ..answers import Answer, Held, NotApplicable, held_in
from ..blame.engine import rule_out_others
from ..checkpoint.faults import MERGE
from ..miniature.reference import has_plain_pooling, pooling_modes
from ..miniature.running import control
from ..miniature.scripts import MISMATCH, asking, in_reference, starting, with_model
from ..miniature.tolerance import tolerance
from ..miniature.trial import MissingTensor, Trial
from ..stage import Stage, Subject
from . import routing, uncompared
from .engine import crashed, guesses

MISSING_TENSOR = "AssertionError: vLLM starts without a tensor that the model needs"
# Every adapter has these, or they only describe it.
USUAL_KEYS = ("r", "lora_alpha", "lora_dropout", "peft_type", "task_type", "peft_version", "bias")


def run(subject: Subject) -> Iterator[Answer]:
    trial = subject.trial
    if trial.model.kind == "generate" and trial.is_encoder_decoder:
        if "audio" not in trial.files.media:
            raise Untested(
                "The engine starts, but its results are compared only where the encoder takes "
                "audio; compare them with transformers' yourself."
            )
        yield NotApplicable()  # The stage for audio answers for this one.
    elif crash := trial.request_crash:
        rule_out_others(trial, crash)
        if crash.is_refusal and crash.frames[-1].module.startswith("vllm.entrypoints"):
            raise Unsupported(crash.summary)
        yield crashed(subject, "pooling.crash", "A pooling request crashes the engine", crash)
    elif held_in(subject.answers["sentence-transformers"]) and not has_plain_pooling(trial.model):
        yield NotApplicable()  # That stage has judged all of its modules.
    elif uncompared.applies(trial):
        yield from uncompared.judge(subject)
    elif isinstance(found := compare(trial), Held):
        yield found
    elif trial.model.own_adapter:
        yield replace(_with_ignored_setting(subject, found), changes=[*guesses(subject), MERGE])
    else:
        yield replace(found, changes=guesses(subject))


def compare(trial: Trial) -> Held | Fault[None]:
    """Hold the answers of the trial's engine against transformers. Raises `Untested`."""
    try:
        if trial.model.kind == "generate" and trial.may_pick_otherwise and trial.files.has_experts:
            return routing.compare(trial)
        if trial.model.kind == "generate":
            return _compare_log_probabilities(trial)
        script = with_model(trial, with_tokenizer=bool(trial.scores))
        script.add(*starting(script, trial), *asking(script, trial, bool(trial.scores)))
        return compare_pooled(trial, trial.answers + trial.scores, script.add, script)
    except MissingTensor as lack:
        script, call = with_model(trial), protocol.loading_report(trial.reference_terms())
        return Fault(
            "load.wrong-result" if trial.model.kind == "generate" else "pooling.wrong-result",
            ("missing", trial.model.source, lack.name),
            f"{lack} vLLM starts all the same, and answers with values that were never trained.",
            layer="checkpoint",
            error=MISSING_TENSOR,
            script=script.add(
                *starting(script, trial),
                f'print("missing:", missing := {in_reference(script, trial, call)}["missing"])',
                assertion("not missing", MISSING_TENSOR),
            ),
        )


def _compare_log_probabilities(trial: Trial) -> Held | Fault[None]:
    def compute(dtype: str) -> list[Any]:
        return trial.ask_reference(trial.log_probabilities_call(dtype))

    expected, model = compute("float32"), trial.model
    gap = comparing.generation_gap(trial.answers, expected)
    allowed = tolerance(trial, gap, expected, compute)
    script, call = with_model(trial), trial.log_probabilities_call()
    script.add(
        *starting(script, trial),
        *asking(script, trial),
        f"expected = {in_reference(script, trial, call, prompts='prompts', answers='answers')}",
        'print("largest difference:", gap := generation_gap(answers, expected))',
        assertion(f"gap <= {allowed}", MISMATCH),
    )
    if gap <= allowed:
        return Held(f"Log-probabilities are within {gap:.0e} of {trial.reference_name}.", script)
    adapter = model.own_adapter
    return Fault(
        "load.wrong-result",
        (model.architecture, adapter.source) if adapter else model.architecture,
        f"vLLM's log-probabilities for {model.architecture}{' with this adapter' if adapter else ''} "
        f"differ from {trial.reference_name} by up to {gap:.2g}, where {allowed:.2g} is allowed.",
        layer="client" if _is_the_exporters_doing(trial) else "vllm",
        error=MISMATCH,
        script=script,
    )


def _is_the_exporters_doing(trial: Trial) -> bool:
    """Return whether vLLM agrees with transformers about the exported files themselves."""
    if trial.model.variant != "merged" or trial.model.reference is None:
        return False
    files = replace(trial.files, model=replace(trial.model, reference=None))
    return isinstance(compare(replace(trial, files=files)), Held)


def compare_pooled(
    trial: Trial, answers: list[dict[str, Any]], finish: Callable[..., Script], start: Script
) -> Held | Fault[None]:
    """Hold pooled values against transformers. Each answer has a "prompt", a "text" or a "pair".

    `start` is a script that gets the `answers`, and `finish` adds the lines that compare them.
    """
    modes, values = pooling_modes(trial.model), comparing.values_of(answers)
    outputs = trial.ask_reference(trial.outputs_call(answers))
    architecture, sizes = trial.model.architecture, map(shape, (values[0], outputs[0]))
    # Reward models with code of their own score whole texts, tokens or steps, as they please.
    if not modes and architecture.endswith("RewardModel") and len(set(map(math.prod, sizes))) > 1:
        raise Untested(
            f"vLLM and the code of {architecture} score different parts of a text; compare its scores yourself."
        )
    forms = comparing.right_forms(outputs, modes)
    gap, form = comparing.pooled_gap(answers, outputs, modes)

    def compute(dtype: str) -> Any:
        rounded = trial.ask_reference(trial.outputs_call(answers, dtype))
        return comparing.right_forms(rounded, modes)[form]

    allowed = tolerance(trial, gap, forms[form], compute)
    script = finish(
        f"outputs = {in_reference(start, trial, trial.outputs_call([]), inputs='answers')}",
        f"gap, form = pooled_gap(answers, outputs, {modes})",
        'print("vLLM:", flatten(answers[0]["values"])[:8], "differs by", gap, "from", form)',
        assertion(f"gap <= {allowed}", MISMATCH),
    )
    if gap <= allowed:
        return Held(f"The results are within {gap:.0e} of {trial.reference_name} ({form}).", script)
    cause, message = _describe_mismatch(architecture, values, next(iter(forms.values())), gap)
    return Fault("pooling.wrong-result", cause, message, error=MISMATCH, script=script)


def _describe_mismatch(
    architecture: str, answers: list[Any], expected: list[Any], gap: float
) -> tuple[str, str]:
    """Return the cause, and a sentence about it."""
    got, wanted = (flatten(values[0]) for values in (answers, expected))
    if len(got) != len(wanted):
        ours, theirs = (list(shape(values[0])) for values in (answers, expected))
        return "shape", f"vLLM returns a result of shape {ours} where transformers' has {theirs}."
    if len(set(flatten(answers))) == 1:
        logits = ", ".join(f"{flatten(values)[0]:.2f}" for values in expected)
        why = ", as a softmax over one label does" if got == [1] else ""
        message = f"vLLM returns {got[0]} for every input{why}; transformers gives {logits}."
        return "constant", message
    message = f"vLLM's results for {architecture} differ from transformers' by up to {gap:.2g}."
    return architecture, message


def _with_ignored_setting(subject: Subject, fault: Fault[None]) -> Fault[None]:
    """Find the adapter's setting without which vLLM and PEFT agree, and name it in the fault."""
    adapter = subject.model.own_adapter
    assert adapter is not None
    for key, value in design_of(adapter)["settings"].items():
        if key in (*USUAL_KEYS, "target_modules") or not value:
            continue
        plainer = replace(
            subject.model, own_adapter=adapter.with_config({key: None}), real_weights=False
        )
        try:
            with control(subject.workspace, plainer) as trial:
                agrees = not trial.crash and isinstance(compare(trial), Held)
        except HarnessError:
            raise
        except NoVerdict:  # The fault stands, with its cause unnamed.
            continue
        if agrees:
            sentence = f"They agree without the adapter's {key}, which vLLM does not honour."
            return replace(fault, name=key, message=f"{fault.message} {sentence}")
    return fault


def _applies(subject: Subject) -> bool:
    return subject.is_direct("load" if subject.model.kind == "generate" else "pooling")


STAGE = Stage("arithmetic", run, _applies, needs=("engine-run",))
