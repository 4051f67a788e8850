"""Send a request through the release's HTTP application, and see what reaches the engine."""

from __future__ import annotations

import dataclasses
import enum
import json
import logging
import os
import socket
import typing
from pathlib import Path
from typing import Any
from unittest import mock

from .. import protocol
from ..crashes import describe
from ..protocol import Exchange, Json, Tokens, implements
from ..releases.server_api import argument_parser, part
from ..serving.exchanges import read_response
from .round_trip import LastException

# These tell requests apart, and nothing that is asked for decides them.
BOOKKEEPING = ("request_id", "external_req_id", "arrival_time")
# Objects within objects, as past this they are the engine's and not the request's.
MAX_DEPTH = 5


@implements(protocol.serve_in_process)
def serve_in_process(folder: Path, kind: str, flags: list[str], variables: dict[str, str]) -> Any:
    """Start `vllm serve` for a model of this kind, without weights, a port or a network."""
    if part("init_app_state") is None:
        raise NotImplementedError("this release's server cannot be put together in one process")
    from ..serving.server import ScriptedServer

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise OSError("No address in a request is contacted.")

    server = ScriptedServer()
    os.environ.update(variables)
    server.start(folder, flags, kind)
    vars(socket).update(getaddrinfo=refuse)
    mock.patch.multiple(socket.socket, connect=refuse, connect_ex=refuse).start()
    return server


@implements(protocol.switches_of_server)
def switches_of_server() -> list[str]:
    actions = argument_parser()._option_string_actions
    return [flag for flag, action in actions.items() if action.nargs == 0]


@implements(protocol.describe_route)
def describe_route(server: Any, route: str) -> Json:
    """The default of each field that the route declares, and of the fields within those."""
    found: Json = {}
    for body in server.body_types(route):
        for name, (annotation, default) in _fields(body).items():
            found[name] = _plain(default)
            found.update({f"{name}.{k}": _plain(v[1]) for k, v in _fields(annotation).items()})
    return found


def _fields(kind: Any) -> dict[str, tuple[Any, Any]]:
    """Return the type and the default of each field of a class, or of a union of classes."""
    if typing.get_args(kind):
        return {k: field for one in typing.get_args(kind) for k, field in _fields(one).items()}
    declared = getattr(kind, "model_fields", None) or getattr(kind, "__pydantic_fields__", {})
    if not declared and dataclasses.is_dataclass(kind):
        return {field.name: (field.type, field.default) for field in dataclasses.fields(kind)}
    found = {}
    for name, field in declared.items():
        aliases = getattr(field.validation_alias, "choices", [field.alias or name])
        found.update(dict.fromkeys(aliases, (field.annotation, field.default)))
    return found


@implements(protocol.post_json)
def post_json(server: Any, route: str, body: Json) -> Exchange:
    if server.engine.errored:  # In the first engine, one request's error may end it.
        server.start(*server.started_with)
    core, log = server.core, LastException()
    core.received, core.write = [], lambda request: _answer(server, request)
    # Unlike the client's own encoder, this one lets NaN and half a character through.
    sending = server.http.post(
        route, content=json.dumps(body), headers={"content-type": "application/json"}
    )
    with mock.patch.object(logging.getLogger("vllm"), "handlers", [log]):
        response = server.loop.run_until_complete(sending)
    if core.failure:
        raise core.failure
    exchange = read_response(response.status_code, response.text)
    exchange["engine"] = [_as_received(request) for request in core.received]
    exchange["logged"] = describe(log.error) if log.error else None
    return exchange


def _as_received(request: Any) -> Json:
    """Name the parts of a request alike for both engines."""
    found = {key: value for key, value in _plain(request).items() if key not in BOOKKEEPING}
    params = [found.pop(key, None) for key in ("params", "sampling_params", "pooling_params")]
    prompt = found.pop("prompt", None) or found.pop("inputs", None)
    found.update(prompt if isinstance(prompt, dict) else {})
    return {**found, "params": next(filter(None, params), {})}


def _plain(value: Any, depth: int = 0) -> Any:
    """Return any object as JSON."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, (str, int, float)):
        return value
    if hasattr(value, "shape"):  # A prompt's ids, or a tensor of which the size must do.
        return value.tolist() if len(value.shape) == 1 else str(tuple(value.shape))
    if depth > MAX_DEPTH or callable(value):
        return type(value).__name__
    if isinstance(value, (list, tuple, set)):
        return [_plain(one, depth) for one in (sorted(value) if type(value) is set else value)]
    if not isinstance(value, typing.Mapping):
        names = getattr(value, "__struct_fields__", None) or getattr(value, "__dict__", None)
        if not names:
            return None
        value, depth = {name: getattr(value, name) for name in names}, depth + 1
    return {str(key): _plain(inner, depth) for key, inner in value.items()}


def _answer(server: Any, request: Any) -> Tokens:
    """Return a few words, or the least JSON that the server can read where it asked for some."""
    params = _as_received(request)["params"]
    rules = params.get("structured_outputs") or params.get("guided_decoding") or {}
    text = "Hello there."
    if schema := rules.get("json"):
        schema = json.loads(schema) if isinstance(schema, str) else schema
        try:  # As the server describes a list of calls.
            name = schema["items"]["anyOf"][0]["properties"]["name"]["enum"][0]
            text = json.dumps([{"name": name, "parameters": {}}])
        except (LookupError, TypeError):
            text = "{}"
    if server.parses_reasoning and "</think>" in server.tokenizer.get_added_vocab():
        text = f"<think>Well.</think>{text}"
    return list(server.tokenizer.encode(text, add_special_tokens=False))
