"""Find the faults in what the release's loader did with a checkpoint's tensors."""

import re
from collections.abc import Iterator

from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.inputs.repairs import Repair
from vllm_compat.inputs.weights import Weights
from vllm_compat_worker.weights.names import lora_pairs, pattern
from ..answers import Note
from ..miniature.tensor_names import separate_head, unwrapped
from . import file_causes, tensor_causes
from .faults import Cause, Sign, Symptom, fault_of, some_of
from .full_size import FullSize, Load
from .tensor_causes import DERIVED, LAYER

# Encoders come with and without these, and an embedding needs none of them.
HEADS = re.compile(r"pooler|(^|\.)(lm_head|cls)\.")
# Layers past the last that only speculative decoding loads.
DRAFT_LAYERS = re.compile(r"nextn|mtp")
UNTRAINED = "vLLM starts all the same, and answers with values that were never trained."


def crash_fault(full: FullSize, weights: Weights, load: Load) -> Fault[Sign] | None:
    """Explain the loader's crash by the checkpoint's files. None if they are not the cause."""
    assert load.crash is not None
    cause = _file_cause(weights, load)
    if cause is None:
        control = full.control
        if full.is_our_limit(load.crash):
            return None
        if control and control.crash and control.crash.cause == load.crash.cause:
            return None
        current = load.current and load.current[1]
        cause = tensor_causes.explain(full, weights, current) or _unexplained(full, load)
    return fault_of(Sign(Symptom.CRASH), cause, "vLLM cannot load it.", crash=load.crash)


def silent_faults(full: FullSize, weights: Weights, load: Load) -> Iterator[Fault[Sign] | Note]:
    """Yield the faults of a load that finished without an error."""
    if fault := _unfilled(full, weights, load) or _cut(full, weights, load):
        yield fault
        if fault.is_error:
            return
    yield from _lost_head(full, weights, load) or _overwritten(weights, load)
    yield from _unused(full, weights, load)
    yield from _shadowed(weights)


def _file_cause(weights: Weights, load: Load) -> Cause | None:
    return (
        file_causes.damage(weights)
        or file_causes.no_tensors(weights)
        or file_causes.wrong_files(weights, load)
    )


def _unexplained(full: FullSize, load: Load) -> Cause:
    name = load.current[1] if load.current else next(reversed(load.opened), full.model.source)
    if full.control and not full.control.crash:
        change = Change("Save the tensors anew, as safetensors.", repair=Repair())
        return Cause(name, f"The loader stops at {name}.", change)
    return Cause(name, f"The loader stops at {name}.", layer="vllm")


def _unfilled(full: FullSize, weights: Weights, load: Load) -> Fault[Sign] | None:
    names = [n for n in load.unfilled if not (full.model.kind == "embed" and HEADS.search(n))]
    if not names:
        return None
    control = full.control if full.control and not full.control.crash else None
    if control and not (names := [name for name in names if name not in control.unfilled]):
        return None
    cause = _file_cause(weights, load) or tensor_causes.explain(full, weights, None)
    if cause or control:
        cause = cause or Cause(names[0], f"Nothing fills {some_of(names, 'parameter')}.")
        return fault_of(Sign(Symptom.UNFILLED, names[0]), cause, UNTRAINED)
    cause = Cause(names[0], f"Nothing in the checkpoint fills {some_of(names, 'parameter')}.")
    consequence = "That is right only if vLLM sets it by itself, and nothing here can tell."
    return fault_of(Sign(Symptom.UNFILLED, names[0]), cause, consequence, "warning")


def _cut(full: FullSize, weights: Weights, load: Load) -> Fault[Sign] | None:
    names = [name for _, name in load.used_in_part]
    if names and full.expected:
        wrong = full.expected.misfits(weights.shapes)
        names = [name for name in names if name in wrong]
    if not names:
        return None
    cause = tensor_causes.explain(full, weights, names[0])
    consequence = f"vLLM starts all the same, and uses only a part of {some_of(names)}."
    severity = "error" if cause else "warning"
    return fault_of(
        Sign(Symptom.CUT, names[0]), cause or Cause(names[0], ""), consequence, severity
    )


def _lost_head(full: FullSize, weights: Weights, load: Load) -> list[Fault[Sign]]:
    if not (full.model.kind == "generate" and (pair := separate_head(weights))):
        return []
    head, embeddings = pair
    overwritten = [lost[1] for lost, kept in load.overwritten if {lost[1], kept[1]} == set(pair)]
    if head in [name for _, name in load.unused]:
        symptom, lost = Symptom.UNUSED, head
    elif overwritten:
        symptom, lost = Symptom.OVERWRITTEN, overwritten[0]
    else:
        return []
    consequence = f"vLLM starts all the same, and answers without {lost}."
    if not full.files.ties_embeddings:
        sentence = f"{head} differs from {embeddings}, and this release ties the two."
        return [fault_of(Sign(symptom, lost), Cause(head, sentence, layer="vllm"), consequence)]
    sentence = (
        f"{head} differs from {embeddings}, and config.json has tie_word_embeddings true; "
        "the head was probably trained or merged on its own."
    )
    untied: dict[str, object] = {"tie_word_embeddings": False}
    untied.update({"text_config": dict(untied)} if "text_config" in full.files.config else {})
    cause = Cause(head, sentence, Change.in_config(untied))
    return [fault_of(Sign(symptom, lost), cause, consequence)]


def _overwritten(weights: Weights, load: Load) -> list[Fault[Sign]]:
    """Find two different tensors that went to one parameter, and return the worst such case."""
    faults = []
    for lost, kept in load.overwritten:
        first, second = weights.find(*lost), weights.find(*kept)
        if not (first and second) or weights.are_alike(first, second):
            continue
        if foreign := [s.file for s in (second, first) if s.file not in weights.own_files]:
            cause = file_causes.leftover(weights, foreign[0])
        else:
            sentence = f"{first.name} in {first.file} and {second.name} in {second.file} are one parameter."
            cause = Cause(second.name, sentence, advice="Export the checkpoint again.")
        consequence = f"They differ in {second.name}, and the last one read, {second.file}, wins."
        severity = "warning" if second.file in weights.own_files else "error"
        faults.append(fault_of(Sign(Symptom.OVERWRITTEN, first.name), cause, consequence, severity))
        if severity == "error":
            return faults[-1:]
    return faults[:1]


def _unused(full: FullSize, weights: Weights, load: Load) -> Iterator[Fault[Sign] | Note]:
    real = weights.shapes
    names = [n for _, n in load.unused if n in real and not (DERIVED.search(n) or HEADS.search(n))]
    if not names:
        return
    consequence = "vLLM starts all the same, and leaves that out."
    if lora_pairs(names) and (cause := tensor_causes.explain(full, weights, names[0])):
        yield fault_of(Sign(Symptom.UNUSED, names[0]), cause, consequence)
        return
    if full.expected:
        media, exact = full.files.media, {*full.expected.shapes, *full.expected.tied}
        known = set(map(unwrapped, exact))
        # A tower's last layers may go unused, under the names of any version of transformers.
        names = [n for n in names if not (n in exact or (media and unwrapped(n) in known))]
    used = [name for _, name in load.used]
    has_drafts = any(map(DRAFT_LAYERS.search, full.files.config))
    kinds = set() if has_drafts else set(map(pattern, used))
    places = set(map(_place, used))
    if near := [name for name in names if pattern(name) in kinds or _place(name) in places]:
        if full.expected:
            cause = tensor_causes.surplus(full, real, near)
        else:
            cause = Cause(near[0], f"The checkpoint has {some_of(near)}.")
        # Layers may be left off on purpose. A part of a layer that the config merely denies is not.
        is_denied = cause.change and cause.change.config and _place(near[0]) in places
        severity = "error" if is_denied else "warning"
        yield fault_of(Sign(Symptom.UNUSED, near[0]), cause, consequence, severity)
    elif names:
        yield Note(f"vLLM does not use {some_of(names)}")


def _place(name: str) -> str:
    """Return the numbered layer, or else the module, that a tensor belongs to."""
    layer = LAYER.match(name)
    return layer[0] if layer else name.rpartition(".")[0]


def _shadowed(weights: Weights) -> Iterator[Fault[Sign]]:
    """Find a single file beside other shards. transformers takes that, and vLLM the shards."""
    single = weights.index_name.removesuffix(".index.json")
    if weights.model.repair or single in weights.own_files or single not in weights.contents:
        return
    for name, shard in weights.tensors.items():
        if (other := weights.find(single, name)) and not weights.are_alike(shard, other):
            sentence = (
                f"{single} differs in {name} from the shards that {weights.index_name} names."
            )
            cause = Cause(single, sentence, advice="Delete whichever of the two is the older.")
            consequence = f"vLLM serves the shards, where transformers would load {single}."
            yield fault_of(Sign(Symptom.SHADOWED, single), cause, consequence, "warning")
            return
