"""A name that is missing where the signature check does not look: in transformers, or long ago."""

import re
from collections.abc import Sequence

from vllm_compat.inputs.history import History
from .. import dating, source_search, sources
from ..answer import ALL_READ, Answer, Fix
from ..case import Case
from ..reading.misfits import CALLS, Misfit, misfit_of
from ..reading.tracebacks import Failure
from ..sentences import Text, sentence, title

MAX_FILES = 4


def answer(case: Case, failure: Failure) -> Answer | None:
    misfit = misfit_of(failure.error)
    if misfit is None or misfit.is_about_builtin:
        return None
    if misfit.kind in CALLS:
        return _of_parameter(case, failure, misfit)
    if misfit.is_in_vllm:
        return _of_module(case, failure, misfit.owner) if misfit.kind == "module" else None
    having, vllm = _in_transformers(failure, misfit), case.releases.known("vllm")
    name, stated = misfit.name or misfit.owner, case.releases.known("transformers")
    if not (dated := having and dating.date(name, having, stated, vllm)):
        return None
    callers = [frame for frame in failure.frames if frame.package not in ("transformers", "python")]
    cause, change = dated.cause, dated.advice
    if callers:
        cause = sentence("uses-name", file=callers[-1].file, name=name) + cause
    if having and dated.last and [frame.package for frame in callers[-1:]] in (["vllm"], []):
        current, gone = sources.current("vllm"), str(having.gone_after(dated.last))
        files = [frame.file for frame in callers[-1:]]
        files = files or list(sources.files_with("vllm", vllm, name) if vllm else ())
        using = source_search.trace_pattern("vllm", files, name)
        free = using.gone_after(vllm or current[0]) if using.found else None
        later = current[current.index(free) :] if free in current else []
        if fitting := next((v for v in later if dating.was_made_for(v, gone)), None):
            change += sentence("or-upgrade-vllm", first=fitting)
    result = Answer("explained", cause, "transformers", failure, Fix(change), evidence=ALL_READ)
    result.affected = dated.affected
    return case.explained(result, "load.crash", (misfit.owner, name))


def _in_transformers(failure: Failure, misfit: Misfit) -> History[str] | None:
    """Return the name's history in the first file that has it in some releases, and not in all."""
    homes: list[Sequence[str]] = []
    if misfit.owner.partition(".")[0] == "transformers":
        homes = [_files_of(misfit.owner)]
    elif misfit.kind in ("field", "attribute") and "." not in misfit.owner:
        classes = (
            sources.files_with("transformers", version, f"class {misfit.owner}(")
            for version in source_search.samples("transformers")
        )
        raisers = [frame.file for frame in failure.within("transformers")[-1:]]
        homes = [own := next(filter(None, classes), ())[:1], raisers]
        # What a class inherits lies in the base of its kind.
        if own and (kind := re.search(r"(configuration|tokenization)_", own[0])):
            homes.append([f"transformers/{kind[1]}_utils{end}.py" for end in ("_base", "")])
    # An object has only what is defined or set on it; a module also has what it imports.
    is_field, name = misfit.kind == "field", re.escape(misfit.name)
    word = rf"(?m)(?:def |self\.|^    ){name}(?:\(|:| =)" if is_field else rf"(?<![\w-]){name}\b"
    for files in filter(None, homes):
        having = source_search.trace_pattern("transformers", files, word)
        with_file = source_search.trace_pattern("transformers", files)
        if 0 < len(having.found) < len(with_file.found if is_field else having.releases):
            return having
    return None


def _of_parameter(case: Case, failure: Failure, misfit: Misfit) -> Answer | None:
    """Explain a parameter that a function gained or lost, where its caller is not at hand."""
    for project in ("vllm", "transformers") if misfit.kind in ("keyword", "missing") else ():
        release = case.releases.known(project)
        having, is_own = _declaring(project, release, misfit)
        cause, first = Text(), having.first_after(None)
        if misfit.kind == "keyword" and is_own:
            if dated := dating.date(misfit.name, having, release):
                cause = sentence("no-argument", callee=misfit.owner, name=misfit.name) + dated.cause
                change = dated.advice
        elif first in having.releases[1:] and release in (None, *having.found):
            # The other side of the call was written before the function had the parameter.
            before, who = having.releases[having.releases.index(str(first)) - 1], title(project)
            cause = sentence(
                "parameter-is-newer",
                function=misfit.owner,
                name=misfit.name,
                project=who,
                first=first,
            )
            change = dating.go_back(project, before, case.releases.known("vllm"))
            change += sentence("or-mend-other-side")
        if cause:
            result = Answer("explained", cause, "client", failure, Fix(change), evidence=ALL_READ)
            return case.explained(result, "signature.call", (misfit.owner, misfit.name))
    return None


def _declaring(project: str, release: str | None, misfit: Misfit) -> tuple[History[str], bool]:
    """Return the releases whose function has the parameter, and whether it is the one that failed.

    Otherwise it is a private method of transformers', which a model's own code overrides.
    """
    *owner, function = misfit.owner.split(".")
    versions = [*filter(None, [release]), *source_search.samples(project)[:4]]
    homes = (sources.files_defining(project, one, (*owner, function)[0]) for one in versions)
    files = next(filter(None, homes), [])[:MAX_FILES]
    is_own, start = bool(files), rf"class {owner[0]}\b.*?" if owner and files else ""
    if not files and owner and project == "transformers" and re.match("_[a-z]", function):
        overridden = sources.files_with(project, versions[0], f"self.{function}(")
        files = [path for path in overridden if path.endswith("_base.py")][:MAX_FILES]
    pattern = rf"(?s){start}def {re.escape(function)}\((?:(?!\)(?: ->|:)).)*?\b{misfit.name}\b"
    return source_search.trace_pattern(project, files, pattern), is_own


def _of_module(case: Case, failure: Failure, module: str) -> Answer | None:
    """Explain a module that only the releases before 0.4.2 lack, which no signature check reads."""
    having = source_search.trace_pattern("vllm", _files_of(module))
    dated = dating.date(module, having, None)
    if not (dated and having.stays_from(sources.current("vllm")[0])) or case.releases.known("vllm"):
        return None
    fix = Fix(dated.advice + sentence("look-for-folder"))
    return Answer("explained", dated.cause, "client", failure, fix, None, ALL_READ, dated.affected)


def _files_of(module: str) -> list[str]:
    return [module.replace(".", "/") + ending for ending in (".py", "/__init__.py")]
