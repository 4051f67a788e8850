"""A line of vLLM's that fails by accident: on a key that the config lacks, or on a variable's value."""

import re

from vllm_compat.inputs import server_options
from .. import source_search, sources
from ..answer import Answer, Fix
from ..case import Case
from ..reading.tracebacks import Failure
from ..sentences import sentence

# The name of what is looked into has to say that it comes from the model's config.
HOLDER = r"(?P<holder>[\w.]*(?:config|scaling|parameters)\w*)"
KEY = r"""['"](?P<key>\w+)['"]"""
USES = {"KeyError": rf"{HOLDER}\[{KEY}\]", "AssertionError": rf"^assert {KEY} in {HOLDER}$"}
# What Kubernetes puts in NAME_PORT for each Service.
SERVICE_LINK = re.compile(r"\btcp://[\w.:\[\]]{1,60}:\d")
# A shorter line stands in many places.
TELLING_LINE = 24


def answer(case: Case, failure: Failure) -> Answer | None:
    """Return None for any other line, with a lead if a later release has it no more."""
    error, frame = failure.error, failure.raiser
    if not (error and frame and frame.package == "vllm" and len(frame.code) >= TELLING_LINE):
        return None
    if frame.code.startswith("raise") or not (release := case.releases.known("vllm")):
        return None
    having = source_search.trace_pattern(
        "vllm",
        [frame.file],
        re.escape(frame.code),
        lambda version: sources.files_with("vllm", version, frame.code),
    )
    if release not in having.found:
        return None
    gone, uses = having.gone_after(release), re.finditer(USES.get(error.type, "(?!)"), frame.code)
    if not (
        use := next((use for use in uses if error.message.strip("'") in ("", use["key"])), None)
    ):
        if gone:
            case.account.lead(
                sentence("line-is-gone", place=f"{frame.file}:{frame.line}", first=gone)
            )
        return None
    cause = sentence("needs-key", release=release, key=use["key"], holder=use["holder"])
    layer, change = "checkpoint", sentence("add-key", key=use["key"])
    if gone:
        layer, change = "vllm", sentence("upgrade-past-line", first=gone)
    result = Answer("explained", cause, layer, failure, Fix(change))
    result.evidence = f"{frame.file} was read in every release."
    result.affected = f"vLLM {having.ranges}"
    return case.explained(result, "load.crash", (frame.file, frame.code, use["key"]))


def of_variable(case: Case, failure: Failure) -> Answer | None:
    """Explain a variable whose value the release cannot convert."""
    message = failure.error.message if failure.error else ""
    code = " ".join([failure.code, *(frame.code for frame in failure.frames[-3:])])
    link = SERVICE_LINK.search(message)
    named = re.findall(
        r"\bVLLM_\w{1,60}", f"{message} {code}" if link else ("int(" in code and code) or ""
    )
    release = case.releases.known("vllm") or sources.current("vllm")[-1]
    if not (name := next((name for name in named[-3:] if server_options.has(release, name)), None)):
        return None
    if link and name.endswith("_PORT"):
        service = name.removesuffix("_PORT").lower().replace("_", "-")
        cause = sentence("service-sets-variable", name=name, service=service)
        change = sentence("rename-service")
    elif "int()" in message:
        cause, change = (
            sentence("variable-is-no-number", name=name),
            sentence("set-number", name=name),
        )
    else:
        return None
    result = Answer("explained", cause, "client", failure, Fix(change))
    result.evidence = f"vLLM {release} reads {name} in {server_options.VARIABLE_FILE}."
    return case.explained(result, "serve.variable", name)
