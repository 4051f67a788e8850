"""Find a fix for a failing load or pooling cell, trying the cheapest changes first."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from ..checks import client
from ..errors import HarnessError, NoVerdict
from ..lab import Lab
from ..matrix.cells import Cell
from ..repro.fix import Fix
from ..repro.script import Script
from ..results import Outcome
from . import adapter, checkpoint, engine, releases

# Set in the details of an outcome whose search is worth repeating.
HINDERED = "fix_search_hindered"
POOLING_CALLS = {"embed": "embed", "classify": "classify", "token-scores": "encode"}


class Fixer:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self._known: dict[object, tuple[Fix | None, str | None]] = {}

    def offer(self, cell: Cell, outcome: Outcome) -> None:
        assert cell.model is not None
        # A model's load and pooling cells fail together.
        key = cell.environment, cell.model.fingerprint, cell.live
        if key not in self._known:
            self._known[key] = Search(self.lab).run(cell, outcome)
        fix, trouble = self._known[key]
        for finding in outcome.findings:
            if finding.severity == "error" and fix:
                fix.attach(finding, outcome)
                if fix.culprit and finding.layer == "vllm":
                    finding.layer = fix.culprit
        if trouble and not fix:
            outcome.details[HINDERED] = True
            outcome.details["notes"] = [
                *outcome.details.get("notes", ()),
                f"not every fix could be tried. {trouble}",
            ]


class Search:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self._trouble: str | None = None

    def run(self, cell: Cell, outcome: Outcome) -> tuple[Fix | None, str | None]:
        """The fix, and any trouble of ours on the way, which must not cost the cell its verdict."""
        try:
            return self._search(cell, outcome), self._trouble
        except (HarnessError, OSError) as error:
            return None, str(error)

    def _search(self, cell: Cell, outcome: Outcome) -> Fix | None:
        assert cell.model is not None
        if cell.model.is_bare_adapter:
            return adapter.search(cell, self.lab)
        bench = self.lab.engine_bench(cell.environment)
        if not bench.broken_by and (inspection := bench.inspection(cell.model)).errors:
            # No other release can make up for values, or for files, that are not there.
            may_differ = inspection.errors[0].crash or inspection.errors[0].cause.change
            fix = checkpoint.search(inspection, bench)
            return fix or (self._in_other_environments(cell, outcome) if may_differ else None)
        if fix := self._with_own_pins(cell):
            return fix
        bench = self.lab.engine_bench(cell.environment)
        trial = bench.trial(cell.model)
        if cell.live is None:
            fix = None if trial.stray and trial.stray.is_needed else engine.search(trial, bench)
            if fix is None and cell.model.own_adapter and not bench.broken_by:
                fix = checkpoint.merge(cell.model, bench)
            return fix or self._in_other_environments(cell, outcome)
        without_client = engine.as_it_is(trial, trial.subject.model) or engine.search(trial, bench)
        is_clients = any(finding.layer == "client" for finding in outcome.findings)
        if without_client and without_client.model is not trial.subject.model and not is_clients:
            if script := self._passes(dataclasses.replace(cell, model=without_client.model)):
                return dataclasses.replace(without_client, script=script)
        if fix := self._in_other_environments(cell, outcome):
            return fix
        if without_client is None or cell.check != "pooling" or cell.client is None:
            return None
        summary = f"Get the results from vLLM's offline API, not through {cell.client.source}."
        summary += f" {without_client.summary}"
        python = f"{without_client.python}.{POOLING_CALLS[cell.model.kind]}(texts)"
        serve = None if cell.live.is_route else without_client.serve
        return dataclasses.replace(without_client, summary=summary, python=python, serve=serve)

    def _with_own_pins(self, cell: Cell) -> Fix | None:
        """What fails under the user's pins, and not under the release's own, is the pins' doing."""
        request = cell.environment
        if request.python or not (request.transformers or request.resolve != "release"):
            return None
        used = self.lab.environment(request).pins
        stock = releases.with_environment(cell, transformers=None, resolve="release")
        own = self.lab.environment(stock.environment).pins
        moved = {name: version for name, version in own.items() if used.get(name) != version}
        if "transformers" in moved and request.resolve != "release":
            # One pin is all that someone who installed today needs, if it is enough.
            pinned = releases.with_environment(cell, transformers=moved["transformers"])
            if fix := self._first([(pinned, "transformers")]):
                return dataclasses.replace(fix, culprit="transformers")
        if not (script := self._passes(stock)):
            return None
        if request.resolve == "release" and "transformers" in moved:
            version = moved["transformers"]
            summary, install = (
                f"Use transformers {version}.",
                f"pip install transformers=={version}",
            )
        else:
            cutoff = self.lab.environment(stock.environment).cutoff
            summary = "Install the release with the libraries of its own time."
            dating = f"--exclude-newer {cutoff}" if cutoff else "--resolution lowest-direct"
            install = f"uv pip install --reinstall {dating} vllm=={request.vllm}"
        culprit = "transformers" if "transformers" in moved else None
        return Fix(summary, None, None, script, install, culprit=culprit)

    def _in_other_environments(self, cell: Cell, outcome: Outcome) -> Fix | None:
        if cell.environment.python:
            return None
        used = self.lab.environment(cell.environment)
        return self._first(releases.pins(cell, outcome, used)) or self._first(
            releases.neighbours(cell, self.lab.settings.try_releases)
        )

    def _first(self, candidates: Iterable[tuple[Cell, str]]) -> Fix | None:
        for cell, package in candidates:
            if script := self._passes(cell):
                version = self.lab.environment(cell.environment).packages[package]
                pin = f"{package}=={version}"
                return Fix(f"Use {package} {version}.", None, None, script, f"pip install {pin}")
        return None

    def _passes(self, cell: Cell) -> Script | None:
        assert cell.model is not None
        try:
            # A pass proves its environment too, so this skips the self-test.
            bench = self.lab.bench(self.lab.engine_request(cell.environment))
            if bench.inspection(cell.model).errors:
                return None
            if cell.live:
                outcome, script = client.attempt(
                    cell, bench, self.lab.environment(cell.environment)
                )
                return script if outcome.status == "pass" else None
            fix = engine.as_it_is(bench.trial(cell.model), cell.model)
        except HarnessError as error:
            self._trouble = str(error)
            return None
        except NoVerdict:
            return None
        return fix.script if fix else None
