"""Whether two servers answer alike, on our prompts and on the user's requests."""

import dataclasses
import json
from collections.abc import Iterator

from vllm_compat.checks.fault import Fault
from vllm_compat.checks.model.answers import Answer, Gap, Held
from vllm_compat.checks.requests import replies
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.requests import bodies
from vllm_compat.inputs.requests.reading import HttpRequest, RequestFile
from vllm_compat.inputs.servers import CLOSED, RunningServer, as_curl
from vllm_compat_worker.protocol import Exchange, Json
from vllm_compat_worker.serving.exchanges import joined_reply
from .answering import parting, served_ids, text_of
from .asking import CONVERSATIONS, differs, measure

MAX_REQUESTS, MAX_BYTES, MAX_TOKENS = 8, 16_000, 16
# These have crashed engines, multiply their work, or leave something behind on a server.
UNSAFE = (
    *("prompt_logprobs", "echo", "n", "best_of", "use_beam_search", "min_tokens", "ignore_eos"),
    *("logit_bias", "allowed_token_ids", "logits_processors", "chat_template", "guided_grammar"),
    *("kv_transfer_params", "vllm_xargs", "store", "background", "previous_response_id"),
)
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# What is left of a request without its settings.
BARE = ("model", "messages", "prompt", "tools", "tool_choice", "temperature", "stream", *LIMITS)


def prompts(server: RunningServer, other: RunningServer) -> Iterator[Answer]:
    for messages in CONVERSATIONS[:2]:
        (theirs, their_count), (ids, count) = (served_ids(s, messages) for s in (other, server))
        if not (ids and theirs):
            yield Gap("A /tokenize is closed, so only the prompts' lengths were compared.")
        if count != their_count or (ids and theirs and ids != theirs):
            curl, shown = server.curl, ""
            texts = ids and theirs and (text_of(server, ids), text_of(other, theirs))
            if texts and texts[0] and texts[1] and texts[0] != texts[1]:
                shown = f" It has {' where the other has '.join(parting(texts[0], texts[1]))}."
            message = f"A conversation is {count} tokens here, and {their_count} on {other.url}"
            message += f": they have another chat template or tokenizer.{shown}"
            yield differs(
                "chat-template", message, curl, "Give each --model, to see which is right."
            )
            return
    yield Held()


def arithmetic(server: RunningServer, other: RunningServer, kind: str) -> Iterator[Answer]:
    ours, theirs = measure(server, kind), measure(other, kind)
    if kind == "generate" and len({"token_id:" in str(one.values) for one in (ours, theirs)}) > 1:
        raise Untested("Only one of the servers names tokens by their ids.")
    distance, tolerance = ours.distance(theirs.values), ours.tolerance(theirs.noise)
    sentence = f"It is {distance:.2g} from {other.url}, where {tolerance:.2g} is allowed."
    if distance > tolerance:
        advice = "Check each with --model and --real-weights, to see which is right and why."
        yield differs(
            "numbers", f"The two servers compute otherwise. {sentence}", ours.curl, advice
        )
    yield Held(sentence)


def requests(
    server: RunningServer, other: RunningServer | None, file: RequestFile
) -> Iterator[Answer]:
    small = [r for r in file.requests if len(json.dumps(r.body)) <= MAX_BYTES]
    plain = [r for r in small if not bodies.media_in(r.body) and not _has_ids(r.body)]
    # A log may be of several servers. If it names a model of this one's, only those count.
    served = [entry["id"] for entry in server.models]
    plain = [r for r in plain if r.body.get("model") in served] or plain
    chosen = sorted(plain, key=lambda request: -request.count)[:MAX_REQUESTS]
    if left := len(file.requests) - len(chosen) + len(file.passed_over):
        yield Gap(
            f"{left} were not sent: at most {MAX_REQUESTS} are, of text, short, and for this server."
        )
    if dropped := sorted({key for r in chosen for key in UNSAFE if r.body.get(key)}):
        yield Gap(f"They were sent without {', '.join(dropped)}, to spare the server.")
    for request in chosen:
        for answer in _request(server, other, request):
            if not isinstance(answer, Gap):
                place = {"file": file.path, "line": request.line}
                answer = dataclasses.replace(answer, details={**answer.details, **place})
            yield answer
    yield from [Held()] * bool(chosen)


def _has_ids(body: Json) -> bool:
    """An id past the vocabulary has crashed engines."""
    given = body.get("prompt") or body.get("input") or body.get("tokens")
    return isinstance(given, list) and not all(isinstance(item, str | dict) for item in given)


def _request(
    server: RunningServer, other: RunningServer | None, request: HttpRequest
) -> Iterator[Gap | Fault[None]]:
    route, body = request.route, {k: v for k, v in request.body.items() if k not in UNSAFE}
    if route.endswith(("completions", "responses")):
        limit = "max_output_tokens" if route.endswith("responses") else "max_tokens"
        body = {k: v for k, v in body.items() if k not in LIMITS}
        body |= {
            limit: MAX_TOKENS,
            "temperature": 0,
            **({"store": False} if "output" in limit else {}),
        }

    def send(to: RunningServer, fields: Json) -> Exchange:
        is_listed = fields.get("model") in [entry["id"] for entry in to.models]
        return to.send(route, fields if is_listed else {**fields, "model": to.name})

    def fault(name: str, message: str, severity: str = "error") -> Fault[None]:
        curl = as_curl(server.url + route, {**bodies.shown(body), "model": server.name})
        advice = "`vllm-compat requests` names the field, and rewrites the request."
        found = differs(name, message, curl, advice if severity == "error" else None, severity)
        return dataclasses.replace(
            found, cause=message if severity != "error" else (name, request.line)
        )

    ours, theirs = send(server, body), other and send(other, body)
    if ours["status"] in CLOSED or (theirs and theirs["status"] in CLOSED):
        yield Gap(f"{route} is closed.")
    elif ours["error"] and body.get("tool_choice") not in (None, "auto", "none"):
        yield Gap(f"The call that line {request.line} requires may not fit into a short answer.")
    elif ours["error"] and not (theirs and theirs["error"]):
        said = "" if bodies.quotes(ours["error"], body) else f": {ours['error'][:300]}"
        yield fault("request", f"The server refuses a request with status {ours['status']}{said}")
    elif other and theirs and theirs["error"] and not ours["error"]:
        yield fault("request", f"Only {other.url} refuses line {request.line}.", "warning")
    elif other and theirs:
        for _, name, change in replies.reply_changes(theirs, ours):
            yield fault(
                name, f"In {replies.kind_of(ours)}, {change}, against {other.url}.", "warning"
            )
        bare = {key: value for key, value in body.items() if key in BARE}
        if ours["error"]:
            yield Gap(f"Both servers refuse the request on line {request.line}.")
        elif route.endswith("completions") and bare != body and _start(ours) != _start(theirs):
            # A token may flip by itself, but then it does so without the settings too.
            plain = _start(send(server, bare))
            names = ", ".join(key for key in body if key not in bare)
            if plain == _start(send(other, bare)) == _start(ours):
                yield fault("request", f"{names} changes the answer on {other.url}, and not here.")
            elif plain == _start(theirs):
                message = f"{names} changes the answer here, and not on {other.url}."
                yield fault("request", message, "warning")


def _start(exchange: Exchange) -> str:
    reply = exchange["reply"]
    joined = {} if exchange["error"] else joined_reply(reply if type(reply) is list else [reply])
    return str(joined.get("content"))[:8]
