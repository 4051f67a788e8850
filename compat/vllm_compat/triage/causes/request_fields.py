"""A field of a request or of a reply that the release does not declare."""

import re
from collections.abc import Iterator

from vllm_compat.core.errors import nearest
from vllm_compat.inputs import advice
from vllm_compat.inputs.history import releases_with
from vllm_compat.inputs.requests import fields
from .. import dating, source_search, sources
from ..answer import Answer, Fault
from ..case import Case
from ..reading.report import Report
from ..reading.tracebacks import Failure
from ..sentences import Text, sentence

CHAT, REPLY = "chat/completions", "reply"
# As pydantic words a refusal.
REFUSED = re.compile(
    r"type\W{1,6}(?P<kind>\w{1,40})\W{1,6}loc\W{1,6}body\W{1,6}(?P<name>[a-z]\w{0,60})"
    r"(?:.{0,300}?msg\W{1,6}(?P<why>[^{}]{1,200}?)\W{1,6}input\W{1,6}(?P<value>\w{0,40}))?"
)
MAX_NAMES = 30


def answer(case: Case, failure: Failure) -> Answer | None:
    if not (refused := REFUSED.search(str(failure.error))):
        return None
    name, release = refused["name"], case.releases.known("vllm")
    endpoint = next((one for one, body in case.report.requests if name in body), CHAT)
    if refused["kind"] == "extra_forbidden":
        if release and name in fields.declared_by(release, endpoint):
            return None
        history, change = _history(name, endpoint, release)
        cause = sentence("field-refused", name=name) + history
    elif refused["why"]:
        cause = sentence("value-refused", name=name, reason=refused["why"])
        change, files = (
            sentence("change-field", name=name),
            [advice.PROTOCOL.replace(".", "/") + ".py"],
        )
        taking = source_search.trace_pattern(
            "vllm", files, rf'\n    {name}: [^=]*"{refused["value"]}"'
        )
        if refused["value"] and release and release not in taking.found:
            if first := taking.first_after(release):
                change += sentence("or-upgrade-for-value", value=refused["value"], first=first)
    else:
        return None
    fault = Fault("request.refused", name, cause, change)
    return case.explained(fault.as_answer(failure), fault.code, name)


def faults(report: Report, release: str | None) -> Iterator[Fault]:
    now = release or sources.current("vllm")[-1]
    sent = {name: endpoint for endpoint, body in report.requests for name in body}
    words = dict.fromkeys(re.findall(r"\b[a-z]+(?:_[a-z]+)+\b", report.prose[:2000]))
    # A word in prose counts where some release has a field of that name.
    spoken = {word: one for one in (REPLY, CHAT) for word in words if _is_a_field(word, one)}
    for name, endpoint in list((spoken | sent).items())[:MAX_NAMES]:
        declared = fields.declared_by(now, endpoint)
        if not declared or name in declared:
            continue
        history, change = _history(name, endpoint, release)
        cause = sentence("field-ignored", name=name) + history
        symptoms = ["ignored"] * bool(history) + ["reasoning"] * ("think" in name)
        is_sure = bool(release) or not history  # An older release may have it.
        if endpoint == REPLY:
            if name in fields.declared_by(sources.current("vllm")[-1], REPLY):
                continue  # Clients print the keys that they know, whatever the server sent.
            cause, symptoms = sentence("reply-lacks", name=name) + history, ["reasoning"]
            is_sure |= bool(re.search(rf"""['"`]{name.partition("_")[0]}['"`]""", report.prose))
        yield Fault("request.ignored", name, cause, change, tuple(symptoms), is_sure)


def _is_a_field(name: str, endpoint: str) -> bool:
    return any(
        name in fields.declared_by(other, endpoint) for other in source_search.samples("vllm")
    )


def _history(name: str, endpoint: str, release: str | None) -> tuple[Text, Text]:
    """Return when the releases had the field, if any did, and what to do about it."""
    newest = sources.current("vllm")[-1]
    declared = fields.declared_by(release or newest, endpoint)
    having = releases_with(name, lambda other, _: name in fields.declared_by(other, endpoint))
    dated = dating.date(name, having, release)
    new = None if dated else nearest(name, declared, fields.NEAR)
    if dated and dated.last:
        new = advice.field_successor(name, declared)
    readers = (f'{holder}_kwargs.get("{name}"' for holder in ("chat", "template"))
    if (
        not dated
        and "chat_template_kwargs" in declared
        and sources.files_with("vllm", newest, *readers)
    ):
        new = f"chat_template_kwargs.{name}"
    if new and endpoint == REPLY:
        change = sentence("read-as", name=name, new=new)
    elif new:
        change = sentence("send-as", name=name, new=new)
    else:
        change = (
            dated.advice + sentence("or-drop", name=name) if dated else sentence("drop", flag=name)
        )
    return dated.cause if dated else Text(), change
