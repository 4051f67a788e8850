"""Find a fix for a failing load or pooling cell, trying the cheapest changes first."""

import dataclasses
from collections.abc import Iterable, Iterator

from vllm_compat.checks.base import HINDERED
from vllm_compat.checks.context import Context
from vllm_compat.checks.fix import Fix
from vllm_compat.checks.script import Script
from vllm_compat.core.errors import HarnessError, NoVerdict
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.matrix.cells import Cell
from .. import client
from ..engine.trial import trial_of
from ..quantization.inspection import whole_inspection
from ..self_test import engine_request, engine_workspace
from . import adapter, checkpoint, engine, releases

POOLING_CALLS = {"embed": "embed", "classify": "classify", "token-scores": "encode"}


def find_fixes(cell: Cell, outcome: Outcome, context: Context) -> Iterator[tuple[Finding, Fix]]:
    """Search once for each model and environment, and offer the result for all of a cell's errors."""
    assert cell.model is not None
    if any(finding.details.get("media") for finding in outcome.findings):
        return  # They have fixes of their own, and this search sends only text.
    key = "fix", cell.environment, cell.model.fingerprint, cell.runnable
    fix, trouble = context.once(key, lambda: Search(context).run(cell, outcome))
    if fix:
        yield from ((finding, fix) for finding in outcome.findings if finding.severity == "error")
    elif trouble:
        outcome.details[HINDERED] = True
        notes = outcome.details.get("notes", ())
        outcome.details["notes"] = [*notes, f"not every fix could be tried. {trouble}"]


class Search:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._trouble: str | None = None

    def run(self, cell: Cell, outcome: Outcome) -> tuple[Fix | None, str | None]:
        """Return the fix, and any trouble of ours on the way, which must not cost the cell its verdict."""
        try:
            return self._search(cell, outcome), self._trouble
        except (HarnessError, OSError) as error:
            return None, str(error)

    def _search(self, cell: Cell, outcome: Outcome) -> Fix | None:
        assert cell.model is not None
        if cell.model.is_bare_adapter:
            return adapter.search(cell, self.context)
        workspace = engine_workspace(self.context, cell.environment)
        inspection = None if workspace.broken_by else whole_inspection(workspace, cell.model)
        if inspection and inspection.errors:
            # No other release can make up for values, or for files, that are not there.
            may_differ = inspection.errors[0].crash or inspection.errors[0].cause.change
            fix = checkpoint.search(inspection, workspace)
            return fix or (self._in_other_environments(cell, outcome) if may_differ else None)
        if fix := self._with_own_pins(cell):
            return fix
        workspace = engine_workspace(self.context, cell.environment)
        trial = trial_of(workspace, cell.model)
        if cell.runnable is None:
            is_stray = trial.stray and trial.stray.is_needed
            fix = None if is_stray else engine.search(trial, workspace, cell.model)
            if fix is None and cell.model.own_adapter and not workspace.broken_by:
                fix = checkpoint.merge(cell.model, workspace)
            return fix or self._in_other_environments(cell, outcome)
        unchanged = engine.as_it_is(trial, cell.model)
        without_client = unchanged or engine.search(trial, workspace, cell.model)
        is_clients = any(finding.layer == "client" for finding in outcome.findings)
        if without_client and not unchanged and not is_clients:
            if script := self._passes(dataclasses.replace(cell, model=without_client.model)):
                return dataclasses.replace(without_client, script=script)
        if fix := self._in_other_environments(cell, outcome):
            return fix
        if without_client is None or cell.check != "pooling" or cell.client is None:
            return None
        summary = f"Get the results from vLLM's offline API, not through {cell.client.source}."
        summary += f" {without_client.summary}"
        python = f"{without_client.python}.{POOLING_CALLS[cell.model.kind]}(texts)"
        serve = None if cell.runnable.is_route else without_client.serve
        return dataclasses.replace(without_client, summary=summary, python=python, serve=serve)

    def _with_own_pins(self, cell: Cell) -> Fix | None:
        """What fails under the user's pins, and not under the release's own, is the pins' doing."""
        request = cell.environment
        if request.python or not (request.transformers or request.resolve != "release"):
            return None
        used = self.context.environment(request).pins
        stock = releases.with_environment(cell, transformers=None, resolve="release")
        own = self.context.environment(stock.environment).pins
        moved = {name: version for name, version in own.items() if used.get(name) != version}
        if "transformers" in moved and request.resolve != "release":
            # One pin is all that someone who installed today needs, if it is enough.
            pinned = releases.with_environment(cell, transformers=moved["transformers"])
            if fix := self._first([(pinned, "transformers")]):
                return dataclasses.replace(fix, culprit="transformers")
        if not (script := self._passes(stock)):
            return None
        culprit = "transformers" if "transformers" in moved else None
        version = own["transformers"]
        summary, install = f"Use transformers {version}.", f"pip install transformers=={version}"
        if request.resolve != "release" or not culprit:
            cutoff = self.context.environment(stock.environment).cutoff
            summary = f"Use transformers {version}, and the other libraries of the release's time."
            dating = f"--exclude-newer {cutoff}" if cutoff else "--resolution lowest-direct"
            pins = f"vllm=={request.vllm} transformers=={version}"
            install = f"uv pip install --reinstall {dating} {pins}"
        return Fix(summary, None, None, script, install, culprit=culprit)

    def _in_other_environments(self, cell: Cell, outcome: Outcome) -> Fix | None:
        if cell.environment.python:
            return None
        used = self.context.environment(cell.environment)
        return self._first(releases.pins(cell, outcome, used)) or self._first(
            releases.neighbours(cell, self.context.settings.try_releases)
        )

    def _first(self, candidates: Iterable[tuple[Cell, str]]) -> Fix | None:
        for cell, package in candidates:
            if script := self._passes(cell):
                version = self.context.environment(cell.environment).packages[package]
                pin = f"{package}=={version}"
                return Fix(f"Use {package} {version}.", None, None, script, f"pip install {pin}")
        return None

    def _passes(self, cell: Cell) -> Script | None:
        assert cell.model is not None
        try:
            # A pass proves its environment too, so this skips the self-test.
            workspace = self.context.workspace(engine_request(self.context, cell.environment))
            inspection = whole_inspection(workspace, cell.model)
            if inspection.errors or inspection.refusal or inspection.unjudged:
                return None
            if cell.runnable:
                outcome, script = client.attempt(
                    cell, workspace, self.context.environment(cell.environment)
                )
                return script if outcome.status == "pass" else None
            fix = engine.as_it_is(trial_of(workspace, cell.model), cell.model)
        except HarnessError as error:
            self._trouble = str(error)
            return None
        except NoVerdict:
            return None
        return fix.script if fix else None
