"""A model that is newer than the release: its name is in no table of vLLM's or transformers'."""

import re

from packaging.version import Version

from vllm_compat.inputs import architectures
from vllm_compat.inputs.history import releases_with
from .. import dating, message_origins, model_types, source_search
from ..answer import Answer, Fix
from ..case import Case
from ..reading import launch
from ..reading.tracebacks import Failure
from ..sentences import Text, sentence

QUOTED = re.compile(r"""[`'"]([a-z][\w-]{1,40})[`'"]""", re.ASCII)
# Where a release looks for a model's class or config, as opposed to using it.
FINDS_CLASS = re.compile(
    r"vllm/(?:.*/)?(?:registry|model_loader/utils|models/__init__|config.*)\.py"
)
FINDS_CONFIG = re.compile(r"transformers/models/auto/configuration_auto\.py")
# A class that the release has may also fail to load.
IS_REGISTERED = re.compile(r"(?<!not) in ")
CONFIG_CLASS = re.compile(r"'(\w{2,60})Config' object")
FALLBACK = re.compile(r"vllm/model_executor/models/transformers\b")


def answer(case: Case, failure: Failure) -> Answer | None:
    if failure.error is None:
        return None
    raiser, message = failure.raiser.file if failure.raiser else None, failure.error.message
    if failure.error.type in ("ValueError", "") and (not raiser or FINDS_CLASS.fullmatch(raiser)):
        for name in launch.find_architectures(message)[:1]:
            release = case.releases.known("vllm")
            if not (release and architectures.has(release, name)) and _is_about_lookup(failure):
                result = _not_in_vllm(case, failure, name)
                return case.explained(result, "load.crash", name, "unsupported")
    types = [name.replace("-", "_") for name in launch.find_model_types(message)]
    if raiser and FINDS_CONFIG.fullmatch(raiser):
        types = types or QUOTED.findall(message)
    elif raiser or not (types and _origin("transformers", failure)):
        types = []
    return _not_in_transformers(case, failure, types[0]) if types else None


def behind(case: Case, failure: Failure | None) -> Answer | None:
    """Explain any failure of a model that the release lacks. By a name alone, that is a lead."""
    report, message = case.report, str(failure and failure.error)
    in_error, release = CONFIG_CLASS.findall(message)[:1], case.releases.known("vllm")
    types = filter(
        None, map(model_types.type_in, [*in_error, *report.model_types, *report.models[:1]])
    )
    names = report.architectures[:1] or model_types.classes(next(types, ""))
    if not (names and release) or any(architectures.has(release, name) for name in names):
        return None
    firsts = {releases_with(name, architectures.has).first_after(release): name for name in names}
    if not (known := [first for first in firsts if first]):
        return None
    name = firsts[min(known, key=Version)]
    result = _not_in_vllm(case, failure, name)
    if failure and (in_error or any(FALLBACK.match(frame.file) for frame in failure.frames)):
        return case.explained(result, "load.crash", name, "unsupported")
    case.account.lead(result.cause + (result.fix.summary if result.fix else Text()))
    return None


def _origin(project: str, failure: Failure) -> message_origins.Origin | None:
    return message_origins.find(project, source_search.samples(project), failure)


def _is_about_lookup(failure: Failure) -> bool:
    origin = _origin("vllm", failure)
    if origin is None or not FINDS_CLASS.fullmatch(origin.path):
        return False
    return not any(map(IS_REGISTERED.search, origin.statement.conditions[-1:]))


def _not_in_vllm(case: Case, failure: Failure | None, name: str) -> Answer:
    release, having = case.releases.known("vllm"), releases_with(name, architectures.has)
    dated = dating.date(name, having, release)
    who = f"vLLM {release}" if release else sentence("this-vllm")
    cause = sentence("no-architecture", who=who, name=name)
    result = Answer("explained", cause, "vllm", failure, affected=dated and dated.affected)
    result.evidence = f"The model registries of {len(having.releases)} releases were read."
    if dated and dated.first:
        result.fix = Fix(sentence("first-to-register", first=dated.first, name=name))
    elif dated:
        result.fix = Fix(sentence("last-to-register", last=dated.last, name=name))
    elif not having.found:
        result.cause += sentence("never-registered")
        case.account.ask(sentence("ask-plugin"))
    return result


def _not_in_transformers(case: Case, failure: Failure, name: str) -> Answer | None:
    having = releases_with(name, model_types.has, "transformers")
    vllm, stated = case.releases.known("vllm"), case.releases.known("transformers")
    # Where the installed version is not known, the message itself says that it lacks the type.
    version = stated or having.releases[0]
    if having.look(version):
        return None
    own = source_search.trace_pattern("vllm", ["vllm/transformers_utils/config.py"], rf"\b{name}\b")
    dated = dating.date(name, having if having.found else own, version if having.found else vllm)
    if dated is None or not dated.first:
        cause, fix = sentence("type-never-was", name=name), None
    elif having.found:
        is_stated = stated in case.report.versions.get("transformers", [])
        releases = f"transformers {stated}" if is_stated else dated.affected
        cause = sentence("unknown-model-type", name=name, releases=releases)
        fix = Fix(sentence("first-with-model-type", first=dated.first))
        classes = {cls: releases_with(cls, architectures.has) for cls in model_types.classes(name)}
        firsts = {first: cls for cls, one in classes.items() if (first := one.first_after(None))}
        first = min(firsts, key=Version, default=None)
        if first and not (vllm and Version(vllm) >= Version(first)):
            fix.summary += sentence("upgrade-vllm-too", name=firsts[first], first=first)
    else:
        cause, fix = sentence("type-is-vllms", name=name) + dated.cause, Fix(dated.advice)
    result = Answer(
        "explained", cause, "transformers", failure, fix, affected=dated and dated.affected
    )
    result.evidence = f"The model tables of {len(having.releases)} releases were read."
    return case.explained(result, "load.crash", name, "unsupported")
