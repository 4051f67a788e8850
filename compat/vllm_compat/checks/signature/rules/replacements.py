"""What took the place of a name. Every hint is looked up in the release that it is given for."""

import contextlib
import difflib
import itertools
import posixpath
import re
from collections.abc import Iterator

from vllm_compat.core.errors import HarnessError
from vllm_compat.inputs import advice
from vllm_compat.inputs.trees import FolderTree, IndexTree
from ..domain.faults import Break
from ..source.project import module_name
from ..source.release import Release

MAX_SEARCHED = 30
LIKENESS = 0.75
Hint = tuple[str, str]


def replacement(fault: Break, release: Release) -> tuple[str, str, str] | None:
    """Return how the replacement was found, the replacement, and a sentence about it."""
    if hint := _moved(fault, release):
        return "moved", *hint
    if hint := _advised(fault, release):
        return "advised", *hint
    return ("similar", *hint) if (hint := _similar(fault)) else None


def _moved(fault: Break, release: Release) -> Hint | None:
    wanted, module = fault.probe.get("name"), fault.probe.get("module")
    if not module or fault.probe.get("path"):
        return None
    if wanted and wanted != "*" and (home := _home(release, module, wanted)):
        return f"{home}.{wanted}", f"{wanted} is in {home}."
    whole = f"{module}.{wanted}" if release.module(module) else module
    if fault.code == "import" and (place := _namesake(release, whole, fault.name)):
        return place, f"There is a module {place}."
    return None


def _namesake(release: Release, module: str, missing: str) -> str | None:
    """Return the one module whose path ends as this one's does from its missing part on."""
    parts = module.split(".")
    ending = "/".join(parts[parts.index(missing) :]) if missing in parts else ""
    endings = f"/{ending}.py", f"/{ending}/__init__.py"
    paths = [path for path in release.tree.names if path.endswith(endings)]
    # A plain word, such as `config`, names many unrelated things.
    return module_name(paths[0]) if len(paths) == 1 and re.search("[_/]", ending) else None


def _advised(fault: Break, release: Release) -> Hint | None:
    module = fault.probe.get("module") or fault.probe.get("target", [None])[0]
    is_missing = fault.probe.get("problem", "keyword") == "keyword" and fault.code != "override"
    if not (module and is_missing and isinstance(release.tree, IndexTree | FolderTree)):
        return None
    name, found = fault.probe.get("name") or fault.name, []
    with contextlib.suppress(HarnessError, SyntaxError):
        for advised in advice.advised_for(module, name):
            advised = advised.rpartition(".")[2]
            if advised in fault.neighbours:
                found.append(advised)
            elif fault.code == "import" and (home := _home(release, module, advised)):
                found.append(f"{home}.{advised}")
    listed = " or ".join(dict.fromkeys(found))
    return (found[0], f"vLLM's deprecation notice says to use {listed}.") if found else None


def _similar(fault: Break) -> Hint | None:
    # The last word of a class's name is its kind, which all of that kind share.
    kind = "".join(re.findall(r"(?<=[a-z])[A-Z][a-z]+$", fault.name))
    public = {n.removesuffix(kind): n for n in fault.neighbours if n != fault.name and n[0] != "_"}
    for stem in difflib.get_close_matches(fault.name.removesuffix(kind), public, 1, LIKENESS):
        return public[stem], f"The nearest name there is {public[stem]}."
    return None


def _home(release: Release, module: str, name: str) -> str | None:
    """Search the files that lie near the old one, or are named like it or like the name."""
    stem = module.replace(".", "/")
    snake = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    words = set(re.findall("[a-z0-9]+", snake))
    last, folder = posixpath.basename(stem), posixpath.dirname(stem)
    ranked = []
    for path in release.tree.names:
        if path.endswith(".py") and (last in path or snake in path or path.startswith(folder)):
            place = path.removesuffix(".py").removesuffix("/__init__")
            parent, _, base = place.rpartition("/")
            score = 4 * path.startswith(f"{stem}/") + 3 * (base == last) + (last in path)
            score += 2 * (parent == folder != "vllm") + 4 * (base == snake)
            if score:
                ranked.append((-score - 2 * len(words & set(base.split("_"))), path))
    near = [path for _, path in sorted(ranked)[:MAX_SEARCHED]]
    paths = itertools.chain(near, _newest_homes(release, name))
    found = (
        p for p in paths if p in release.tree.names and advice.defines(release.tree.read(p), name)
    )
    return next(map(module_name, found), None)


def _newest_homes(release: Release, name: str) -> Iterator[str]:
    """Yield the one file that defines `name` in the newest release, the only one that is searched whole."""
    with contextlib.suppress(HarnessError):
        if (
            isinstance(release.tree, IndexTree | FolderTree)
            and len(homes := advice.newest_homes(name)) == 1
        ):
            yield from homes
