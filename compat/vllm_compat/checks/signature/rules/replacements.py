"""What took the place of a name, where the release's source shows it."""

import difflib
import posixpath
import re

from ..domain.faults import Fault
from ..source.release import Release

MAX_SEARCHED = 30
LIKENESS = 0.75


def replacement(fault: Fault, release: Release) -> tuple[str, str] | None:
    """The replacement, and a sentence about it."""
    wanted, module = fault.probe.get("name"), fault.probe.get("module")
    if (
        wanted
        and wanted != "*"
        and module
        and not fault.probe.get("path")
        and (home := _home(release, module, wanted))
    ):
        return f"{home}.{wanted}", f"{wanted} is in {home}."
    public = [name for name in fault.neighbours if name != fault.name and name[0] != "_"]
    for name in difflib.get_close_matches(fault.name, public, 1, LIKENESS):
        return name, f"The nearest name there is {name}."
    return None


def _home(release: Release, module: str, name: str) -> str | None:
    """Search the files that lie near the old one, or are named like it or like the name."""
    stem = module.replace(".", "/")
    words = set(re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))
    last, folder = posixpath.basename(stem), posixpath.dirname(stem)
    ranked = []
    for path in release.tree.names:
        if path.endswith(".py") and (last in path or path.startswith(folder)):
            place = path.removesuffix(".py").removesuffix("/__init__")
            parent, _, base = place.rpartition("/")
            score = 4 * path.startswith(f"{stem}/") + 3 * (base == last) + (last in path)
            score += 2 * (parent == folder != "vllm")
            if score:
                ranked.append((-score - 2 * len(words & set(base.split("_"))), path, place))
    definition = re.compile(rf"\n(?:class|def|async def) {name}\b|\n{name}(?::| =)".encode())
    for _, path, place in sorted(ranked)[:MAX_SEARCHED]:
        source = release.tree.read(path)
        if name.encode() in source and definition.search(b"\n" + source):
            return place.replace("/", ".")
    return None
