"""A line of vLLM's that insists on a key, which the model's files lack."""

import re

from .. import source_search, sources
from ..answer import Answer, Fix
from ..case import Case
from ..reading.tracebacks import Failure
from ..sentences import sentence

# The name of what is looked into has to say that it comes from the model's config.
HOLDER = r"(?P<holder>[\w.]*(?:config|scaling|parameters)\w*)"
KEY = r"""['"](?P<key>\w+)['"]"""
USES = {"KeyError": rf"{HOLDER}\[{KEY}\]", "AssertionError": rf"^assert {KEY} in {HOLDER}$"}


def answer(case: Case, failure: Failure) -> Answer | None:
    error, frames = failure.error, failure.frames
    if not (error and error.type in USES and frames and frames[-1].package == "vllm"):
        return None
    frame = frames[-1]
    uses = re.finditer(USES[error.type], frame.code)
    use = next((use for use in uses if error.message.strip("'") in ("", use["key"])), None)
    if use is None or not (release := case.releases.known("vllm")):
        return None
    having = source_search.trace_pattern(
        "vllm",
        [frame.file],
        re.escape(frame.code),
        lambda version: sources.files_with("vllm", version, frame.code),
    )
    if release not in having.found:
        return None
    cause = sentence("needs-key", release=release, key=use["key"], holder=use["holder"])
    layer, change = "checkpoint", sentence("add-key", key=use["key"])
    if gone := having.gone_after(release):
        layer, change = "vllm", sentence("upgrade-past-line", first=gone)
    result = Answer("explained", cause, layer, failure, Fix(change))
    result.evidence = f"{frame.file} was read in every release."
    result.affected = f"vLLM {having.ranges}"
    return case.explained(result, "load.crash", (frame.file, frame.code, use["key"]))
