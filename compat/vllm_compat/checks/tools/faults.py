"""What can be wrong with a reply, and how much it matters."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_compat.checks.fault import Fault
from vllm_compat.core.crash import Crash
from vllm_compat_worker.protocol import Json, Reply, Written
from .turns import Case


class Aspect(NamedTuple):
    code: str
    is_vital: bool  # Whether an agent cannot go on.
    part: str | None = None  # The part of the reply that tells two such faults apart.


ASPECTS = {
    "start": Aspect("tools.crash", True),
    "error": Aspect("tools.crash", True, "error"),
    "next-turn": Aspect("tools.crash", True),
    "no-call": Aspect("tools.lost", True, "content"),
    "swallowed-call": Aspect("tools.lost", True),
    "extra-call": Aspect("tools.garbled", True, "calls"),
    "names": Aspect("tools.garbled", True, "calls"),
    "arguments": Aspect("tools.garbled", True, "calls"),
    "ids": Aspect("tools.garbled", True),
    "finish-reason": Aspect("tools.garbled", True, "finish_reason"),
    "text": Aspect("tools.garbled", True, "content"),
    "markup": Aspect("tools.garbled", False, "content"),
    "reasoning": Aspect("reasoning.lost", True, "reasoning"),
    "leaked-reasoning": Aspect("reasoning.leaked", True),
    "swallowed-text": Aspect("reasoning.leaked", True, "reasoning_field"),
    "thinking-markup": Aspect("reasoning.leaked", False, "content"),
}
# How many tokens a chunk of the reply has. The first is not streamed.
WHOLE, ONE, SEVERAL, ALL = None, 1, 4, 0
WAYS = {
    WHOLE: "",
    ONE: " streamed at one token a chunk",
    SEVERAL: f" streamed at {SEVERAL} tokens a chunk",
    ALL: " streamed in one chunk",
}


@dataclass(frozen=True)
class Exchange:
    """The evidence of a fault in a reply: what was sent and written, and what came back."""

    case: Case
    request: Json
    written: Written
    chunk: int | None
    reply: Reply | Crash  # A crash of the server itself, which then gives no reply.
    aspect: str  # Which of `ASPECTS` is wrong.

    @property
    def is_vital(self) -> bool:
        return ASPECTS[self.aspect].is_vital

    @property
    def is_about_reasoning(self) -> bool:
        return ASPECTS[self.aspect].code.startswith("reasoning.") or self.aspect == "swallowed-call"


ReplyFault = Fault[Exchange]


def fault_of(exchange: Exchange, description: str, is_error: bool) -> ReplyFault:
    """Make the fault. Its message is a clause, to which its finding adds the parsers."""
    case, chunk, aspect, reply = exchange.case, exchange.chunk, exchange.aspect, exchange.reply
    code = ASPECTS[aspect].code
    if chunk is not WHOLE and code in ("tools.lost", "tools.garbled"):
        code = "tools.stream-differs"
    cause = [aspect, _observed(reply, ASPECTS[aspect].part)]
    if aspect != "start":  # That fails alike for every request.
        cause += [case.turn, case.thinking, case.tool_choice, case.omits_tools, chunk]
        description = f"for {case.what}{WAYS[chunk]}, {description}"
    crash = reply if isinstance(reply, Crash) else None
    severity = "error" if is_error else "warning"
    return Fault(code, cause, description, severity, crash=crash, evidence=exchange)


def _observed(reply: Reply | Crash, part: str | None) -> object:
    """Return what the release gave for that part, without our words or the calls' random ids."""
    if isinstance(reply, Crash):
        return reply.cause
    if part == "calls":
        return [call["function"] for call in reply["calls"]]
    if part == "error":
        return str(reply["error"]).partition(": ")[2]
    return part and dict(reply)[part]
