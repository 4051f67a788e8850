"""Find the expected names behind those that a wrapper or another class gave to tensors."""

import collections
import difflib
from collections.abc import Collection, Iterable, Iterator
from re import escape

from vllm_compat_worker.weights.names import Rule, renamed
from ..miniature.tensor_names import spelt_anew

# By a part of a name, what probably put it there. These only word the message.
WRAPPERS = {
    "_orig_mod": "torch.compile",
    "base_layer": "a PEFT wrapper that was never removed",
    "base_model": "a PEFT wrapper that was never removed",
    "modules_to_save": "a PEFT wrapper that was never removed",
    "_fsdp_wrapped_module": "FSDP",
    "_checkpoint_wrapped_module": "activation checkpointing",
    "module": "DistributedDataParallel or DeepSpeed",
    "pretrained_model": "TRL's value-head wrapper",
    "language_model": "a class that also takes images",
}


def match_names(real: Iterable[str], expected: Collection[str]) -> dict[str, str]:
    """Map each name that is not expected to the one absent name that it stands for."""
    names = list(real)
    absent = set(expected).difference(names)
    parts = {part for name in expected for part in name.split(".")}
    by_tail: dict[str, list[str]] = collections.defaultdict(list)
    for name in sorted(absent):
        for tail in _tails(name):
            by_tail[tail].append(name)
    matches: dict[str, list[str]] = collections.defaultdict(list)
    for name in names:
        if name in expected:
            continue
        words = [part for part in spelt_anew(name).split(".") if part in parts]
        # A layer that is wrapped in a `Sequential` gets a number at its end.
        spellings = [words, words[:-2] + words[-1:]] if words[-2:-1] == ["0"] else [words]
        for tail in (tail for spelling in spellings for tail in _tails(".".join(spelling))):
            options = [tail] if tail in absent else by_tail.get(tail, [])
            if len(options) == 1:
                matches[options[0]].append(name)
                break
    return {found[0]: wanted for wanted, found in matches.items() if len(found) == 1}


def rules_for(mapping: dict[str, str], names: Iterable[str]) -> tuple[Rule, ...]:
    """Return a few rules that do what `mapping` does to `names`, or else one for each name."""
    rules = tuple(dict.fromkeys(rule for pair in mapping.items() for rule in _steps(*pair)))
    if all(renamed(name, rules) == new for name, new in mapping.items()):
        after = [renamed(name, rules) for name in names]
        if len(set(after)) == len(after):
            return rules
    return tuple((f"^{escape(old)}$", new) for old, new in mapping.items())


def blame_for(mapping: dict[str, str]) -> str | None:
    """Return the tool that probably put the surplus parts into the names."""
    added = {p for old, new in mapping.items() for p in set(old.split(".")) - set(new.split("."))}
    return next((who for part, who in WRAPPERS.items() if part in added), None)


def _tails(name: str) -> list[str]:
    """Return the name's endings, longest first. Each has the layer's number, and more than "weight"."""
    parts = name.split(".")
    numbered = [index for index, part in enumerate(parts) if part.isdigit()]
    last = min(numbered[0] if numbered else len(parts), len(parts) - 2)
    return [".".join(parts[start:]) for start in range(last + 1)]


def _steps(old: str, new: str) -> Iterator[Rule]:
    """Yield one rule for each place at which the names differ."""
    before, after = old.split("."), new.split(".")
    for kind, start, end, first, last in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if kind != "equal":
            yield _rule(after[:first] + before[start:], after[:last] + before[end:])


def _rule(before: list[str], after: list[str]) -> Rule:
    shared_end = _shared(before[::-1], after[::-1])
    if shared_end == 0:
        return rf"\.{escape(before[-1])}$", f".{after[-1]}"
    removed, added = before[:-shared_end], after[:-shared_end]
    shared_start = _shared(removed, added)
    middle = removed[shared_start:]
    if shared_start and middle and not middle[0].isdigit():
        return escape(f".{'.'.join(middle)}."), ".".join(["", *added[shared_start:], ""])
    if added or not removed:  # With the next part, lest it catch names that are right.
        removed, added = [*removed, before[-shared_end]], [*added, after[-shared_end]]
    ending = "" if shared_end == 1 and len(added) == len(after) else "."
    return f"^{escape('.'.join(removed) + ending)}", ".".join(added) + ending * bool(added)


def _shared(first: list[str], second: list[str]) -> int:
    """Return how many parts the two begin with alike."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
