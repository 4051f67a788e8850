"""A model that is newer than the release: its name is in no table of vLLM's or transformers'."""

import re

from packaging.version import Version

from vllm_compat.core.ranges import as_ranges
from vllm_compat.inputs import architectures
from vllm_compat.inputs.history import releases_with
from .. import message_origins, model_types, source_search, sources
from ..answer import Answer, Fix
from ..case import Case
from ..reading import launch
from ..reading.tracebacks import Failure
from ..sentences import sentence

QUOTED = re.compile(r"""[`'"]([a-z][\w-]{1,40})[`'"]""", re.ASCII)
# Where a release looks for a model's class or config, as opposed to using it.
FINDS_CLASS = re.compile(
    r"vllm/(?:.*/)?(?:registry|model_loader/utils|models/__init__|config.*)\.py"
)
FINDS_CONFIG = re.compile(r"transformers/models/auto/configuration_auto\.py")


def answer(case: Case, failure: Failure) -> Answer | None:
    if failure.error is None or failure.error.type not in ("ValueError", "KeyError"):
        return None
    releases = case.releases.of("vllm")
    raiser = failure.raiser.file if failure.raiser else None
    message = failure.error.message
    if failure.error.type == "ValueError" and (raiser is None or FINDS_CLASS.fullmatch(raiser)):
        for name in launch.find_architectures(message)[:1]:
            release = case.releases.runnable("vllm") or _lacking(case, failure, name)
            return _not_in_vllm(case, failure, name, release) if release else None
    types = [name.replace("-", "_") for name in launch.find_model_types(message)]
    if raiser and FINDS_CONFIG.fullmatch(raiser):
        types = types or QUOTED.findall(message)
    elif raiser or not (types and _origin("transformers", failure)):
        return None
    release = [*releases.versions, *sources.current("vllm")[-1:]][0]
    return _not_in_transformers(case, failure, types[0], release) if types else None


def _origin(project: str, failure: Failure) -> message_origins.Origin | None:
    return message_origins.find(project, source_search.samples(project), failure)


def _lacking(case: Case, failure: Failure, name: str) -> str | None:
    """Return the newest release that lacks the class, and refuses a missing one in the report's words."""
    assert failure.error is not None
    origin = _origin("vllm", failure)
    if origin is None or not FINDS_CLASS.fullmatch(origin.path) or origin.statement.conditions:
        return None
    saying = message_origins.history_of(origin, failure.error.message).found
    first = releases_with(name, architectures.has).first_after(None)
    older = (v for v in reversed(saying) if not first or Version(v) < Version(first))
    if release := next(older, None):
        case.account.note("inferred", f"vLLM is no newer than {release}, by its message.")
    return release


def _not_in_vllm(case: Case, failure: Failure, name: str, release: str) -> Answer | None:
    if architectures.has(release, name):
        return None
    having = releases_with(name, architectures.has)
    cause = sentence("no-architecture", release=release, name=name)
    result = Answer("explained", cause, "vllm", failure)
    case.record(result, "load.crash", name, release, name, "unsupported", name=name)
    result.evidence = f"The model registries of {len(having.releases)} releases were read."
    result.affected = f"vLLM {as_ranges({*having.releases} - {*having.found}, having.releases)}"
    if first := having.first_after(release):
        result.fix = Fix(sentence("first-to-register", first=first, name=name))
    elif last := having.last_before(release):
        result.fix = Fix(sentence("last-to-register", last=last, name=name))
    else:
        result.cause += sentence("never-registered")
        case.account.ask(sentence("ask-plugin"))
    return result


def _not_in_transformers(case: Case, failure: Failure, name: str, release: str) -> Answer | None:
    having = releases_with(name, model_types.has, "transformers")
    # Where the installed version is not known, the message itself says that it lacks the type.
    version = case.releases.known("transformers") or having.releases[0]
    if having.look(version) or not having.look(having.releases[-1]):
        return None
    first = having.first_after(version)
    before = sentence("releases-before", project="transformers", first=first)
    is_stated = case.releases.of("transformers").basis == "stated"
    releases = f"transformers {version}" if is_stated else before
    cause = sentence("unknown-model-type", name=name, releases=releases)
    result = Answer("explained", cause, "transformers", failure)
    case.record(result, "load.crash", name, release, name, "unsupported", name=name)
    result.evidence = f"The model tables of transformers {version} to {first} were read."
    result.affected, result.fix = before.en, Fix(sentence("first-with-model-type", first=first))
    cls = model_types.architecture(name, "generate")
    if cls and not architectures.has(release, cls):
        if vllm := releases_with(cls, architectures.has).first_after(release):
            result.fix.summary += sentence("upgrade-vllm-too", name=cls, first=vllm)
    return result
