"""The weight files are whole, and the tensors that reach the model hold usable values."""

import dataclasses
from collections.abc import Iterator

from vllm_compat.checks.fault import Fault
from vllm_compat.core.files import digest
from vllm_compat.inputs.weights import Stored, Weights
from vllm_compat_worker.weights.values import first_non_finite
from ..answers import Answer, Gap, Held, NotApplicable, errors_in
from ..checkpoint import file_causes
from ..checkpoint.faults import Cause, Sign, Symptom, fault_of, some_of
from ..checkpoint.full_size import Load
from ..checkpoint.scripts import Layout
from ..checkpoint.tensor_causes import lost_quantization
from ..stage import Stage, Subject

FLOATS = ("F16", "BF16", "F32", "F64")


def run(subject: Subject) -> Iterator[Answer]:
    """Read the files ourselves, so that damage and NaN count whether or not a loader could run."""
    layout = Layout(subject.workspace.environment, subject.model, subject.weights, subject.adapter)
    if not (subject.weights or subject.adapter):  # A repository may have none.
        yield NotApplicable()
    earlier = [fault for answers in subject.answers.values() for fault in errors_in(answers)]
    for weights, stage in ((subject.weights, "full-size-load"), (subject.adapter, "adapter-load")):
        if weights is None:
            continue
        load, is_adapter = subject.evidence(stage), weights.model.is_adapter
        if cause := file_causes.damage(weights):
            if load is None and not any(fault.name == cause.name for fault in earlier):
                fault = fault_of(Sign(Symptom.DAMAGED, cause.name), cause, "")
                yield layout.reproducing(fault, is_adapter)
            else:
                yield Gap(f"The values were not read. {cause.sentence}")
            continue
        for found in _kept_faults(subject, weights, load):
            if not isinstance(found, Fault):
                yield found
            # Beside another error, only NaN is news: it will still be there when that is mended.
            elif not earlier or found.evidence.symptom is Symptom.NOT_FINITE:
                yield layout.reproducing(found, is_adapter)
        yield Held()


def _kept_faults(subject: Subject, weights: Weights, load: Load | None) -> list[Fault[Sign] | Gap]:
    """Return the faults of the tensors that `load` used. No change of options reads them again."""
    tensors = list(weights.tensors.values())
    if load:
        tensors = [stored for source in sorted(load.used) if (stored := weights.find(*source))]
    files = dataclasses.replace(weights.model, options={}, own_adapter=None).fingerprint
    key = "values", files, weights.model.is_quantized, digest([stored.name for stored in tensors])
    return subject.workspace.remembered(key, lambda: list(find_faults(weights, tensors)))


def find_faults(weights: Weights, tensors: list[Stored]) -> Iterator[Fault[Sign] | Gap]:
    """Look for NaN, infinity, zeros and whole numbers in `tensors`."""
    model, sampled = weights.model, weights.prepare_samples(tensors)
    if len(sampled) < len(tensors):
        yield Gap(f"Only {len(sampled):,} of its {len(tensors):,} tensors were sampled.")
    broken, zeros = [], []
    for stored in sampled:
        # A bias, or a table of one row, may rightly be zero.
        is_zero = sum(size > 1 for size in stored.tensor.shape) > 1 and stored.tensor.size > 0
        for span, data in weights.values(stored):
            is_zero = is_zero and data.count(0) == len(data)
            kind = first_non_finite(data, stored.tensor.dtype)
            # Masks and bounds are infinite on purpose.
            if kind == "NaN" or (kind and _is_learnt(stored)):
                broken.append((stored, span, kind))
                break
        if is_zero:
            zeros.append(stored)
    if broken:
        stored, span, kind = broken[0]
        sentence = (
            f"There is {kind} in {some_of([entry[0].name for entry in broken])}; "
            "training probably diverged, or a conversion to float16 overflowed."
        )
        cause = Cause(stored.name, sentence, advice="Go back to a checkpoint from before that.")
        consequence = "vLLM starts all the same, and computes NaN with it."
        yield fault_of(Sign(Symptom.NOT_FINITE, stored=stored, expected=span), cause, consequence)
    if zeros:
        yield _zeros(weights, zeros)
    if not (model.is_adapter or model.is_quantized):
        for stored in [s for s in tensors if _is_learnt(s) and s.tensor.dtype not in FLOATS][:1]:
            consequence = f"vLLM takes its {stored.tensor.dtype} values for the weights themselves."
            # Eight-bit floats without scales are a plain cast, which only loses precision.
            severity = "warning" if stored.tensor.dtype.startswith("F") else "error"
            cause = lost_quantization(stored.name)
            yield fault_of(Sign(Symptom.NOT_FLOAT, stored=stored), cause, consequence, severity)


def _zeros(weights: Weights, zeros: list[Stored]) -> Fault[Sign]:
    model, names = weights.model, [stored.name for stored in zeros]
    amount = "There are only zeros" if model.real_weights else "The samples show only zeros"
    cause = Cause(names[0], f"{amount} in {some_of(names)}.")
    if model.is_adapter:
        consequence = "PEFT starts an adapter so, and until it is trained it changes nothing."
    else:
        consequence = "A download that stopped, or shards that were never gathered, leave that."
    span, _ = next(weights.values(zeros[0]))
    return fault_of(
        Sign(Symptom.ZEROS, stored=zeros[0], expected=span), cause, consequence, "warning"
    )


def _is_learnt(stored: Stored) -> bool:
    return stored.name.endswith(".weight") or "lora_" in stored.name


def _stage(name: str, reads_all: bool) -> Stage:
    def applies(subject: Subject) -> bool:
        model = subject.model
        has_files = (subject.has_users_files and model.has_weights) or subject.adapter
        return bool(has_files) and model.real_weights == reads_all

    return Stage(name, run, applies, runs_after_errors=True)


SAMPLED, WHOLE = _stage("weights-sampled", False), _stage("weights", True)
