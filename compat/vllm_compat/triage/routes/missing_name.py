"""A name that is missing where the signature check does not look: in transformers, or in a request."""

import re
from collections.abc import Sequence

from vllm_compat.inputs.history import History
from .. import source_search, sources, upgrades
from ..answer import Answer, Fix
from ..case import Case
from ..error_messages import CALLS, Misfit, misfit_of
from ..reading.tracebacks import Failure
from ..sentences import sentence

# As pydantic words it.
REFUSED_FIELD = re.compile(r"'extra_forbidden', 'loc': \('body', '(\w{1,60})'\)")


def answer(case: Case, failure: Failure) -> Answer | None:
    if failure.error and (field := REFUSED_FIELD.search(failure.error.message)):
        return _of_field(case, failure, field[1])
    misfit = misfit_of(failure.error)
    if misfit is None or misfit.is_about_builtin:
        return None
    if misfit.kind == "module":
        return _of_module(case, failure, misfit.owner) if misfit.is_in_vllm else None
    callers = [frame for frame in failure.frames if frame.package != "transformers"]
    if misfit.kind in CALLS or not callers or callers[-1].package != "vllm":
        return None
    return _of_transformers(case, failure, misfit, callers[-1].file)


def _of_transformers(case: Case, failure: Failure, misfit: Misfit, file: str) -> Answer | None:
    """Explain a name that vLLM's `file` asks of a transformers that is too old or too new."""
    stated, vllm = case.releases.known("transformers"), case.releases.known("vllm")
    having = _in_transformers(failure, misfit)
    if having is None or stated in having.found:
        return None
    name, newest = misfit.name, having.releases[-1]
    if (stated or newest in having.found) and (first := having.first_after(stated)):
        cause = sentence("uses-newer-name", file=file, name=name, first=first)
        change = sentence("upgrade", project="transformers", first=first)
        if not having.stays_from(first):
            _, change = upgrades.for_passing_name(name, having)
        affected = f"transformers before {first}"
    else:
        last = having.last_before(stated)
        gone = having.gone_after(last or newest)
        cause = sentence("uses-removed-name", file=file, name=name, last=last, gone=gone)
        change = sentence("install", project="transformers", version=last)
        affected = f"transformers {gone} and later, with this vLLM"
        current = sources.current("vllm")
        free = source_search.trace_pattern("vllm", [file], name).gone_after(vllm or current[0])
        later = current[current.index(free) :] if free in current else []
        if fitting := next((v for v in later if gone and upgrades.was_made_for(v, gone)), None):
            change += sentence("or-upgrade-vllm", first=fitting)
    result = Answer("explained", cause, "transformers", failure, Fix(change), affected=affected)
    return _explained(case, result, (file, name))


def _in_transformers(failure: Failure, misfit: Misfit) -> History[str] | None:
    """Return the name's history in the first file that has it in some releases, and not in all."""
    if misfit.owner.partition(".")[0] == "transformers":
        homes: list[Sequence[str]] = [_files_of(misfit.owner)]
    else:
        classes = (
            sources.files_with("transformers", version, f"class {misfit.owner}(")
            for version in source_search.samples("transformers")
        )
        raisers = [frame.file for frame in failure.within("transformers")[-1:]]
        homes = [next(filter(None, classes), ())[:1], raisers]
    # An object has only what is defined or set on it; a module also has what it imports.
    is_field, name = misfit.kind == "field", re.escape(misfit.name)
    word = rf"(?m)(?:def |self\.|^    ){name}(?:\(|:| =)" if is_field else rf"(?<![\w-]){name}\b"
    for files in filter(None, homes):
        having = source_search.trace_pattern("transformers", files, word)
        with_file = source_search.trace_pattern("transformers", files)
        if 0 < len(having.found) < len(with_file.found if is_field else having.releases):
            return having
    return None


def _of_field(case: Case, failure: Failure, name: str) -> Answer | None:
    """Explain a request's field that only a later server takes."""
    declaration, release = f"\n    {name}: ", case.releases.known("vllm")

    def search(version: str) -> list[str]:
        found = sources.files_with("vllm", version, declaration)
        return [path for path in found if re.fullmatch(r"vllm/entrypoints/.*protocol\.py", path)]

    files = search(sources.current("vllm")[-1])
    having = source_search.trace_pattern("vllm", files, declaration, search)
    first = having.first_after(release)
    if not first or release in having.found or first == having.releases[0]:
        return None
    cause = sentence("field-is-newer", name=name, first=first)
    fix = Fix(sentence("upgrade-or-drop", first=first, name=name))
    result = Answer("explained", cause, "client", failure, fix, affected=f"vLLM before {first}")
    return _explained(case, result, name)


def _of_module(case: Case, failure: Failure, module: str) -> Answer | None:
    """Explain a module that only the releases before 0.4.2 lack, which no signature check reads."""
    having = source_search.trace_pattern("vllm", _files_of(module))
    first = having.first_after(None)
    is_old = first in having.releases[1:] and having.stays_from(sources.current("vllm")[0])
    if not is_old or case.releases.known("vllm"):
        return None
    cause = sentence("module-is-newer", module=module, first=first)
    fix = Fix(sentence("upgrade", project="vLLM", first=first) + sentence("look-for-folder"))
    result = Answer("explained", cause, "client", failure, fix, affected=f"vLLM before {first}")
    return _explained(case, result, module)


def _files_of(module: str) -> list[str]:
    return [module.replace(".", "/") + ending for ending in (".py", "/__init__.py")]


def _explained(case: Case, result: Answer, cause: object) -> Answer:
    result.evidence = "The sources of every release were read."
    return case.explained(result, "load.crash", cause)
