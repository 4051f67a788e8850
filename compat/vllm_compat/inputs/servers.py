"""A running server as the user named it, and the only code that talks to one."""

import contextlib
import json
import os
import shlex
import time
import urllib.parse
from dataclasses import dataclass, field
from typing import Any

import requests
import urllib3
from packaging.version import InvalidVersion, Version

from vllm_compat.core.errors import Untested, UsageError, choose
from vllm_compat.core.files import decode
from vllm_compat.core.secrets import HIDDEN
from vllm_compat_worker.protocol import Exchange, Json
from vllm_compat_worker.serving.exchanges import read_response

KEY, OTHER_KEY = "VLLM_API_KEY", "VLLM_AGAINST_API_KEY"
# In place of the release of a server that does not tell its own.
UNKNOWN_RELEASE = "0+unknown"
MAX_REPLY_BYTES = 16 * 2**20
CLOSED = (301, 302, 303, 307, 308, 403, 404, 405, 501)
TROUBLES = {
    401: "wants a key that it knows (status 401); put it in {key}",
    429: "is limiting requests (status 429); try again later",
    **dict.fromkeys((502, 503, 504), "is not available (status {status}); try again later"),
}


class Unavailable(Untested):
    """The server cannot be asked anything more."""


@dataclass(eq=False)
class RunningServer:
    url: str
    seconds: float
    key_variable: str = KEY
    release: str = UNKNOWN_RELEASE
    # What /v1/models lists, and the name under which requests are sent.
    models: list[Json] = field(default_factory=list)
    name: str | None = None
    sent: int = 0
    obstacle: str | None = None
    # A command that repeats the last request.
    curl: str = ""

    def send(self, route: str, body: Json | None = None) -> Exchange:
        """Send one request. Raises `Unavailable`, and from then on sends nothing."""
        if self.obstacle is None:
            try:
                answer = self._exchange(route, body)
                if (trouble := TROUBLES.get(answer["status"])) is None:
                    return answer
                trouble = trouble.format(key=self.key_variable, status=answer["status"])
            except (requests.Timeout, urllib3.exceptions.TimeoutError, TimeoutError):
                trouble = f"did not answer within {self.seconds:g} s; try a longer --timeout"
            except requests.exceptions.SSLError:
                trouble = "has no certificate that is trusted here; see REQUESTS_CA_BUNDLE"
            except (requests.RequestException, urllib3.exceptions.HTTPError):
                trouble = "cannot be reached, or broke off; check the address, and that it is up"
            self.obstacle = f"The server at {self.url} {trouble}."
        raise Unavailable(self.obstacle)

    def ask(self, route: str, **fields: Any) -> Any:
        """Return the reply. Raises `Untested` if the route is closed or refuses the request."""
        answer = self.send(route, {"model": self.name, **fields} if self.name else fields)
        if answer["status"] in CLOSED:
            raise Untested(f"{self.url}{route} is closed (status {answer['status']}).")
        if answer["error"] or isinstance(answer["reply"], str):
            said = (answer["error"] or "it is not JSON")[:300].rstrip(".")
            raise Untested(f"{self.url}{route} answers status {answer['status']}: {said}.")
        return answer["reply"]

    def _exchange(self, route: str, body: Json | None) -> Exchange:
        key = (os.environ.get(self.key_variable) or os.environ.get(KEY, "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise Unavailable(f"The key in {self.key_variable} is not one line of ASCII.")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.curl = as_curl(self.url + route, body, self.key_variable if key else None)
        self.sent, deadline, data = self.sent + 1, time.monotonic() + self.seconds, b""
        with requests.Session() as session:
            session.trust_env = False  # A proxy is an address that was not given.
            response = session.request(
                "GET" if body is None else "POST",
                self.url + route,
                data=None if body is None else json.dumps(body),
                headers={**headers, "Content-Type": "application/json"},
                timeout=self.seconds,
                allow_redirects=False,
                stream=True,
                verify=os.environ.get("REQUESTS_CA_BUNDLE") or True,
            )
            while piece := response.raw.read1(2**16, decode_content=True):
                data += piece
                if time.monotonic() > deadline or len(data) > MAX_REPLY_BYTES:
                    raise TimeoutError
        text = decode(data, "replace")
        return read_response(response.status_code, text.replace(key, HIDDEN) if key[7:] else text)

    @property
    def adapters(self) -> list[Json]:
        return [entry for entry in self.models if entry.get("parent")]


def as_curl(url: str, body: Json | None, key_variable: str | None = None) -> str:
    data = ["-H", "Content-Type: application/json", "-d", json.dumps(body)] * (body is not None)
    key = f' -H "Authorization: Bearer ${key_variable}"' if key_variable else ""
    return shlex.join(["curl", url, *data]) + key


def base_url(text: str) -> str:
    """Return the address without `/v1` and what follows that."""
    try:
        parts = urllib.parse.urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not text.strip().isprintable() or " " in text.strip():
        raise UsageError(f"{text!r} is not a server's address, such as http://localhost:8000.")
    if "@" in parts.netloc or parts.query:
        raise UsageError(f"Leave the login and the query out of the address; put a key in {KEY}.")
    path = f"{parts.path}/".partition("/v1/")[0].rstrip("/")
    return f"{parts.scheme}://{parts.netloc}{path}"


def find_server(url: str, seconds: float, key_variable: str, name: str | None) -> RunningServer:
    """Ask a server what it is. One that cannot be checked gets an `obstacle`."""
    server = RunningServer(base_url(url), seconds, key_variable, name=name)
    try:
        listing, told = server.send("/v1/models"), server.send("/version")["reply"]
    except Unavailable as stop:
        server.obstacle = str(stop)
        return server
    with contextlib.suppress(InvalidVersion, LookupError, TypeError):
        server.release = Version(told["version"]).public
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        listed = listing["reply"]["data"]
        server.models = [m for m in listed if m.get("owned_by") == "vllm" and type(m["id"]) is str]
    if not server.models:
        why = (
            f"answers status {listing['status']}"
            if listing["error"]
            else "lists no model of vLLM's"
        )
        server.obstacle = f"{server.url} does not seem to be vLLM: its /v1/models {why}."
        if listing["status"] in CLOSED and server.release != UNKNOWN_RELEASE:
            server.obstacle = None
    elif name:
        server.name = choose("served model", name, [entry["id"] for entry in server.models])
    else:
        server.name = server.models[0]["id"]
    return server
