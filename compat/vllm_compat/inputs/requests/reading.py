"""Read HTTP requests from batch files, logs, JSON bodies, `curl` commands and HAR."""

import functools
import io
import itertools
import json
import os
import re
import sys
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import MAX_NESTING, digest, is_too_deep, missing_path, parse_json
from vllm_compat_worker.protocol import Json
from . import bodies, curl
from .fields import endpoint_of

STDIN = "-"
MAX_BYTES, MAX_DOCUMENT = 2**30, 128 * 2**20
MAX_REQUESTS, MAX_SHAPES = 1_000_000, 2000
# A file of at most this many is somebody's choice of examples, so each is sent.
ALL_SENT = 100
VERSIONED = ("chat/completions", "completions", "responses", "embeddings")
# For a body that comes without its address, the key that tells its route. The first counts.
TELLING_KEYS = {
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    **dict.fromkeys(("text_1", "queries"), "/score"),
    "query": "/rerank",
    "tokens": "/detokenize",
    **dict.fromkeys(("instructions", "max_output_tokens", "tools", "stream"), "/v1/responses"),
    "input": "/v1/embeddings",
}
# The start of a blank line, a comment, or the fence around what was pasted.
ASIDE = r"[ \t]*(#|//|```|$)"
# Where logs and batch files keep a request's body, and its address.
BODY_KEYS = ("body", "request_body", "json", "payload", "request")
ADDRESS_KEYS = ("url", "path", "endpoint", "route")


@dataclass
class HttpRequest:
    line: int
    route: str
    body: Json
    is_route_guessed: bool = False
    count: int = 1  # How many in the file it stands for.


@dataclass(eq=False)
class RequestFile:
    source: str  # As the user named it.
    path: str  # From the working folder.
    requests: list[HttpRequest] = field(default_factory=list)
    # The lines of requests to routes that are not checked.
    passed_over: list[int] = field(default_factory=list)

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.path, [vars(request) for request in self.requests], self.passed_over)


@functools.cache
def _pasted() -> RequestFile:
    if sys.stdin.isatty():
        print("Paste the requests, and end with Ctrl-D.", file=sys.stderr)
    return _read(RequestFile(STDIN, STDIN), Path("/dev/stdin"))


def read_requests(source: str, relative_to: Path) -> RequestFile:
    """Return a file's requests: all of a short one, and one of each shape of a log."""
    path = relative_to / os.path.expanduser(source)
    return _pasted() if source == STDIN else _read(RequestFile(source, str(path)), path)


def _read(found: RequestFile, path: Path) -> RequestFile:
    name, shapes, total = Path(found.path), dict[object, HttpRequest](), 0
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"The requests {found.source!r} are over 1 GiB; take a part of them.")
        with open(path, "rb") as raw:
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            for line, record in _records(text, name):
                if (request := _as_request(line, record, name)) is None:
                    found.passed_over.append(line)
                    continue
                total += 1
                shape = request.route, bodies.shape_of(request.body)
                if (first := shapes.setdefault(shape, request)) is not request:
                    first.count += 1
                if first is request or total <= ALL_SENT:
                    if is_too_deep(request.body):
                        raise UsageError(f"{name}:{line}: it is nested over {MAX_NESTING} deep.")
                    found.requests.append(request)
                if total > MAX_REQUESTS or len(shapes) > MAX_SHAPES:
                    limit = f"{MAX_REQUESTS:,} requests or {MAX_SHAPES:,} shapes of request"
                    raise UsageError(f"{name}:{line}: the file has over {limit}; split it.")
    except FileNotFoundError:
        raise missing_path("request file", path) from None
    except OSError as error:
        raise UsageError(f"Cannot read the requests {found.source!r}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{name}: the requests are not UTF-8; save them as UTF-8.") from None
    if total > ALL_SENT:
        found.requests = list(shapes.values())
    else:
        for request in found.requests:
            request.count = 1
    if not total:
        raise UsageError(
            f"{name} has no request for chat, completions, responses, embeddings, scores, reranking, "
            "classification or tokens, as JSON, a batch file, HAR or a curl command."
        )
    return found


def _records(file: io.TextIOWrapper, name: Path) -> Iterator[tuple[int, Any]]:
    """Yield each record with its line. JSON Lines are read one at a time."""
    lines = enumerate(iter(lambda: file.readline(MAX_DOCUMENT), ""), 1)
    filled = ((number, text) for number, text in lines if not re.match(ASIDE, text))
    start, first = next(filled, (1, ""))
    if re.fullmatch(r"\s*\{.*\}\s*", first):
        for line, text in itertools.chain([(start, first)], filled):
            yield from _unwrapped(parse_json(text, name, line), text, line)
        return
    text = "\n" * (start - 1) + first + file.read(MAX_DOCUMENT)
    if len(text) >= MAX_DOCUMENT:
        raise UsageError(f"{name} is over {MAX_DOCUMENT >> 20} MiB, which only JSON Lines may be.")
    if first.lstrip()[:1] not in ("[", "{"):
        yield from curl.records_in(text, name)
        return
    # A list of records, or several after each other. No line of JSON starts as those asides do.
    text = re.sub(f"(?m)^{ASIDE}.*", "", text)
    opening, at, line = re.compile(r"[^\s,\[\]]"), 0, 1
    while found := opening.search(text, at):
        start = found.start()
        line += text.count("\n", at, start)
        try:
            value, at = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            value, at = parse_json(text[start:], name, line), len(text)
        yield from _unwrapped(value, text[start:at], line)
        line += text.count("\n", start, at)


def _unwrapped(value: Any, text: str, line: int) -> Iterator[tuple[int, Any]]:
    """Yield the record itself, or else each request for a model that a HAR archive holds."""
    log = value.get("log") if isinstance(value, dict) else None
    if not (isinstance(log, dict) and isinstance(log.get("entries"), list)):
        yield line, value
        return
    sent = (entry.get("request") for entry in log["entries"] if isinstance(entry, dict))
    posts, at = (one for one in sent if isinstance(one, dict) and "postData" in one), 0
    for post, place in zip(posts, re.finditer(r'(?<!\\)"postData"\s*:', text), strict=False):
        line, at = line + text.count("\n", at, place.start()), place.start()
        body = post["postData"].get("text") if isinstance(post["postData"], dict) else None
        if re.search(r'"(model|messages|prompt|input|query)"\s*:', str(body)):
            yield line, {"url": post.get("url"), "body": body}


def _as_request(line: int, record: Any, name: Path) -> HttpRequest | None:
    """Return the request in a record, or None if it is for a route that is not checked."""
    address = None
    while isinstance(record, dict) and record.keys().isdisjoint(TELLING_KEYS.keys() - {"stream"}):
        if (key := next((key for key in BODY_KEYS if record.get(key)), None)) is None:
            break
        address = next((record[k] for k in ADDRESS_KEYS if isinstance(record.get(k), str)), address)
        record = parse_json(record[key], name, line) if type(record[key]) is str else record[key]
    if not isinstance(record, dict):
        raise UsageError(f"{name}:{line}: a request's body must be a JSON object.")
    route = re.sub(r"^\w+://[^/]*|[?#].*", "", urllib.parse.unquote(address or "")).rstrip("/")
    if endpoint := endpoint_of(route):
        version = re.search(rf"/v\d(?=/{endpoint}$)", route)
        start = "/v1" if endpoint in VERSIONED else version[0] if version else ""
        return HttpRequest(line, f"{start}/{endpoint}", record)
    if "/" in route:
        return None
    guess = next((route for key, route in TELLING_KEYS.items() if key in record), None)
    if guess is None:
        raise UsageError(
            f"{name}:{line}: this is no request, since it has no 'url' and 'body', and none of "
            "'messages', 'prompt', 'input' and 'query'."
        )
    return HttpRequest(line, guess, record, is_route_guessed=True)
