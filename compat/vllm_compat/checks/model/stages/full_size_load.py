"""The release's own loader takes the checkpoint's tensors at their real size, and uses them all."""

from collections.abc import Iterator

from vllm_compat.checks.fault import Fault
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.weights import Weights
from vllm_compat_worker import protocol
from ..answers import Answer, Gap, Held, NotApplicable, errors_in
from ..blame.engine import rule_out_others
from ..checkpoint import load_faults
from ..checkpoint.faults import Cause, Sign, Symptom, fault_of
from ..checkpoint.full_size import has_quantized_files
from ..checkpoint.tensor_causes import DERIVED
from ..stage import Stage, Subject


def run(subject: Subject) -> Iterator[Answer]:
    """Its evidence is the `Load`, if that finished."""
    model, weights = subject.model, subject.weights
    if weights is None or not weights.files:
        if found := [name for name in model.file_names() if name.lower().endswith(".gguf")]:
            raise Untested(
                f"Its weights are in {found[0]}, and GGUF is not checked; name the checkpoint "
                "that it was converted from."
            )
    if weights is None:
        yield Gap("It has no weights, so only a miniature of its config was loaded.")
        return
    if has_quantized_files(model):  # The quantization's stage loads these, for a card.
        yield NotApplicable()
        return
    full, layout = subject.full, subject.layout
    load = full.load(full.stage(weights))
    if load.crash is None:
        for answer in load_faults.silent_faults(full, weights, load):
            yield layout.reproducing(answer) if isinstance(answer, Fault) else answer
        # The adapter's script loads the base too.
        yield Held(script=None if subject.adapter else layout.repeating(load), evidence=load)
    elif any(fault.crash for fault in errors_in(subject.answers["config-keys"])):
        yield Gap("The model cannot be built from its config.")
    elif load.stage == "weights" and (fault := load_faults.crash_fault(full, weights, load)):
        yield layout.reproducing(fault)
    else:
        yield from _unexplained(subject, weights, load.crash)


def _unexplained(subject: Subject, weights: Weights, crash: Crash) -> Iterator[Answer]:
    """Judge a crash that the files do not explain, with the running miniature as the control."""
    full, trial = subject.full, subject.trial
    could_not = f"It could not be loaded at full size here ({crash})"
    if trial.start_crash:  # The engine's stage explains that.
        raise Untested(f"{could_not}.")
    if trial.model.real_weights:
        yield Held()
        yield Gap(
            f"The engine loads the weights, but that could not be watched ({crash}).",
            name="tensors",
        )
        return
    if crash.ending == "timeout":
        raise Untested(f"{could_not}; try a longer --timeout.")
    misfits = full.expected.misfits(weights.shapes) if full.expected else None
    has_expected_tensors = misfits is not None and all(map(DERIVED.search, misfits))
    small = protocol.load_at_full_size(trial.files.folder, trial.options, None)
    if not (full.is_our_limit(crash) or full.report(subject.workspace.worker, small)["crash"]):
        # The size made the difference, and not the meta device.
        rule_out_others(trial, crash)
        layer = "vllm" if has_expected_tensors else "checkpoint"
        cause = Cause("config.json", "A miniature of the model runs.", layer=layer)
        consequence = "At its real size, vLLM cannot load it."
        yield subject.layout.reproducing(
            fault_of(Sign(Symptom.CRASH), cause, consequence, crash=crash)
        )
    elif has_expected_tensors:
        yield Gap(f"{could_not}. Its tensors have the names and shapes that transformers expects.")
    else:
        raise Untested(f"{could_not}, though a miniature starts; try --real-weights.")


STAGE = Stage(
    "full-size-load", run, applies=lambda subject: subject.has_users_files, runs_after_errors=True
)
