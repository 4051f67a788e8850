"""Send turns through the server with one choice of parsers and one tokenizer."""

import dataclasses
import functools
import json
from collections.abc import Iterator

from vllm_compat.checks import blame, generation
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat_worker.protocol import Json, Reply, Turn, Written
from vllm_compat_worker.serving.differences import next_turn_request, reply_differences
from . import markers
from .faults import ALL, ASPECTS, ONE, SEVERAL, WHOLE, Exchange, ReplyFault, fault_of
from .server import Parsers, Setup
from .smaller_arguments import kind_of, smallest_arguments
from .subject import Subject, Tokenizer
from .turns import ANSWER, PLAIN_CALL, REASONING, Case, call_with, turn_of, unusual_calls
from .writing import Writer

DRAWN_CALLS, MAX_DRAWN_FAULTS = "16", 3
VITAL_TO_CALLS = {
    name for name, aspect in ASPECTS.items() if aspect.is_vital and aspect.code.startswith("tools.")
}
NOT_SHOWN = "the template does not show it"


class Trial:
    """The replies of one server, and their faults. Each request is sent when it is first needed."""

    def __init__(self, subject: Subject, parsers: Parsers, tokenizer: Tokenizer) -> None:
        self.subject, self.parsers, self.tokenizer = subject, parsers, tokenizer
        self.writer = subject.writer(parsers.tool is not None)
        self.setup = Setup(tokenizer.folder, self.writer.source, parsers)
        self.replies = 0
        self.reasoning_field: str | None = None
        self.untried: dict[str, list[str]] = {}  # The cases that were left out, by reason.
        self.sent: dict[str, Reply | Crash] = {}  # By the arguments of `send`, as JSON.

    @functools.cached_property
    def error(self) -> ReplyFault | None:
        """The first error, found with as few requests as possible."""
        faults = (f for case in self.plain_cases for f in self.faults_of(case, (WHOLE, ONE)))
        return next((fault for fault in faults if fault.is_error), None)

    @functools.cached_property
    def unread_call(self) -> ReplyFault | None:
        """The error with which a plain call fails even when it is not streamed."""
        faults = self.faults_of(self.plain_cases[0], (WHOLE,))
        return next((f for f in faults if f.evidence.aspect in VITAL_TO_CALLS), None)

    @functools.cached_property
    def plain_faults(self) -> list[ReplyFault]:
        ways = (WHOLE, ONE) if self.error else (WHOLE, ONE, SEVERAL, ALL)
        return _distinct([f for case in self.plain_cases for f in self.faults_of(case, ways)])

    @functools.cached_property
    def fixed_faults(self) -> list[ReplyFault]:
        """The faults of the listed cases. While a plain case fails, no other is tried."""
        faults = list(self.plain_faults)
        for case in [] if self.error else self._other_cases():
            found = self._new(self.faults_of(case, (WHOLE, ONE, SEVERAL, ALL)))
            # A parser that mishandles several tokens at once shows that in most cases.
            coarse = _broken_ways(faults) - {ONE}
            faults += _distinct([f for f in found if f.evidence.chunk not in coarse])[:1]
        return faults

    @functools.cached_property
    def faults(self) -> list[ReplyFault]:
        return self.fixed_faults + (self._drawn() if self.parsers.tool and not self.error else [])

    @functools.cached_property
    def plain_cases(self) -> list[Case]:
        writer = self.writer
        cases = [self._usual(Case("a plain call", turn_of(PLAIN_CALL)))] * bool(self.parsers.tool)
        cases.append(self._usual(Case("an answer", turn_of(text=ANSWER))))
        thinking = [mode for mode in writer.modes if writer.may_think(mode)]
        if thinking:
            what = "an answer after reasoning" + ", with thinking switched on" * bool(thinking[0])
            case = Case(what, turn_of(text=ANSWER, reasoning=REASONING), thinking[0])
            cases = [*(c for c in cases if c.turn != case.turn), case]
        return [dataclasses.replace(case, is_plain=True) for case in cases]

    def _usual(self, case: Case) -> Case:
        """Add reasoning to the case if the prompt opens the thinking, or the user expects it."""
        mode, writer = case.thinking, self.writer
        if writer.must_think(mode) or (self.parsers.reasoning and writer.may_think(mode)):
            case = dataclasses.replace(case, turn={**case.turn, "reasoning": REASONING})
        return case

    def _other_cases(self) -> Iterator[Case]:
        turns = {"an answer": turn_of(text=ANSWER)}
        turns |= {"a plain call": turn_of(PLAIN_CALL)} if self.parsers.tool else {}
        plain = [(case.turn, case.thinking) for case in self.plain_cases]
        for mode in self.writer.modes:
            switch = "" if mode is None else f", with thinking switched {'on' if mode else 'off'}"
            may, must = self.writer.may_think(mode), self.writer.must_think(mode)
            for what, turn in turns.items():
                if not must and (turn, mode) not in plain:
                    yield Case(f"{what}{' without reasoning' * may}{switch}", turn, mode)
                thought: Turn = {**turn, "reasoning": REASONING}
                if may and (thought, mode) not in plain:
                    yield Case(f"{what} after reasoning{switch}", thought, mode)
        if self.parsers.tool:
            yield from map(self._usual, unusual_calls(self._closing_marker()))
        # A tool parser may keep special tokens, and so hide that reasoning alone loses its markers.
        if self.parsers.tool and self.parsers.reasoning and self.writer.may_think(None):
            if self.subject.writer(False).source == self.writer.source:
                turn = turn_of(text=ANSWER, reasoning=REASONING)
                yield Case("an answer after reasoning, without tools", turn, omits_tools=True)

    def _closing_marker(self) -> str | None:
        written = self.writer.write(self.plain_cases[0].turn)
        ending = written["text"].rpartition(PLAIN_CALL["arguments"]["city"])[2] if written else ""
        found: list[str] = markers.MARKER.findall(ending)
        # The last one may end the turn, and no model goes on after writing that.
        answer = self.writer.write(self._usual(Case("", turn_of(text=ANSWER))).turn)
        of_calls = [marker for marker in found if answer and marker not in answer["text"]]
        return next(filter(markers.CLOSING.search, reversed(of_calls)), None)

    def _drawn(self) -> list[ReplyFault]:
        """Return the shrunk faults of calls with seeded random arguments, one of each kind."""

        def first_fault(arguments: Json) -> ReplyFault | None:
            shown = json.dumps(arguments, ensure_ascii=False)
            case = self._usual(Case(f"a call with {shown}", turn_of(call_with(arguments))))
            return next(self._new(self.faults_of(case, (WHOLE, ONE), is_listed=False)), None)

        found: dict[str, ReplyFault] = {}
        for arguments in generation.draw("tools.strategies", DRAWN_CALLS):
            if len(found) < MAX_DRAWN_FAULTS and (fault := first_fault(arguments)):
                smallest, fault = smallest_arguments(arguments, fault, first_fault)
                found.setdefault(kind_of(smallest), fault)
        return list(found.values())

    def _new(self, faults: Iterator[ReplyFault]) -> Iterator[ReplyFault]:
        """Leave out what the plain cases show already."""
        known = [self._topic(fault) for fault in self.plain_faults]
        broken = _broken_ways(self.plain_faults)
        return (f for f in faults if self._topic(f) not in known and f.evidence.chunk not in broken)

    def _topic(self, fault: ReplyFault) -> tuple[str, int | None]:
        """Return a key that is equal for faults of which only one is worth reporting."""
        if fault.code == "reasoning.leaked" and not self.parsers.reasoning:
            return "unparsed", None
        return fault.evidence.aspect, fault.evidence.chunk if fault.evidence.is_vital else None

    def _writer_for(self, case: Case) -> Writer:
        return self.subject.writer(False) if case.omits_tools else self.writer

    def faults_of(
        self, case: Case, ways: tuple[int | None, ...], *, is_listed: bool = True
    ) -> Iterator[ReplyFault]:
        """Yield each aspect that is wrong, in the first of these ways that shows it."""
        writer = self._writer_for(case)
        request = writer.request(case.turn, case.thinking)
        request |= {"tool_choice": case.tool_choice} if case.tool_choice else {}
        if (written := writer.write(case.turn, case.thinking)) is None:
            if is_listed:
                self._leave_out(case, NOT_SHOWN)
            return
        seen: set[str] = set()
        for chunk in ways:
            reply = self.send(request, written, chunk)
            if isinstance(reply, Crash) and reply.ending:
                differences = {"error": f"the server hangs or dies ({reply})"}
            elif isinstance(reply, Crash):
                differences = {"start": f"the server does not start ({reply})"}
            elif reason := self._doubt(case, reply):
                self._leave_out(case, reason)
                return
            else:
                differences = reply_differences(request, written, reply)
                if case.is_plain and reply["calls"] and not differences.keys() & VITAL_TO_CALLS:
                    differences |= self._next_turn(case, request, written, reply)
            for aspect in [aspect for aspect in differences if aspect not in seen]:
                exchange = Exchange(case, request, written, chunk, reply, aspect)
                yield fault_of(exchange, differences[aspect], self._is_error(case, aspect, chunk))
            seen |= differences.keys()
            if isinstance(reply, Crash) or (chunk is WHOLE and differences.keys() & VITAL_TO_CALLS):
                return

    def _is_error(self, case: Case, aspect: str, chunk: int | None) -> bool:
        if not (case.is_plain and ASPECTS[aspect].is_vital and chunk in (WHOLE, ONE)):
            return False
        if aspect == "leaked-reasoning" and not self.parsers.reasoning:
            return False
        # Where the template has no sign of thinking, the model may still have learnt to think.
        shows_thinking = any(plain.turn["reasoning"] for plain in self.plain_cases)
        return aspect != "swallowed-text" or shows_thinking

    def _doubt(self, case: Case, reply: Reply) -> str | None:
        """Return why the script cannot stand for the model here, if it cannot."""
        expected = (self._writer_for(case).prompt_end(case.thinking) or "").strip()
        given = "".join((reply["prompt_end"] or expected).split())
        reason = None
        if not given.endswith("".join(expected.split())[-len(given) :]):
            reason = "the server's prompt ends otherwise than the template's"
        elif reply["text"] is None:
            reason = "the server's grammar forbids the template's format"
        if reason and case.is_plain:
            raise Untested(f"With {self.parsers}, {reason}, so what the model writes is not known.")
        return reason

    def _next_turn(
        self, case: Case, request: Json, written: Written, reply: Reply
    ) -> dict[str, str]:
        """Send the reply back as an agent does, and return the difference if that is refused."""

        def refusal(sent: Reply) -> str | None:
            answer = self.send(next_turn_request(request, sent), written, WHOLE)
            return str(answer) if isinstance(answer, Crash) else answer["error"]

        if not (error := refusal(reply)):
            return {}
        tidy = reply.copy()
        tidy.update({"content": "", "reasoning_field": None})
        tidy["calls"] = [{**call, "id": f"call0000{n}"} for n, call in enumerate(reply["calls"])]
        if refusal(tidy):  # The `template` check reports it, and no parser is to blame.
            self._leave_out(Case("the next turn", case.turn), "the template takes no call back")
            return {}
        return {"next-turn": f"the reply is refused when it is sent back ({error})"}

    def _leave_out(self, case: Case, reason: str) -> None:
        if case.what not in self.untried.setdefault(reason, []):
            self.untried[reason].append(case.what)

    def send(self, request: Json, written: Written, chunk: int | None) -> Reply | Crash:
        if (key := json.dumps([request, written, chunk])) not in self.sent:
            try:
                reply = self.subject.server.send(self.setup, request, written, chunk)
                self.sent[key] = reply
                self.reasoning_field = self.reasoning_field or reply["reasoning_field"]
                self.replies += 1
            except Crash as crash:
                blame.rule_out_own_trouble(crash)
                self.sent[key] = crash
                if crash.ending:
                    # A search or the shrinking may drop the fault, and the reply is still missing.
                    reason = f"With {self.parsers}, a request got no reply ({crash})."
                    self.subject.outcome.add_gap("replies", reason)
        return self.sent[key]


def _broken_ways(faults: list[ReplyFault]) -> set[int | None]:
    """Return the ways of streaming in which one of these faults is vital."""
    return {fault.evidence.chunk for fault in faults if fault.evidence.is_vital} - {WHOLE}


def _distinct(faults: list[ReplyFault]) -> list[ReplyFault]:
    """Keep one fault for each aspect, errors first, and no stray markup of thinking that leaks."""
    found: dict[str, ReplyFault] = {}
    for fault in sorted(faults, key=lambda fault: not fault.is_error):
        found.setdefault(fault.evidence.aspect, fault)
    if "leaked-reasoning" in found:
        found.pop("thinking-markup", None)
    return list(found.values())
