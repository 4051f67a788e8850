"""Causes that show in how a quantization's config and its tensors disagree."""

import copy
import json
from collections.abc import Iterator
from typing import Any

from vllm_compat_worker.weights.names import pattern
from ...checkpoint.faults import Cause, some_of
from ...checkpoint.full_size import Expected
from ...checkpoint.tensor_causes import LAYER
from .modules import Module, fused_with
from .settings import Settings, covers

Modules = dict[str, Module]
AGAIN = "Quantize the model again"
# The keys under which the methods state each part of a module's geometry.
GEOMETRY_KEYS = {
    "bits": ("bits", "w_bit", "num_bits"),
    "group": ("group_size", "q_group_size"),
    "block": ("weight_block_size", "block_structure"),
}
SPLIT = "vLLM fuses them into one layer, which has one scheme"


def mixed_schemes(modules: Modules, name: str | None) -> Cause | None:
    """Find a fused module whose parts are stored in different ways. With `name`, only that one."""
    for one in [name] if name else modules:
        group = [m for m in map(modules.get, fused_with(one)) if m and m.main]
        for other in group[1:]:
            if other.storage != group[0].storage:
                odd = min(group, key=lambda m: sum(m.storage == n.storage for n in group))
                usual = next(m for m in group if m.storage != odd.storage)
                sentence = (
                    f"{odd.name} is stored as {odd.storage}, and {usual.name} as {usual.storage}; "
                    f"{SPLIT}."
                )
                advice = f"{AGAIN}, and ignore all of {_leaves(odd.name)} or none of them."
                return Cause(f"{odd.name}.{odd.main}", sentence, advice=advice)
    return None


def split_list(settings: Settings) -> Cause | None:
    """Find an ignore list that has only a part of a fused module. This needs no tensors."""
    spared: list[str] = []
    for entry in settings.ignored:
        # An entry that is a pattern splits the module too, if it ends in the name of a part.
        stem, dollar, _ = entry.partition("$")
        leaf = stem.replace("*", ".").rpartition(".")[2]
        for other in fused_with(leaf):
            sibling = f"{stem.removesuffix(leaf)}{other}{dollar}"
            if sibling not in settings.ignored and not settings.ignores(sibling):
                spared += [entry, sibling] if not spared else [sibling]
    if not spared:
        return None
    key = settings.ignore_key
    sentence = f"{key} has {spared[0]} and not {spared[1]}; {SPLIT}."
    change = settings.with_ignored(list(dict.fromkeys(spared[1:])), [])
    return Cause(settings.name_of(key), sentence, change)


def wrong_list(settings: Settings, modules: Modules, seen: list[str]) -> Cause | None:
    """Find where the ignore list and the tensors disagree. The release mistook the `seen` modules."""
    quantized = [name for name, module in modules.items() if module.is_quantized]
    plain = [name for name, module in modules.items() if module.is_plain_matrix]
    if not quantized:
        sentence = f"{settings.name} says that the weights are quantized, and none of them is."
        advice = f"If they were merged or saved in 16 bits, remove {settings.name}."
        return Cause(settings.name, sentence, settings.removal(), advice)
    wrong = {e: m for e in settings.ignored for m in quantized if covers(e, m)}
    kept = [entry for entry in settings.ignored if entry not in wrong]
    kinds = set(map(pattern, seen))
    lacking = [
        name
        for name in plain
        if pattern(name) in kinds or (LAYER.match(name) and not any(covers(e, name) for e in kept))
    ]
    key, change = settings.ignore_key, settings.with_ignored(lacking, list(wrong))
    if wrong:
        entry, module = next(iter(wrong.items()))
        sentence = f"{key} has {entry}, and the checkpoint has {'that' if module == entry else module} quantized"
        if not all(map(settings.ignores, fused_with(module))):
            sentence += f". That splits {_leaves(module)}; {SPLIT}"
    elif lacking:
        lacking.sort(key=lambda name: name not in seen)
        sentence = f"The checkpoint has {some_of(lacking, 'module')} in 16 bits, and "
        if settings.ignores(lacking[0]):
            sentence += f"this release does not read {key} as sparing that"
        else:
            sentence += f"{key} does not say so"
    else:
        return None
    return Cause(settings.name_of(key), f"{sentence}.", change)


def wrong_geometry(settings: Settings, module: Module, expected: Expected | None) -> Cause | None:
    """Find bits, or a size of group or block, that the config states and the module does not have."""
    found = module.geometry(expected.shapes.get(f"{module.name}.weight") if expected else None)
    table = copy.deepcopy(settings.table)
    wrong = [
        (place, key, found[part])
        for place in _places(table)
        for part, keys in GEOMETRY_KEYS.items()
        for key in keys
        if part in found and place.get(key) is not None and place[key] != found[part]
    ]
    if found.get("block") and settings.method == "fp8" and not table.get("weight_block_size"):
        wrong.append((table, "weight_block_size", found["block"]))
    if not wrong:
        return None
    place, key, value = wrong[0]
    sentence = (
        f"{settings.name} has {key} {json.dumps(place.get(key))}, "
        f"and the tensors of {module.name} fit {json.dumps(value)}."
    )
    name = settings.name_of(key if place is table else "config_groups")
    for place, key, value in wrong:
        place[key] = value
    changed = {key: value for key, value in table.items() if settings.table.get(key) != value}
    words = json.dumps({key: value for _, key, value in wrong})[1:-1]
    return Cause(name, sentence, settings.with_values(changed, f"set {words}"))


def lacking_part(modules: list[str], part: str) -> Cause:
    names = [f"{module}.{part}" for module in modules]
    advice = f"{AGAIN}, or export it with a tool that saves its scales."
    return Cause(names[0], f"The checkpoint lacks {some_of(names)}.", advice=advice)


def _places(table: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the tables that may state the geometry. Of several groups, we cannot tell the module's."""
    yield table
    groups = table.get("config_groups")
    if isinstance(groups, dict) and len(groups) == 1:
        (group,) = groups.values()
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            yield group["weights"]


def _leaves(module: str) -> str:
    *others, last = (name.rpartition(".")[2] for name in fused_with(module))
    return f"{', '.join(others)} and {last}"
