"""Turn whatever a report names into the groups of a matrix."""

import json
import shlex
from typing import NamedTuple

from vllm_compat.inputs import parsers
from vllm_compat.inputs.requests import bodies
from vllm_compat.inputs.requests.reading import VERSIONED
from vllm_compat.inputs.server_options import as_name
from . import matching, models, sources, templates
from .answer import Group
from .callers import callers
from .case import Case
from .reading.refusals import refused_in
from .reading.requests import as_sent
from .reading.tracebacks import Failure

# Each release is gigabytes.
MAX_RELEASES = 2
# The symptom of each kind of parser.
PARSED = {"tool": "tool-calls", "reasoning": "reasoning"}


class Part(NamedTuple):
    group: Group
    # Whether its subject is the reporter's own, so that any fault of it is theirs too.
    is_theirs: bool = True
    # Whether a run without the failure says that the reported set-up does not have it.
    is_faithful: bool = True
    # Whether it could show enough to be worth an installation.
    is_telling: bool = True


def parts(case: Case, failure: Failure | None) -> list[Part]:
    """Return the parts of the set-up, the likeliest to show the failure first."""
    found, newest = case.releases.of("vllm"), sources.current("vllm")[-1]
    releases = found.versions[: 1 if found.basis == "dates" else MAX_RELEASES]
    client = next((c.source for c in callers(case, failure or Failure(), only_runnable=True)), None)
    rebuilt = []
    for release in releases or [newest]:
        engines = of_model(case, failure, release, client)
        command = _of_command(case, failure, release)
        requests = _of_requests(case, release, engines[0], command)
        chats = _of_chats(case, failure, engines[0])
        if failure and refused_in(failure):
            rebuilt += command
        elif failure and templates.may_be_at_fault(case, failure):
            rebuilt += chats + requests
        elif failure and failure.form == "exception":
            rebuilt += engines + chats + requests + command
        else:
            rebuilt += requests + chats + engines + command + _of_client(case, release)
    # Without a release, only the reporter's own model can tell anything.
    if not (releases or engines[0].is_theirs):
        return [part._replace(is_telling=False) for part in rebuilt]
    return rebuilt


def of_model(case: Case, failure: Failure | None, release: str, client: str | None) -> list[Part]:
    """Return the model in an engine: under its client, or by itself and then behind the server."""
    model, group = models.choose(case, failure), Group(vllm=release)
    if "transformers" in case.report.versions and (
        pins := case.releases.of("transformers").versions
    ):
        group["transformers"] = pins[0]
    group |= {"models": [model.entry], **model.axes, "checks": ["load", "pooling"]}
    if failure:
        is_telling = model.is_on_hub or _could_match(failure, model, client)
    else:
        is_telling = model.is_on_hub or (model.is_faithful and bool(case.report.symptoms))
    part = Part(group, model.is_on_hub and model.is_faithful, model.is_faithful, is_telling)
    in_server = failure and any("entrypoints/openai" in frame.file for frame in failure.frames)
    if client or in_server or (failure and case.report.uses_server):
        return [part] * (not client) + [
            part._replace(group=group | {"clients": client or "openai"})
        ]
    return [part]


def _could_match(failure: Failure, model: models.Choice, client: str | None) -> bool:
    """Return whether a miniature could end in this failure, and be seen to."""
    frames = matching.library_frames(failure.frames)
    is_bare = not (frames or failure.is_raised_by_reporter)
    if not (client or is_bare or failure.within("vllm", "transformers")):
        return False
    is_marked = frames or matching.is_telling(failure.error) if failure.error else frames[1:]
    return bool(is_marked) or not model.is_stand_in


def _of_command(case: Case, failure: Failure | None, release: str) -> list[Part]:
    """Only flags and plain values are passed, since the parser opens and imports what others name."""
    flags = {**(refused_in(failure) if failure else {}), **case.report.flags}
    words = [word for pair in flags.items() if pair[1] is not None for word in pair if word]
    variables = [f"{name}={value}" for name, value in case.report.variables.items()]
    if not (words or variables):
        return []
    command = " ".join([*variables, "vllm serve YOUR_MODEL", shlex.join(words)])
    script = case.folder.write_input("command", ".sh", command + "\n")
    return [Part({"vllm": release, "deployments": script, "checks": ["serve"]})]


def _of_requests(case: Case, release: str, model: Part, command: list[Part]) -> list[Part]:
    lines = ""
    for endpoint, body in case.report.requests:
        address = "/v1" * (endpoint in VERSIONED) + f"/{endpoint}"
        lines += json.dumps({"url": address, "body": bodies.shown(as_sent(body))}) + "\n"
    if not lines:
        return []
    group = Group(vllm=release, requests=case.folder.write_input("requests", ".jsonl", lines))
    group |= {"models": model.group["models"]} if model.is_theirs else {}
    group |= {"deployments": command[0].group["deployments"]} if command else {}
    return [Part(group | {"checks": ["requests"]}, is_faithful=model.is_theirs)]


def _of_chats(case: Case, failure: Failure | None, model: Part) -> list[Part]:
    """Return the template with the report's messages, and with its parsers."""
    report, named = case.report, Group()
    pins = {key: model.group[key] for key in ("vllm", "transformers") if key in model.group}
    groups = [pins | group for group in templates.groups(case, failure)]
    found = [Part(group, model.is_theirs, bool(report.conversations)) for group in groups]
    for kind, flag in parsers.FLAGS.items():
        lacking = parsers.NONE if report.flags else parsers.AUTO
        name = report.options.get(as_name(flag)) or (PARSED[kind] in report.symptoms and lacking)
        named |= {f"{kind}_parsers": name} if name else {}
    if named and groups and "models" in groups[-1]:
        group = pins | {"models": groups[-1]["models"], **named, "checks": ["tools"]}
        found.append(model._replace(group=group))
    return found


def _of_client(case: Case, release: str) -> list[Part]:
    named = [name for name in case.report.clients[:1] if name in case.report.versions]
    pinned = [f"{name}=={v}" for name in named for v in case.releases.of(name).versions[:1]]
    groups = [{"vllm": release, "clients": client, "checks": ["signature"]} for client in pinned]
    return [Part(group, is_theirs=False, is_faithful=False) for group in groups]
