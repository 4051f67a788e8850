"""Join the cells' verified fixes and the new pin into one patch."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_compat.core import diffs
from vllm_compat.core.files import read_text
from vllm_compat.core.results import Finding
from vllm_compat.inputs.clients import VLLM_REQUIREMENT, parse_requirements
from vllm_compat.inputs.deployments.words import MAX_BYTES
from vllm_compat.inputs.requests import bodies
from vllm_compat.inputs.requests.reading import BODY_KEYS
from vllm_compat.run.session import Judged
from vllm_compat.runtime.index.builds.build import KNOWN
from .repository import Repository

CONTEXT = 3
Move = tuple[bodies.Path, bodies.Path]


def patch_mends(judged: Judged) -> bool:
    """Return whether a patch of ours mends every error of the cell."""
    details, errors = judged.outcome.details, judged.outcome.errors
    if judged.result.check == "serve":
        return bool(errors and details.get("verified") and details.get("patch"))
    return bool(errors) and all(map(_moves_of, errors))


def _moves_of(finding: Finding) -> list[Move]:
    is_placed = str(finding.file).endswith((".json", ".jsonl", ".ndjson"))
    moves = (
        finding.details.get("moves", ())
        if is_placed and (finding.fix or {}).get("verified")
        else ()
    )
    return [(tuple(old), tuple(new)) for old, new in moves]


def patch_for(repository: Repository, cells: list[Judged], release: str) -> tuple[str, list[str]]:
    """Return the patch that moves the repository to the release, and the files that it leaves out."""
    hunks: dict[str, list[diffs.Hunk]] = {}
    moves: dict[str, list[Move]] = {}
    for judged in cells:
        details = judged.outcome.details
        if details.get("verified") and (path := details.get("patch")):
            for name, some in diffs.hunks_in(judged.outcome.files[path]).items():
                hunks.setdefault(name, []).extend(some)
        for finding in judged.outcome.errors:
            moves.setdefault(str(finding.file), []).extend(_moves_of(finding))
    read = [name for one in repository.deployments for name in one.source.reading.files]
    patches = {}
    for name in dict.fromkeys([*hunks, *read, *repository.declaring, *filter(moves.get, moves)]):
        old = read_text(Path(name), "file", MAX_BYTES)
        new = diffs.applied(old, hunks.get(name, []))
        if new and moves.get(name):
            new = _with_moves(new, moves[name])
        elif release in KNOWN:
            pass  # A build has no number or image to pin.
        elif new and name in repository.declaring:
            new = VLLM_REQUIREMENT.sub(functools.partial(_required, release), new)
        elif new:
            pinned = {
                one.release for one in repository.deployments if name in one.source.reading.files
            }
            new = functools.reduce(functools.partial(_repinned, release), filter(None, pinned), new)
        patches[name] = "" if new == old else new and diffs.patch_for(name, old, new, CONTEXT)
    return "".join(filter(None, patches.values())), [
        n for n, text in patches.items() if text is None
    ]


def _required(release: str, found: re.Match[str]) -> str:
    if any(release in one.specifier for one in parse_requirements([found[1]])):
        return found[0]
    return re.sub(r"\s*[<>=!~].*\S", f"=={release}", found[0], count=1)


def _repinned(release: str, text: str, old: str) -> str:
    """Put the release in the place of the old one, wherever that is the tag or the version of vLLM."""
    before = r"""(?i:vllm[^\n#]*?|\w*(?:tag|version|release)\w*["']? *[:=] *["']?)"""
    return re.sub(rf"({before}(?<![\w.])v?){re.escape(old)}(?![\w.])", rf"\g<1>{release}", text)


def _with_moves(text: str, moves: list[Move]) -> str:
    """Return a file of requests with each field in its new place. What has none stays as it is typed."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        if not isinstance(value, dict):
            return value
        value = {key: moved(inner) if key in BODY_KEYS else inner for key, inner in value.items()}
        for old, new in dict.fromkeys(moves):
            if bodies.value_at(value, old) is not None:
                value = bodies.without(bodies.copied(value, old, new), old)
        return value

    def pieces() -> Iterator[str]:
        at, start = 0, re.compile(r"(?m)^[ \t]*([\[{])")
        while found := start.search(text, at):
            value, end = json.JSONDecoder().raw_decode(text, found.start(1))
            typed, indent = (
                text[found.start(1) : end],
                re.compile(r"\n([ \t]+)").search(text, found.start(1), end),
            )
            written = json.dumps(
                new := moved(value), indent=indent and indent[1], ensure_ascii=typed.isascii()
            )
            yield text[at : found.start(1)] + (typed if new == value else written)
            at = end
        yield text[at:]

    return "".join(pieces())
