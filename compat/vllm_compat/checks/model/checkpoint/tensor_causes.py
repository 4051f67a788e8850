"""Causes that show in how a checkpoint's tensors differ from those that its config calls for."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_compat.checks.change import Change
from vllm_compat.inputs.models import ADAPTER_CONFIG, label_names
from vllm_compat.inputs.repairs import Repair
from vllm_compat.inputs.weights import Shapes, Weights
from vllm_compat_worker.weights.names import lora_pairs, pattern
from . import renames
from .faults import Cause, some_of
from .full_size import Expected, FullSize

# Computed from the config, and saved only by old or foreign code.
DERIVED = re.compile(
    r"(inv_freq|_cached|masked_bias|\.(attn|attention)\.bias|_mask|position_ids|_extra_state)$"
)
QUANTIZED = re.compile(r"\.(qweight|qzeros|g_idx|SCB|weight_packed|absmax|quant_\w+|\w*scale\w*)\b")
LAYER = re.compile(r"(.*?\.)(\d+)\.")
NOT_GATHERED = "Save it again with the parameters gathered, or run DeepSpeed's zero_to_fp32.py."
MAX_KEYS_TRIED = 16
# A size of the tensors, and the size that the config calls for in its place.
SizePair = tuple[int, int]


@dataclass(frozen=True)
class KeyChange:
    scope: str | None  # A table within the config.
    key: str
    old: Any
    new: Any
    # With whatever must change along with it.
    changes: dict[str, Any]

    @property
    def name(self) -> str:
        return f"{self.scope}.{self.key}" if self.scope else self.key


def explain(full: FullSize, weights: Weights, current: str | None) -> Cause | None:
    """Return the cause that explains the `current` tensor, on which the loader stopped, or the first."""
    first = None
    for cause in _causes(full, weights):
        if current is None or current in cause.tensors:
            return cause
        first = first or cause
    return first


def emptied(real: Shapes) -> Cause | None:
    """Find tensors that have a shape with a zero in it."""
    if not (empty := [name for name, shape in real.items() if shape and not math.prod(shape)]):
        return None
    sentence = (
        f"There are no values in {some_of(empty)}: "
        "these look like ZeRO-3 or FSDP shards that were never gathered."
    )
    return Cause(empty[0], sentence, advice=NOT_GATHERED, tensors=frozenset(empty))


def _causes(full: FullSize, weights: Weights) -> Iterator[Cause]:
    real, expected = weights.shapes, full.expected
    yield from filter(None, [emptied(real), _unmerged(weights)])
    if expected is None:
        return
    known = [*expected.shapes, *expected.tied]
    mapping = renames.match_names(real, known)
    # safetensors saves tied tensors once, and may keep the name that loaders skip.
    after = {mapping.get(name, name): name for name in real}
    for name, kept in expected.tied.items():
        if name in after and kept not in after:
            mapping[after.pop(name)] = after[kept] = kept
    if mapping:
        yield _renamed(mapping, real, expected)
    real = {mapping.get(name, name): shape for name, shape in real.items()}
    wrong = expected.misfits(real)
    missing = [name for name in expected.shapes if name not in real]
    extra = [name for name in real if name not in expected.shapes and name not in expected.tied]
    if scales := [name for name in extra if QUANTIZED.search(name)]:
        yield lost_quantization(scales[0], frozenset(wrong))
    if misshaped := [name for name in known if name in real and name in wrong]:
        yield _misshaped(full, real, misshaped)
    if head := _score_head(full, real, missing):
        yield head
    elif missing:
        yield _missing(full, missing, [name for name in extra if not DERIVED.search(name)])
    if extra:
        yield surplus(full, real, extra)


def lost_quantization(name: str, tensors: frozenset[str] = frozenset()) -> Cause:
    sentence = (
        f"The weights are quantized, as {name} shows, and config.json has no quantization_config."
    )
    advice = "Restore quantization_config, or merge into the base in 16 bits and save that."
    return Cause(name, sentence, advice=advice, tensors=tensors)


def _unmerged(weights: Weights) -> Cause | None:
    """Find LoRA tensors among a model's weights."""
    real = weights.shapes
    pairs = lora_pairs(real)
    if not pairs:
        return None
    names = sorted(name for pair in pairs.values() for name in pair.values())
    if not any({f"{m}.weight", f"{m}.base_layer.weight"} & real.keys() for m in pairs):
        sentence = (
            f"The folder holds only a LoRA adapter, such as {names[0]}, beside its config.json."
        )
        advice = "Serve the base with this folder as its adapter, or merge the two."
        return Cause(names[0], sentence, advice=advice, tensors=frozenset(real))
    sentence = f"The checkpoint was saved from a PEFT wrapper that was never merged: it has {some_of(names)}."
    config = weights.model.optional_json(ADAPTER_CONFIG)
    rank, alpha = config.get("r"), config.get("lora_alpha")
    is_plain = not any(
        map(config.get, ("rank_pattern", "alpha_pattern", "fan_in_fan_out", "use_dora"))
    )
    is_plain &= all(p.keys() == {"A", "B"} and "embedding" not in p["A"] for p in pairs.values())
    if not (
        is_plain and type(rank) is int and rank > 0 and isinstance(alpha, int | float) and alpha
    ):
        advice = "Load it with PEFT as it was trained, call merge_and_unload(), and save that."
        return Cause(names[0], sentence, advice=advice, tensors=frozenset(real))
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    repair = Repair(((r"\.base_layer\.", "."),), lora_scale=scale)
    change = Change("Merge the LoRA tensors into their layers.", repair=repair)
    return Cause(names[0], sentence, change, tensors=frozenset(real))


def _renamed(mapping: dict[str, str], real: Shapes, expected: Expected) -> Cause:
    old, new = next(iter(mapping.items()))
    sentence = f"The checkpoint has {old} where the model has {new}"
    sentence += f", and {len(mapping) - 1} more such names" if len(mapping) > 1 else ""
    if who := renames.blame_for(mapping):
        sentence += f"; {who} leaves such names"
    elif expected.tied.get(old) == new:
        sentence += "; the two are tied, and were saved under the name that loaders skip"
    change = Change("Rename the tensors.", repair=Repair(renames.rules_for(mapping, real)))
    return Cause(old, f"{sentence}.", change, tensors=frozenset(mapping))


def _misshaped(full: FullSize, real: Shapes, names: list[str]) -> Cause:
    assert full.expected is not None
    shapes, tied = full.expected.shapes, full.expected.tied
    name, tensors = names[0], frozenset(names)
    has, wanted = real[name], shapes[tied.get(name, name)]
    sentence = f"{name} has the shape {has}, and config.json calls for {wanted}"
    peers = [n for n in real if pattern(n) == pattern(name) and n not in tensors]
    if len(has) == 1 < len(wanted):
        sentence += ": it looks like a flat ZeRO-3 or FSDP shard that was never gathered."
        return Cause(name, sentence, advice=NOT_GATHERED, tensors=tensors)
    if peers and has != wanted[::-1]:
        sentence += (
            f", as {len(peers)} other layers have; it was pruned, or comes from another model."
        )
        return Cause(name, sentence, advice="Export the checkpoint again.", tensors=tensors)
    gaps = [
        (size, called_for)
        for other in names
        for size, called_for in zip(real[other], shapes[tied.get(other, other)], strict=False)
        if size != called_for and called_for
    ]
    candidates = _sizes_to_try(full, list(dict.fromkeys(gaps)))
    if key := _find_key(full, real, set(names), candidates):
        if (has[0], wanted[0]) == (key.new, key.old):
            sentence = f"{name} has {has[0]} rows and config.json says {key.name} {key.old}"
        else:
            sentence += f": it says {key.name} {key.old}, and the weights fit {key.new}"
        if key.key == "vocab_size":
            sentence += "; the embeddings were probably resized, and the config was not"
        return Cause(name, f"{sentence}.", Change.in_config(key.changes), tensors=tensors)
    sentence += "; it is transposed." if has == wanted[::-1] else "."
    advice = "Use the config.json that was saved with these weights."
    return Cause(name, sentence, advice=advice, tensors=tensors)


def _score_head(full: FullSize, real: Shapes, missing: list[str]) -> Cause | None:
    """Find a classifier's head in the weights of what the config calls a generative model."""
    family, causal, _ = full.model.architecture.partition("ForCausalLM")
    if not causal or len(real.get("score.weight", ())) != 2 or set(missing) - {"lm_head.weight"}:
        return None
    config: dict[str, object] = {"architectures": [f"{family}ForSequenceClassification"]}
    config.update(label_names(real["score.weight"][0]))
    sentence = (
        f"The checkpoint has score.weight, the head of a classifier or reward model, "
        f"and config.json says {full.model.architecture}."
    )
    return Cause(
        "score.weight", sentence, Change.in_config(config), tensors=frozenset(["score.weight"])
    )


def _missing(full: FullSize, missing: list[str], extra: list[str]) -> Cause:
    assert full.expected is not None
    sentence, advice = f"The checkpoint lacks {some_of(missing)}", "Export the checkpoint again."
    layer = LAYER.match(missing[0])
    if extra:
        sentence += f", and has {some_of(extra)}, which {full.model.architecture} does not"
        advice = "Use the config.json, and the class, that these weights were saved with."
    elif layer and all(n in missing for n in full.expected.shapes if n.startswith(layer[0])):
        sentence += f": all of layer {layer[2]}"
        advice += " If layers were removed on purpose, lower their number in config.json."
    elif missing == ["lm_head.weight"]:
        advice = (
            'If it was trained with tied embeddings, set "tie_word_embeddings": true in config.json. '
            "Otherwise export it again, with its head."
        )
    return Cause(missing[0], f"{sentence}.", advice=advice, tensors=frozenset(extra))


def surplus(full: FullSize, real: Shapes, extra: list[str]) -> Cause:
    """Explain tensors that the model has no place for."""
    assert full.expected is not None
    learnt = [name for name in extra if not DERIVED.search(name)]
    name, tensors = (learnt or extra)[0], frozenset(extra)
    sentence = (
        f"The checkpoint has {some_of(learnt or extra)}, which {full.model.architecture} does not"
    )
    drop = Change(f"Leave out {some_of(extra)}.", repair=Repair(dropped=tuple(extra)))
    if not learnt:
        return Cause(name, f"{sentence}; it computes such values itself.", drop, tensors=tensors)
    layers = {match[0] for match in map(LAYER.match, full.expected.shapes) if match}
    inside = [n for n in learnt if (match := LAYER.match(n)) and match[0] in layers]
    inside += [n for n in learnt if f"{n.rpartition('.')[0]}.weight" in full.expected.shapes]
    beyond = [match for match in map(LAYER.match, learnt) if match and match[0] not in layers]
    if inside:
        words = {word for n in inside for word in re.split(r"[._]", n)}
        candidates = _switches_to_try(full, words)
    elif beyond and (count := sum(layer.startswith(beyond[0][1]) for layer in layers)):
        gap = max(int(match[2]) for match in beyond) + 1, count
        candidates = _sizes_to_try(full, [gap])
        sentence += f": config.json has {count} layers"
    else:
        is_value_head = re.search(r"\bv(alue)?_head\b", name)
        what = "a value head from reinforcement learning" if is_value_head else "a further head"
        return Cause(
            name, f"{sentence}: {what}, which serving does not need.", drop, tensors=tensors
        )
    if key := _find_key(full, real, set(inside or learnt), candidates):
        sentence += f", and the weights fit {key.name} {json.dumps(key.new)}."
        return Cause(name, sentence, Change.in_config(key.changes), tensors=tensors)
    if inside:  # Without them, its layers would compute something else.
        advice = "Use the config.json, and the class, that these weights were saved with."
        return Cause(name, f"{sentence}.", advice=advice, tensors=tensors)
    return Cause(name, f"{sentence}.", drop, tensors=tensors)


def _find_key(
    full: FullSize, real: Shapes, wrong: set[str], candidates: Iterator[KeyChange]
) -> KeyChange | None:
    """Return the first config change that makes all of `wrong` fit, and breaks no other tensor."""
    assert full.expected is not None
    others = full.expected.misfits(real) - wrong
    with full.expecting() as expect:
        for candidate in itertools.islice(candidates, MAX_KEYS_TRIED):
            expected = expect(candidate.changes)
            if expected and expected.misfits(real) <= others:
                return candidate
    return None


def _sizes_to_try(full: FullSize, gaps: list[SizePair]) -> Iterator[KeyChange]:
    """Yield keys that equal an expected size, then those that are a factor or a part of it."""
    keys = [entry for entry in _entries(full) if type(entry[2]) is int and entry[2] > 0]
    keys = [entry for entry in keys if not re.search(r"_(id|index)$", entry[1])]
    if labels := len(full.files.settings.get("id2label") or ()):
        for real in {real for real, wanted in gaps if wanted == labels}:
            yield KeyChange(None, "num_labels", labels, real, label_names(real))
    for is_equal in (True, False):
        for (real, wanted), (scope, key, value) in itertools.product(gaps, keys):
            is_factor = wanted % value == 0 and value * real % wanted == 0
            if is_factor and (value == wanted) == is_equal:
                yield _change(full, scope, key, value, value * real // wanted)


def _switches_to_try(full: FullSize, words: set[str]) -> Iterator[KeyChange]:
    """Yield each switch turned over, first those that share a word with the tensors' names."""
    keys = [entry for entry in _entries(full) if type(entry[2]) is bool]
    for scope, key, value in sorted(keys, key=lambda e: words.isdisjoint(e[1].split("_"))):
        yield _change(full, scope, key, value, not value)


def _entries(full: FullSize) -> Iterator[tuple[str | None, str, Any]]:
    """Yield the table, key and value of the file's own settings, and then of transformers' defaults."""
    saved = full.files.config
    defaults = {key: value for key, value in full.files.settings.items() if key not in saved}
    for key, value in {**saved, **defaults}.items():
        if isinstance(value, dict) and key.endswith("_config"):
            yield from ((key, *entry) for entry in value.items())
        else:
            yield None, key, value


def _change(full: FullSize, scope: str | None, key: str, old: Any, new: Any) -> KeyChange:
    changes = {key: new}
    # Lists with an entry for each layer go on as they were.
    if "layer" in key and type(old) is int:
        table = full.files.config.get(scope, {}) if scope else full.files.config
        for name, value in table.items():
            if isinstance(value, list) and len(value) == old and "layer" in name:
                changes[name] = list(itertools.islice(itertools.cycle(value), new))
    return KeyChange(scope, key, old, new, {scope: changes} if scope else changes)
