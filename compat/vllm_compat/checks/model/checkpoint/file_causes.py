"""Causes that lie in which files a folder has, and in whether they are whole."""

from vllm_compat.checks.change import Change
from vllm_compat.core.files import is_plain_utf8
from vllm_compat.inputs.models import WEIGHT_FILES
from vllm_compat.inputs.repairs import Repair
from vllm_compat.inputs.weights import Weights
from .faults import Cause, some_of
from .full_size import Load


def damage(weights: Weights) -> Cause | None:
    """Find a weight file that is missing, or that no loader could read."""
    if weights.model.repair:
        return None
    for name in weights.own_files:
        if problem := weights.damage.get(name):
            is_pointer = "LFS" in problem
            advice = "Run `git lfs pull`." if is_pointer else f"Download or copy {name} again."
            return Cause(name, f"{name} {problem}.", advice=advice)
    if missing := [name for name in weights.own_files if name not in weights.files]:
        sentence = (
            f"The checkpoint has {len(weights.own_files)} shards, "
            f"and the folder lacks {some_of(missing, 'shard')}."
        )
        return Cause(missing[0], sentence, advice="Download or copy the missing shards.")
    return None


def no_tensors(weights: Weights) -> Cause | None:
    """Find why the folder has no tensor that a loader could read, if it has none."""
    if weights.tensors:
        return None
    for name in weights.own_files:
        if keys := weights.contents[name].other_keys:
            sentence = f"{name} holds {some_of(keys, 'key')}, where a loader needs named tensors."
            return Cause(name, sentence, advice="Load it into the model, and use save_pretrained.")
    if weights.own_files:
        name = weights.own_files[0]
        sentence = (
            f"{name} holds no tensors, as when DeepSpeed or FSDP saves without gathering them."
        )
        return Cause(name, sentence, advice="Save it again from the gathered model.")
    found = sorted(
        str(path.relative_to(weights.folder))
        for pattern in WEIGHT_FILES
        for path in weights.folder.glob(pattern)
    )
    sentence = "The folder has no weight file that vLLM reads"
    if shards := [name for name in found if name.endswith(("model_states.pt", ".distcp"))]:
        sentence += f", only a trainer's shards that were never gathered, such as {shards[0]}."
        advice = "Gather them, with DeepSpeed's zero_to_fp32.py or `accelerate merge-weights`."
        return Cause(shards[0], sentence, advice=advice)
    if beneath := [name for name in found if "/" in name]:
        advice = "Serve the folder that holds the weights, or move them up."
        return Cause(beneath[0], f"{sentence}; {beneath[0]} lies a level down.", advice=advice)
    return Cause(weights.model.source, f"{sentence}.", advice="Save the weights beside the config.")


def wrong_files(weights: Weights, load: Load) -> Cause | None:
    """Find why the loader took other files than the checkpoint's own, if it did."""
    if weights.model.repair:
        return None
    index, saved = weights.index_name, weights.own_files
    foreign = [name for name in load.opened if name not in saved]
    in_foreign = bool(load.current and load.current[0] in foreign)
    last_is_foreign = bool(load.crash and foreign and load.opened[-1] in weights.damage)
    if in_foreign or last_is_foreign:
        return leftover(weights, load.current[0] if load.current else load.opened[-1])
    for name in saved:
        if load.current and load.current[1] in weights.contents[name].other_keys:
            sentence = f"{name} holds {load.current[1]!r}, which is no tensor, beside the weights."
            return Cause(name, sentence, Change("Save only the tensors.", repair=Repair()))
    if not (weights.folder / index).is_file() or set(saved) <= set(load.opened):
        return None
    if not (weights.indexed_files and is_plain_utf8(weights.folder / index)):
        problem = "cannot be read as an index"
    elif weights.indexed_files != saved:
        named = some_of(weights.indexed_files, "file")
        problem = f"is stale: it names {named}, and the weights are in {some_of(saved, 'file')}"
    else:
        return None
    step = f"Delete {index}." if len(saved) == 1 else f"Write {index} anew."
    return Cause(index, f"{index} {problem}.", Change(step, repair=Repair()))


def leftover(weights: Weights, name: str) -> Cause:
    """Return the cause for a file that the loader reads, and that is no part of the checkpoint."""
    saved = some_of(weights.own_files, "file")
    sentence = (
        f"vLLM reads {name} as well as {saved}, because no index says which files are the model's."
    )
    return Cause(name, sentence, Change(f"Move {name} out of the folder.", repair=Repair()))
