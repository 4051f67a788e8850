"""The faults of a report's set-up that the sources show, where there is no error to go by."""

import re
from collections.abc import Iterator

from vllm_compat.inputs import server_options
from vllm_compat.inputs.history import releases_with
from .. import dating, sources
from ..answer import Answer, Fault
from ..case import Case
from ..reading.report import Report
from ..reading.symptoms import shows_as
from ..sentences import sentence
from . import later_refusals, request_fields

MAX_VARIABLES = 12


def answer(case: Case) -> Answer | None:
    """Return the fault that shows as the report's symptom, and keep the others as leads."""
    report, release = case.report, case.releases.known("vllm")
    faults = [
        *later_refusals.faults(case, release),
        *request_fields.faults(report, release),
        *_unread_variables(report, release),
        *_unused_adapter(report),
        *_default_length(report, release),
    ]
    for fault in sorted(faults, key=lambda fault: not report.speaks_of(fault.name)):
        is_named = report.speaks_of(fault.name)
        is_shown = {*fault.symptoms} & {*report.symptoms}
        if fault.is_sure and (is_shown or (is_named and shows_as(fault.code, report.symptoms))):
            return case.explained(fault.as_answer(), fault.code, fault.name)
        if is_named or fault.symptoms:
            case.account.lead(fault.cause + fault.change)
    return None


def _unread_variables(report: Report, release: str | None) -> Iterator[Fault]:
    for name in [*report.variables, *re.findall(r"VLLM_[A-Z0-9_]+", report.title)][:MAX_VARIABLES]:
        if release and not server_options.has(release, name):
            if dated := dating.date(name, releases_with(name, server_options.has), release):
                cause = sentence("not-read", name=name) + dated.cause
                yield Fault("serve.variable", name, cause, dated.advice)


def _unused_adapter(report: Report) -> Iterator[Fault]:
    asked = {str(body.get("model")) for _, body in report.requests}
    # A report that compares the adapter with its base asks for both.
    bases = {*report.served_names, *report.models[:1]} - {*report.adapters}
    for name in list(report.adapters)[:1] if asked and asked <= bases else ():
        cause, change = sentence("asks-for-base", name=name), sentence("ask-for-adapter", name=name)
        yield Fault("request.ignored", name, cause, change, ("ignored", "differs"))


def _default_length(report: Report, release: str | None) -> Iterator[Fault]:
    completes = report.calls_offline or "completions" in dict(report.requests)
    if completes and "cut-short" in report.symptoms and not report.sets_length:
        now = release or sources.current("vllm")[-1]
        source = sources.text("vllm", now, "vllm/sampling_params.py")
        if limit := re.search(r"\n    +max_tokens: [^=\n]+= (\d+)", source):
            cause, change = sentence("default-length", count=limit[1]), sentence("set-length")
            yield Fault("sampling.defaults", "max_tokens", cause, change, ("cut-short",))
