"""Read an issue and its comments. Only GET requests go out, and only to that issue's API."""

import json
import os
import re
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from vllm_compat.core.errors import HarnessError, UsageError
from .reading.report import OTHERS

PUBLIC_API = "https://api.github.com"
ISSUE_PATH = re.compile(r"(?:/api/v3)?(?:/repos)?/([\w.-]+/[\w.-]+)/(?:issues|pull)/(\d+)/?")
TIMEOUT = (10, 60)
MAX_PAGES = 50
MAX_REDIRECTS = 3
# An answer has far more about users and links than it has text.
ANSWER_FACTOR = 2


def issue_text(address: str, limit: int) -> str:
    """Return the title, the body and the comments, the author's first, up to about `limit`."""
    api, issue = _find(address, limit * ANSWER_FACTOR)
    comments: list[Any] = []
    following: str | None = f"{api}/comments?per_page=100" if issue.get("comments", 1) else None
    for _ in range(MAX_PAGES):
        if following is None or sum(len(_body(comment)) for comment in comments) > limit:
            break
        page, following = _get(following, limit * ANSWER_FACTOR)
        if not isinstance(page, list) or not all(isinstance(entry, dict) for entry in page):
            raise HarnessError(f"{urlsplit(api).netloc} did not send the issue's comments.")
        comments += page
    return as_text(issue | {"comments": comments})


def as_text(issue: dict[str, Any]) -> str:
    """Return an issue as its API or `gh` gives it: the author's words, and then everybody else's."""
    listed = issue.get("comments")
    comments = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    # Without the author's name, any comment may be the author's.
    own = [one for one in comments if _author(issue) in (_author(one), None)]
    text = "\n\n".join([str(issue.get("title") or ""), *map(_body, [issue, *own])])
    others = "\n\n".join(
        _body(one) for one in comments if _author(issue) not in (_author(one), None)
    )
    return (text + OTHERS + others).encode(errors="replace").decode()


def _body(entry: dict[str, Any]) -> str:
    return str(entry.get("body") or "")


def _author(entry: dict[str, Any]) -> object:
    person = entry.get("user") or entry.get("author")
    return person.get("login") if isinstance(person, dict) else None


def _find(address: str, limit: int) -> tuple[str, dict[str, Any]]:
    try:
        parts = urlsplit(address)
    except ValueError:
        parts = urlsplit("")
    host, path = parts.netloc.rpartition("@")[2], ISSUE_PATH.fullmatch(parts.path)
    if not (host and path):
        raise UsageError("An issue's address has the form https://github.com/OWNER/NAME/issues/1.")
    if host.lower() in ("github.com", "www.github.com", "api.github.com"):
        roots = [_trusted_api()]
    else:  # GitHub Enterprise has its API under the site, or on a host of its own.
        roots = [f"{parts.scheme}://{host}/api/v3", f"{parts.scheme}://{host}"]
    for root in roots:
        api = f"{root}/repos/{path[1]}/issues/{path[2]}"
        issue, _ = _get(api, limit)
        if isinstance(issue, dict) and "title" in issue:
            return api, issue
    raise UsageError(
        f"{host} has no issue {path[2]} in {path[1]}; a private one needs GITHUB_TOKEN."
    )


def _trusted_api() -> str:
    return (os.environ.get("GITHUB_API_URL") or PUBLIC_API).rstrip("/")


def _origin(url: str) -> tuple[str, str]:
    return urlsplit(url)[:2]


def _get(url: str, limit: int, redirects: int = MAX_REDIRECTS) -> tuple[Any, str | None]:
    """Return the JSON, or None where there is none, and the address of the next page."""
    headers, host = {"Accept": "application/vnd.github+json"}, urlsplit(url).netloc
    token = os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN")
    if token and _origin(url) == _origin(_trusted_api()):
        headers["Authorization"] = f"Bearer {token}"
    try:
        with requests.get(
            url, headers=headers, timeout=TIMEOUT, stream=True, allow_redirects=False
        ) as response:
            if response.is_redirect and redirects:  # The repository was renamed.
                target = _on_same_origin(url, response.headers["Location"])
                return _get(target, limit, redirects - 1)
            if response.status_code in (404, 410):
                return None, None
            if response.status_code != 200:
                is_refusal = response.status_code in (401, 403, 429)
                advice = "; set a valid GITHUB_TOKEN, or wait" if is_refusal else ""
                raise HarnessError(f"{host} answered HTTP {response.status_code}{advice}.")
            following = response.links.get("next", {}).get("url")
            return _json(response, limit), following and _on_same_origin(url, following)
    except requests.RequestException as error:
        raise HarnessError(f"Cannot read the issue from {host} ({type(error).__name__}).") from None


def _on_same_origin(url: str, link: str) -> str:
    target = urljoin(url, link)
    if _origin(target) != _origin(url):
        raise HarnessError(f"{urlsplit(url).netloc} points to another host, which is not followed.")
    return target


def _json(response: requests.Response, limit: int) -> Any:
    data = bytearray()
    for chunk in response.iter_content(2**16):
        data += chunk
        if len(data) > limit:
            raise UsageError("The issue is over 5 MB; save the part that matters to a file.")
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None
