"""Cut a failing conversation down, whether it was generated or is the user's."""

from collections.abc import Callable, Iterator

from vllm_compat.checks.shrinking import shrink
from vllm_compat_worker.protocol import Json
from .faults import TemplateFault
from .shapes import Request, features

MAX_TRIES = 200
SHORT_TEXT = 24


def smallest_request(
    request: Request, fault: TemplateFault, faults_of: Callable[[Request], list[TemplateFault]]
) -> tuple[Request, TemplateFault]:
    """Return the smallest request found that has an equal fault, and that fault."""
    # A crash is tied to its line. Anything else could be caused anew by a stranger shape.
    may_change_shape = fault.code == "template.crash" and fault.evidence.line
    shape = features(request)

    def candidates(larger: Request) -> Iterator[Request]:
        return (found for found in _smaller(larger) if may_change_shape or features(found) <= shape)

    def same_fault(candidate: Request) -> TemplateFault | None:
        return next((found for found in faults_of(candidate) if found == fault), None)

    return shrink(request, fault, candidates, same_fault, MAX_TRIES)


def _smaller(request: Request) -> Iterator[Request]:
    messages = request["messages"]
    lengths = {len(messages) - 1, len(messages) // 2, 4, 3, 2, 1}
    for length in sorted((n for n in lengths if 0 < n < len(messages)), reverse=True):
        for start in range(len(messages) - length, -1, -1):
            yield {**request, "messages": messages[:start] + messages[start + length :]}
    yield from _with_less(request, {"messages"}, ["tools"])
    for index, message in enumerate(messages):
        for simpler in _simpler(message):
            yield {**request, "messages": [*messages[:index], simpler, *messages[index + 1 :]]}


def _simpler(message: Json) -> Iterator[Json]:
    yield from _with_less(message, {"role", "content"}, ["content", "tool_calls", "tools"])
    content = message.get("content")
    if isinstance(content, list) or (isinstance(content, str) and len(content) > SHORT_TEXT):
        yield {**message, "content": "Hello"}


def _with_less(whole: Json, needed: set[str], lists: list[str]) -> Iterator[Json]:
    """Yield copies that lack one key that is not `needed`, then one item of one of the `lists`."""
    for key in sorted(whole.keys() - needed):
        yield {name: value for name, value in whole.items() if name != key}
    for key in lists:
        if isinstance(items := whole.get(key), list) and len(items) > 1:
            yield from ({**whole, key: items[:n] + items[n + 1 :]} for n in range(len(items)))
