"""A release's server takes the user's requests, honours their fields, and answers as before."""

import dataclasses
import functools
import itertools
import shlex
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from vllm_compat.checks import blame
from vllm_compat.checks.base import HINDERED, IGNORED_FIELD, Check, Code
from vllm_compat.checks.context import Context
from vllm_compat.checks.fix import Fix
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Killed, NoVerdict, Untested
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.inputs.parsers import AUTO, NONE
from vllm_compat.inputs.requests import bodies
from vllm_compat.inputs.requests.reading import HttpRequest
from vllm_compat.matrix import patterns
from vllm_compat.matrix.axes import Axes
from vllm_compat.matrix.cells import Cell, Needs
from . import ignored, refusals, replies, setups
from .server import Server, Setup
from .trial import ANSWERED, Trial


class RequestsCheck(Check):
    name = "requests"
    needs = Needs.ENVIRONMENT
    codes = (
        Code("request.refused", "the server answers a request with an error"),
        IGNORED_FIELD,
        Code("request.reply-changed", "a key of the reply is gone, new, or of another type"),
        Code("request.default-changed", "the engine gets another value for a field left out"),
    )

    def cells(self, axes: Axes) -> Iterator[Cell]:
        ordered = sorted(axes.environments, key=lambda request: Version(request.vllm))
        models = [m for m in axes.models if not (patterns.is_pattern(m.source) or m.sends_adapter)]
        parsers = [name for name in axes.tool_parsers if name not in (AUTO, NONE)]
        # A deployment's parser comes with its flags, and a stand-in has its own template.
        parts = models, models and axes.templates, not axes.deployment and parsers
        served: list[list[Any]] = [part or [None] for part in parts]
        for request in axes.environments:
            others = [other for other in ordered if other.vllm != request.vllm]
            # The oldest release is held against the newest, and every other against the oldest.
            other = others[-(request.vllm == ordered[0].vllm)] if others else None
            for file, model, template, parser in itertools.product(axes.requests, *served):
                cell = Cell(self.name, request, model, template, requests=file, baseline=other)
                yield dataclasses.replace(cell, tool_parser=parser)

    def run(self, cell: Cell, context: Context) -> Outcome:
        assert cell.requests is not None
        outcome = Outcome("pass", "Every request is answered, and no field is lost.")
        if not (groups := setups.assign(cell, outcome)):
            raise Untested(outcome.not_covered[0]["reason"])
        for kind, requests in groups.items():
            try:
                _Run(cell, context, outcome, kind).judge(requests)
            except (Crash, Untested) as stop:  # What was found before it stands.
                reason = str(stop)
                if isinstance(stop, Crash):  # Its message may quote a prompt.
                    blame.rule_out_own_trouble(stop)
                    reason = f"The server did not get through the requests ({stop.type})."
                outcome.add_gap("request-fields", reason)
                outcome.details[HINDERED] = True
                if outcome.status == "pass":
                    outcome.status, outcome.reason = "untested", reason
        if lines := cell.requests.passed_over:
            reason = f"Requests to other routes were not sent, such as that on line {lines[0]}."
            outcome.add_gap("routes", reason)
        if groups.keys() - {""}:
            outcome.add_gap("model", "A stand-in without limits took the place of your model.")
        sent = [request for requests in groups.values() for request in requests]
        total, notes = sum(request.count for request in sent), []
        if total > len(sent):
            notes.append(f"{total:,} requests have {len(sent)} shapes, and one of each was sent")
        idle = (
            f for f in outcome.findings if f.code == IGNORED_FIELD.name and f.severity == "note"
        )
        if names := ", ".join(dict.fromkeys(str(finding.name) for finding in idle)):
            notes.append(f"these fields change nothing: {names}")
        outcome.covered = ["request-fields"] * (outcome.status != "untested")
        outcome.details.update(requests=total, sent=len(sent), notes=notes)
        outcome.details["baseline"] = cell.baseline and cell.baseline.vllm
        return outcome


@dataclasses.dataclass
class _Run:
    """The requests that go to one model."""

    cell: Cell
    context: Context
    outcome: Outcome
    kind: str

    def judge(self, requests: list[HttpRequest]) -> None:
        trial, wanting = self._trial(()), dict[tuple[str, ...], list[HttpRequest]]()
        findings: dict[tuple[str, ...], list[Finding | None]] = {}
        for request in requests:
            if flags := refusals.flags_wanted(trial.server, request):
                replies.compare(trial, request, request.body)
                wanting.setdefault(flags, []).append(request)
                findings.setdefault(flags, []).append(
                    refusals.report(trial, request, request.body)[0]
                )
            else:
                _judge(trial, request)
        # Every client meets an error some day.
        replies.compare(trial, requests[0], {**requests[0].body, "model": "no such model"})
        for flags, refused in wanting.items():
            trial = self._trial(flags)
            for request, finding in zip(refused, findings[flags], strict=True):
                if finding:
                    _flags_fix(trial.server, request, flags).attach(finding, self.outcome)
                _judge(trial, request)

    def _trial(self, flags: tuple[str, ...]) -> Trial:
        """Start the cell's server, and the other release's, with these further flags."""
        cell, context, (theirs, ours), other = self.cell, self.context, self._setups, None
        assert cell.requests is not None
        worker = context.workspace(cell.environment).worker.on_cpu()
        beside = cell.baseline and theirs and worker.beside(context.environment(cell.baseline))
        server = Server(worker, ours.with_flags(flags), context.settings)
        if beside and theirs:
            try:
                other = Server(beside, theirs.with_flags(flags), context.settings)
            except Untested as stop:
                self._lacks_other(stop)
        return Trial(cell.requests, self.outcome, server, other)

    @functools.cached_property
    def _setups(self) -> tuple[Setup | None, Setup]:
        """Those of the other release and of the cell's. Each reads a deployment in its own way."""
        cell, theirs = self.cell, None
        if cell.baseline:
            try:
                self.context.environment(cell.baseline)
                there = dataclasses.replace(cell, environment=cell.baseline)
                theirs = setups.setup_for(there, self.kind, self.context, Outcome("pass", ""))
            except Killed:
                raise
            except NoVerdict as stop:
                self.outcome.details[HINDERED] = True
                self._lacks_other(stop)
        return theirs, setups.setup_for(cell, self.kind, self.context, self.outcome)

    def _lacks_other(self, stop: NoVerdict) -> None:
        self.outcome.add_gap("baseline", f"It was not compared with another release. {stop}")


def _judge(trial: Trial, request: HttpRequest) -> None:
    replies.compare(trial, request, request.body)
    if body := refusals.judge(trial, request):
        ignored.judge(trial, request, body)


def _flags_fix(server: Server, request: HttpRequest, flags: tuple[str, ...]) -> Fix:
    """Return the fix that is these flags, with which the server runs."""
    summary, script = f"Start the server with {shlex.join(flags)}.", None
    if refusals.TOOL_PARSER in flags:
        summary += " Any parser lets the request in; `template --tool-parser auto` finds yours."
    if not server.send(request.route, request.body)["error"]:
        script = server.script(request.route, bodies.shown(request.body)).add(ANSWERED)
    return Fix(summary, None, shlex.join(flags), script)
