"""Judge one template with one choice of parsers, and turn its faults into findings."""

import contextlib
import dataclasses
import shlex

from packaging.version import Version

from vllm_compat.checks.fix import Fix
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, Unsupported, Untested
from vllm_compat.core.results import Outcome
from vllm_compat.inputs.parsers import AUTO, FLAGS, NONE, first_release
from vllm_compat.matrix.cells import Cell
from vllm_compat_worker.protocol import Json, Reply
from . import instructions, markers, scripts, tokenizer_faults
from .faults import ReplyFault
from .search import Found, Search, is_broken
from .server import Parsers, Server
from .subject import Subject
from .trial import NOT_SHOWN, Trial
from .turns import ANSWER, REASONING, turn_of

GENERATED = "its tokenizer is generated from its markers; name the model to check its own"
NO_OTHER = "no other parser of this release was found to fit"
NO_GUESS = "no other tool parser is offered, since the template leaves the form of a call in doubt"
ONLY_PAST = "calls work as the template prints past ones, but not as its prompt asks for them"
ONLY_INSTRUCTED = "calls work as the prompt asks for them, but not as the template prints past ones"
MAX_NAMES = 5


class Judgement:
    """The judging of one cell. `run` gives its outcome."""

    def __init__(self, cell: Cell, workspace: Workspace) -> None:
        given = cell.tool_parser, cell.reasoning_parser
        self.wanted = Parsers(*(None if name == NONE else name for name in given))
        self.cell, self.server = cell, Server.of(workspace)
        self._require_parsers()
        self.subject = Subject(cell, self.server)
        self.search, self.outcome = Search(self.subject), self.subject.outcome
        self.notes: list[str] = self.outcome.details["notes"]

    def run(self) -> Outcome:
        wanted, unshown = self._shown()
        self.subject.require_control(wanted.tool is not None)
        self.notes += [] if self.subject.model_folder else [GENERATED]
        trial = self._choose(self.search, wanted)
        if not self.subject.model_folder and is_broken(trial) and not _answers(trial):
            raise Untested(
                f"With a generated tokenizer, {trial.parsers} cannot run at all: "
                f"{trial.error and trial.error.message}. Name the model, to use its own."
            )
        trial, faults, keeps_tool = self._weigh_forms(trial, wanted)
        error, remedy = next((fault for fault in faults if fault.is_error), None), None
        if error and AUTO not in vars(wanted).values():
            remedy = self._other_parsers(trial, error, keeps_tool)
            self.notes += [] if remedy else [NO_GUESS if keeps_tool else NO_OTHER]
        for fault in faults:
            self._report(trial, fault, remedy if fault.is_error else None)
        if self.outcome.status == "pass":
            self.outcome.reason = f"No error in {trial.replies} replies."
            is_unsure = any(gap["name"] == "call-form" for gap in self.outcome.not_covered)
            self.outcome.covered = ["tool-calls"] * bool(trial.parsers.tool and not is_unsure)
            self.outcome.covered += ["reasoning"] * bool(trial.reasoning_field)
            if unshown:
                self.outcome.status, self.outcome.reason = "untested", unshown
        if field := trial.reasoning_field:
            self.outcome.details["reasoning_field"] = field
            self.notes.append(f"vLLM {self.cell.environment.vllm} returns reasoning as `{field}`")
        for reason, cases in trial.untried.items():
            if reason == NOT_SHOWN:  # The model was not trained to write these.
                self.notes.append(f"not tried, since {reason}: {'; '.join(cases)}")
            else:
                self.outcome.add_gap("turns", f"Not tried, since {reason}: {'; '.join(cases)}.")
        return self.outcome

    def _require_parsers(self) -> None:
        version = self.cell.environment.vllm
        for kind, name in vars(self.wanted).items():
            known = self.server.names[kind]
            if name == AUTO and not known:
                raise Unsupported(f"vLLM {version} has no {kind} parsers.")
            if name not in (None, AUTO, *known):
                raise Unsupported(
                    f"vLLM {version} has no {kind} parser {name}{_since(kind, name, version)}."
                )
        if not self.server.can_be_scripted:
            raise Untested(
                f"vLLM {version} serves with its first engine, V0, and only V1 can be scripted."
            )

    def _shown(self) -> tuple[Parsers, str | None]:
        """Return the parsers for which the template shows something, and why any is left out."""
        wanted, unshown = self.wanted, None
        writer = self.subject.writer(wanted.tool is not None)
        if wanted.tool and not writer.plain_call:
            cause = f" ({writer.crash})" if writer.crash else ""
            unshown = f"The template does not show how the model writes a tool call{cause}."
            wanted, writer = dataclasses.replace(wanted, tool=None), self.subject.writer(False)
        answer = writer.write(turn_of(text=ANSWER, reasoning=REASONING * writer.must_think(None)))
        if answer is None:
            cause = f" ({writer.crash})" if writer.crash else ""
            raise Untested(unshown or f"The template does not show how the model answers{cause}.")
        turn = f"{writer.prompt_end(None)}{answer['text']}"
        if all(marker in turn for marker in markers.HARMONY):
            raise Untested(
                "The template has the Harmony format, which vLLM reads by the model's type with a "
                "vocabulary that it downloads, so the template cannot show what comes back."
            )
        if not any(map(writer.may_think, writer.modes)):
            no_sign = "The template does not show how the model writes its reasoning."
            if wanted.tool is None and wanted.reasoning in (None, AUTO):
                raise Untested(unshown or no_sign)
            if wanted.reasoning == AUTO:
                wanted = dataclasses.replace(wanted, reasoning=None)
                self.notes.append(
                    "the template has no sign of thinking, so needs no reasoning parser"
                )
            elif wanted.reasoning:
                unshown = unshown or no_sign
        elif unshown and wanted.reasoning is None and not self.cell.reasoning_parser:
            raise Untested(unshown)
        return wanted, unshown

    def _weigh_forms(self, trial: Trial, wanted: Parsers) -> tuple[Trial, list[ReplyFault], bool]:
        """Return the trial that counts, its faults, and whether another tool parser is a guess.

        A model may obey the prompt or copy past calls, so a parser fails only if it reads neither.
        """
        if not trial.parsers.tool:
            return trial, trial.faults, False
        writer, unread = trial.writer, trial.unread_call
        if demand := instructions.unmet_demand(writer.prompt, writer.plain_call):
            gap = f"The prompt says {demand!r}, and no call could be written that way."
            self.outcome.add_gap("call-form", gap)
            why = "calls fail in the one form that was tried, though the prompt asks for another"
            excused = unread if unread and unread.evidence.aspect != "start" else None
            return trial, [_as_warning(f, why) if f == excused else f for f in trial.faults], True
        if not writer.form:
            return trial, trial.faults, False
        past = self._with_past_calls(wanted if unread else trial.parsers)
        if past and trial.error and not (past.unread_call if unread else past.error):
            self._report(trial, _as_warning(unread or trial.error, ONLY_PAST), None)
            self.outcome.add_gap("call-form", "Calls work only if the model ignores its prompt.")
            return past, past.faults, True
        if past and past.unread_call and not unread:
            self._report(past, _as_warning(past.unread_call, ONLY_INSTRUCTED), None)
        self.notes.append(f"calls were written as the prompt instructs: {writer.plain_call!r}")
        return trial, trial.faults, not unread

    def _with_past_calls(self, wanted: Parsers) -> Trial | None:
        """Return the trial in which the model copies past calls, if they can be tried."""
        subject = self.subject.copying_past_calls()
        with contextlib.suppress(Untested):  # The parser's grammar may forbid that form.
            if subject.writer(True).plain_call:
                return self._choose(Search(subject), wanted)
        return None

    def _choose(self, search: Search, wanted: Parsers) -> Trial:
        """Return the trial of the best parsers, or else one that shows what happens without them."""
        if AUTO not in vars(wanted).values():
            return search.best(wanted)
        found = search.find(wanted)
        if found is None and wanted == Parsers(AUTO) and self.subject.writer(True).may_think(None):
            found = search.find(Parsers(AUTO, AUTO))
        if found:
            self.outcome.details.update(serve=self._flags(found.trial), parsers=found.fitting)
            self.notes.insert(0, f"serve it with {self._flags(found.trial)}.{_alternatives(found)}")
            if unjudged := [*dict.fromkeys(p.tool for p in search.undecided if p.tool)]:
                self.notes.append(f"these tool parsers could not be judged: {_some(unjudged)}")
            return found.trial
        if search.undecided:
            stop = next(iter(search.undecided.values()))
            raise Untested(f"No parser was found to fit, and not all could be judged. {stop}")
        return search.nearest(wanted)

    def _other_parsers(self, trial: Trial, fault: ReplyFault, keeps_tool: bool) -> Found | None:
        """Find parsers with which no plain case fails, changing as few as possible."""
        tool, reasoning = trial.parsers.tool, trial.parsers.reasoning
        writer, may_change = trial.writer, bool(tool) and not keeps_tool
        thinks = any(map(writer.may_think, writer.modes))
        choices = [Parsers(AUTO, reasoning)] * may_change
        if thinks or reasoning:
            other = Parsers(tool, AUTO if thinks else None)
            choices.insert(0 if fault.evidence.is_about_reasoning else len(choices), other)
            choices += [Parsers(AUTO, other.reasoning)] * may_change
        search = self.search if trial.subject is self.subject else Search(trial.subject)
        return next(filter(None, map(search.find, choices)), None)

    def _flags(self, trial: Trial) -> str:
        return shlex.join(self.server.flags(trial.parsers))

    def _report(self, trial: Trial, fault: ReplyFault, remedy: Found | None) -> None:
        exchange, parsers, source = fault.evidence, trial.parsers, self.subject.source
        message, layer, name = f"With {parsers}, {fault.message}.", fault.layer, parsers.tool
        if exchange.is_about_reasoning or not parsers.tool:
            name = parsers.reasoning
        if is_best := fault.is_error and AUTO in vars(self.wanted).values():
            message = f"None of this release's parsers reads the template's format. {message}"
        is_format = (exchange.chunk is None or fault.crash) and exchange.aspect != "error"
        if fault.is_error and is_format:
            layer = "template"
        if fault.code == "reasoning.leaked" and not parsers.reasoning:
            message = (
                f"Without a reasoning parser, {fault.message}; `--reasoning-parser auto` finds one."
            )
            layer, parsers = "template", Parsers()  # It is the same under any tool parser.
        fault = dataclasses.replace(fault, message=message, layer=layer, name=name)
        fault = tokenizer_faults.explained(trial, fault)
        flags = remedy and self._flags(remedy.trial)
        finding = dataclasses.replace(
            fault,
            # Releases share a finding only if its fix holds for each.
            cause=(source, vars(parsers), fault.cause, is_best, fault.name, flags),
            error=scripts.error_of(fault),
            script=scripts.for_fault(trial, fault),
            details={"aspect": exchange.aspect, "parsers": vars(trial.parsers)},
        ).report(self.outcome)
        finding.file, finding.line = source if fault.layer != "vllm" else None, None
        if isinstance(reply := exchange.reply, Crash):
            finding.details["written"] = exchange.written["text"]
        else:
            finding.details.update(written=reply["text"], reply=_as_message(reply))
            if reply["logged"] and fault.layer == "vllm":
                Crash.from_json(reply["logged"]).locate(finding)
        if remedy:
            summary = f"Serve it with {remedy.trial.parsers}.{_alternatives(remedy)}"
            script = scripts.for_fault(remedy.trial, fault, is_fix=True)
            Fix(summary, None, self._flags(remedy.trial), script).attach(finding, self.outcome)


def _as_warning(fault: ReplyFault, why: str) -> ReplyFault:
    written = fault.evidence.written
    call = written["text"].removeprefix(written["thinking"]).strip()
    message = f"{why} ({call!r}): {fault.message}"
    return dataclasses.replace(fault, message=message, severity="warning", layer="template")


def _as_message(reply: Reply) -> Json:
    """Return the reply as a chat message, without the calls' ids, which differ from run to run."""
    parts = {
        "content": reply["content"],
        reply["reasoning_field"] or "reasoning": reply["reasoning"],
        "tool_calls": [call["function"] for call in reply["calls"]],
        "finish_reason": reply["finish_reason"],
    }
    return {name: value for name, value in parts.items() if value}


def _answers(trial: Trial) -> bool:
    """Return whether even a plain answer gets through."""
    case = next(case for case in trial.plain_cases if not case.turn["calls"])
    return all(f.evidence.aspect not in ("start", "error") for f in trial.faults_of(case, (None,)))


def _alternatives(found: Found) -> str:
    return "".join(
        f" {FLAGS[kind]} also works as {_some(names[1:])}."
        for kind, names in found.fitting.items()
        if names[1:]
    )


def _some(names: list[str]) -> str:
    rest = len(names) - MAX_NAMES
    return ", ".join(names[:MAX_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _since(kind: str, name: str, version: str) -> str:
    with contextlib.suppress(HarnessError):
        if (first := first_release(kind, name)) is None:
            return ", nor has any other release"
        if Version(first) < Version(version):
            return f" any more; it came with {first}"
        return f"; the first release that has it is {first}"
    return ""
