"""Faults in the values of tensors."""

from collections.abc import Iterator

from vllm_compat.inputs.weights import Stored, Weights
from vllm_compat_worker.weights.values import first_non_finite
from .faults import Cause, Fault, Symptom, some_of
from .tensor_causes import lost_quantization

FLOATS = ("F16", "BF16", "F32", "F64")


def find_faults(weights: Weights, tensors: list[Stored], notes: list[str]) -> Iterator[Fault]:
    """Look for NaN, infinity and zeros in the `tensors` that reach the model."""
    model, sampled = weights.model, weights.prepare_samples(tensors)
    if len(sampled) < len(tensors):
        notes.append(f"only {len(sampled):,} of its {len(tensors):,} tensors were sampled")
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
        place = {"stored": stored, "evidence": span, "in_adapter": model.is_adapter}
        yield Fault(Symptom.NOT_FINITE, cause, consequence, **place)  # type: ignore[arg-type]
    if zeros:
        yield _zeros(weights, zeros)
    if not (model.is_adapter or model.is_quantized):
        for stored in [s for s in tensors if _is_learnt(s) and s.tensor.dtype not in FLOATS][:1]:
            consequence = f"vLLM takes its {stored.tensor.dtype} values for the weights themselves."
            # Eight-bit floats without scales are a plain cast, which only loses precision.
            severity = "warning" if stored.tensor.dtype.startswith("F") else "error"
            cause = lost_quantization(stored.name)
            yield Fault(Symptom.NOT_FLOAT, cause, consequence, severity, stored=stored)


def _zeros(weights: Weights, zeros: list[Stored]) -> Fault:
    model, names = weights.model, [stored.name for stored in zeros]
    amount = "There are only zeros" if model.real_weights else "The samples show only zeros"
    cause = Cause(names[0], f"{amount} in {some_of(names)}.")
    if model.is_adapter:
        consequence = "PEFT starts an adapter so, and until it is trained it changes nothing."
    else:
        consequence = "A download that stopped, or shards that were never gathered, leave that."
    span, _ = next(weights.values(zeros[0]))
    place = {"stored": zeros[0], "evidence": span, "in_adapter": model.is_adapter}
    return Fault(Symptom.ZEROS, cause, consequence, "warning", **place)  # type: ignore[arg-type]


def _is_learnt(stored: Stored) -> bool:
    return stored.name.endswith(".weight") or "lora_" in stored.name
