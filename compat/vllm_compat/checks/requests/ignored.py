"""Find the fields that a server accepts and does nothing with, and weigh how much that matters."""

import json
from collections.abc import Iterator

from vllm_compat.core.errors import HarnessError
from vllm_compat.inputs.requests import bodies, fields
from vllm_compat.inputs.requests.bodies import Path, name_of
from vllm_compat.inputs.requests.reading import HttpRequest
from vllm_compat_worker.protocol import Json
from . import rewriting
from .server import Server
from .trial import Trial, differs_from


def judge(trial: Trial, request: HttpRequest, body: Json) -> None:
    """Report the ignored fields of a body that is answered. One rewritten body mends them all."""
    route, mended, found = request.route, body, []
    # Short names come first, since `guided_whitespace_pattern` means nothing without `guided_json`.
    for path in sorted(_without_effect(trial, route, body), key=lambda path: len(path[-1])):
        name, rewrite, (severity, why) = name_of(path), None, _weigh(trial, route, body, path)
        if severity != "note" or name == "extra_body":
            rewrite = rewriting.rewrite(trial.server, route, mended, path)
        if rewrite and rewrite.body == bodies.without(mended, path):
            severity, why, rewrite = "note", "The request has it in this release's form too.", None
        elif name == "extra_body" and any(body[name].values() if type(body[name]) is dict else ()):
            severity, why = "error", "OpenAI's Python client unpacks it, and the server does not."
        message = f"`{name}` is accepted, and changes nothing. {why}".strip()
        if finding := trial.report(request, "ignored", (route, name, why), message, severity):
            finding.name = name
            found += [(finding, path, rewrite)] * (severity != "note")
        mended = rewrite.body if rewrite else mended
    for finding, path, rewrite in found:
        trial.reproduce(finding, body, differs_from(bodies.without(body, path, True)))
        trial.mend(finding, body, path, rewrite, mended)


def _without_effect(trial: Trial, route: str, body: Json) -> Iterator[Path]:
    """Yield the fields whose absence changes nothing, and that are not at their default."""
    server, declared = trial.server, trial.server.fields(route)
    pending: list[Path] = [(key,) for key in body if key != "model"]
    for path in pending:
        value, name = bodies.value_at(body, path), name_of(path)
        if value in (None, [], {}) or (name in declared and value == declared[name]):
            continue
        key = json.dumps([route, path, path[0] in bodies.TEXTS or value])
        if key in trial.honoured or server.effect(route, body, path):
            trial.honoured.add(key)
            pending += [] if path[1:] else bodies.paths_within(body, path[0])
        elif path[0] == "chat_template_kwargs" and server.setup.is_stand_in:
            trial.outcome.add_gap("template", "chat_template_kwargs need a --model to be judged.")
        elif name not in declared or not _is_default(server, route, body, path):
            yield path


def _is_default(server: Server, route: str, body: Json, path: Path) -> bool:
    """Return whether another value has an effect, so that this one is what it gets anyway."""
    value = bodies.value_at(body, path)
    others = [not value] if type(value) is bool else []
    others += [value + 1, value / 2] if type(value) in (int, float) else []
    changed = (bodies.with_value(body, path, other) for other in others)
    taken = (one for one in changed if not server.send(route, one)["error"])
    return any(server.difference(route, one, body) for one in taken)


def _weigh(trial: Trial, route: str, body: Json, path: Path) -> tuple[str, str]:
    """Return the severity of an ignored field, and the reason for it."""
    name, value, other = name_of(path), bodies.value_at(body, path), trial.other
    if other and (effect := trial.effect_there(route, body, path)):
        # As with `best_of: 1`, the engine may be told what it would have done anyway.
        is_unset_there = other.fields(route).get(name) is None
        if is_unset_there and value == 1 and len(effect) == 1:
            return "warning", f"vLLM {other.release} passes it on, though it may be the default."
        return "error", f"vLLM {other.release} honours it."
    is_idle_there = other and name in other.fields(route) and not other.send(route, body)["error"]
    if name in trial.server.fields(route) or is_idle_there or path[0] == "messages":
        return "note", ""
    known, endpoint = None, fields.endpoint_of(route) or ""
    try:
        known = None if path[1:] else fields.elsewhere(trial.server.release, endpoint, name)
    except HarnessError as stop:
        trial.outcome.add_gap("fields", f"Other releases were not searched for {name}. {stop}")
    if known and known.is_default(value) is None:
        return "warning", f"{known.sentence} Add it with --vllm, to see if this value matters."
    if known:
        return ("note", "") if known.is_default(value) else ("error", known.sentence)
    if meant := rewriting.near_miss(trial.server, route, path):
        return "error", f"Did you mean `{name_of(meant)}`?"
    return "note", "The release does not know it."
