"""Say how two releases, or two servers, differ in answering one request."""

import json
from collections.abc import Iterator

from packaging.version import Version

from vllm_compat.inputs.requests.reading import HttpRequest
from vllm_compat_worker.protocol import Exchange, Json
from vllm_compat_worker.serving.exchanges import leaves, reply_shape
from .trial import Trial


def compare(trial: Trial, request: HttpRequest, body: Json) -> None:
    """Report what the later of two releases answers otherwise, or chooses otherwise by itself."""
    route, server, other = request.route, trial.server, trial.other
    if not other or Version(other.release) > Version(server.release) or not other.fields(route):
        return
    before, after = other.send(route, body), server.send(route, body)
    if kind_of(before) != kind_of(after) or (after["error"] and after["engine"] + before["engine"]):
        return

    def report(code: str, name: str, sentence: str, test: str, severity: str = "warning") -> None:
        message = f"Since vLLM {other.release}, {sentence}."
        if finding := trial.report(
            request, code, (other.release, cause, name or sentence), message, severity
        ):
            finding.name = name or None
            if test:
                trial.reproduce(finding, body, test)

    cause = where = kind_of(after) + ("" if after["error"] else f" from {route}")
    for path, name, change in reply_changes(before, after):
        types = sorted(reply_shape(before["reply"])[path])
        test = f'not reply_shape(answer["reply"]).get({path!r}, set()).isdisjoint({types})'
        test = test if path else f'answer["status"] == {before["status"]}'
        report("reply-changed", name, f"in {where} {change}", test)
    if added := _added_keys(before, after):
        report("reply-changed", "", f"{where} also has {', '.join(added)}", "", "note")
    cause, declared = route, server.fields(route).keys() & other.fields(route).keys()
    for name, change, test in _default_changes(before, after, body, declared):
        report("default-changed", name, f"the same request gives the engine {change}", test)


def kind_of(exchange: Exchange) -> str:
    is_stream = isinstance(exchange["reply"], list)
    return "an error" if exchange["error"] else "a streamed reply" if is_stream else "a reply"


def reply_changes(before: Exchange, after: Exchange) -> Iterator[tuple[str, str, str]]:
    """Yield the path, the name and a phrase for each key that is gone or has another type."""
    old, new = reply_shape(before["reply"]), reply_shape(after["reply"])
    if before["status"] != after["status"]:
        yield "", "status", f"the status is {after['status']} in place of {before['status']}"
    added, moved = new.keys() - old.keys(), dict[str, list[str]]()
    for path, types in old.items():
        parent, _, name = path.rpartition(".")
        if path in new:
            was, now = types - {"null"}, new[path] - {"null"}
            if was and not was & now:
                change = (
                    f"`{path}` is {'/'.join(sorted(new[path]))} in place of {'/'.join(sorted(was))}"
                )
                yield path, name, change
        elif "object" in new.get(parent or "", ()) and not path.endswith("]"):
            beside = [p for p in sorted(added) if p.rpartition(".")[0] == parent]
            alike = [p for p in beside if path.startswith(f"{p}_") or p.startswith(f"{path}_")]
            if holder := next((p for p in beside if f"{p}.{name}" in added), None):
                moved.setdefault(holder, []).append(path)
            elif alike:
                yield path, name, f"`{path}` became `{alike[0].rpartition('.')[2]}`"
            else:
                is_empty = leaves(before["reply"]).get(path.replace("[]", "[0]"), 0) in ([], None)
                yield path, name, f"`{path}` is left out{', where it was empty' * is_empty}"
    for holder, paths in moved.items():
        names = ", ".join(f"`{path}`" for path in paths)
        yield paths[0], paths[0].rpartition(".")[2], f"{names} moved under `{holder}`"


def _added_keys(before: Exchange, after: Exchange) -> list[str]:
    old, new = reply_shape(before["reply"]), reply_shape(after["reply"])
    return [p for p in new if p not in old and p.rpartition(".")[0] in old and p[-1] != "]"]


def _default_changes(
    before: Exchange, after: Exchange, body: Json, declared: set[str]
) -> Iterator[tuple[str, str, str]]:
    """Yield a name, a phrase and a script's test for each value that differs though it is not set."""
    if not (before["engine"] and after["engine"]):
        return
    old, new = before["engine"][0], after["engine"][0]
    ids = [one.get("prompt_token_ids") or [] for one in (old, new)]
    if all(ids) and ids[0] != ids[1]:
        yield "prompt", f"other tokens for its prompt: {len(ids[1])} in place of {len(ids[0])}", ""
    for name in sorted(declared & old["params"].keys() & new["params"].keys() - body.keys()):
        was, now = old["params"][name], new["params"][name]
        # Releases spell "off" as -1 or 0, and None leaves the choice to the model.
        is_alike = was == now or None in (was, now) or (name == "top_k" and max(was, now) <= 0)
        is_derived = name == "max_tokens" and (
            ids[0] != ids[1] or any("_tokens" in k for k in body)
        )
        is_parsers = type(was) is bool and "tools" in body  # A tool parser sets what it needs.
        if not (is_alike or is_derived or is_parsers) and isinstance(was, int | float):
            test = f'answer["engine"][0]["params"][{name!r}] == {was!r}'
            yield name, f"{name} {json.dumps(now)} in place of {json.dumps(was)}", test
