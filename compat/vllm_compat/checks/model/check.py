"""The load and pooling checks. Both look at the model's files, and then run it in an engine."""

from collections.abc import Iterator

from vllm_compat.checks.base import Check, Code
from vllm_compat.checks.context import Context
from vllm_compat.checks.fix import Fix
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.errors import HarnessError
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.inputs.models import Model
from vllm_compat.matrix.axes import Axes
from vllm_compat.matrix.cells import Cell, Needs
from vllm_compat.runtime.cards import NamedCard
from vllm_compat.runtime.environments.environment import Request
from . import adapter, client, files, load, partial, pooling
from .fixes.search import find_fixes
from .quantization.cards import naming
from .rehearsal import fixes as gpu_fixes
from .rehearsal import judging
from .self_test import engine_request, engine_workspace, self_test

# A time limit is evidence of a hang only if a known-good model finishes well inside it.
HANG_MARGIN = 2


class LoadCheck(Check):
    name = "load"
    needs = Needs.ENGINE
    codes: tuple[Code, ...] = (
        Code(
            "load.crash",
            "a weight file is damaged, the engine does not start, or it crashes or hangs while "
            "generating, alone or under a client",
        ),
        Code(
            "load.wrong-result",
            "log-probabilities differ from transformers', or vLLM starts with a tensor missing, "
            "dropped or not finite, or misreads the config",
        ),
        Code("gpu.refused", "the release refuses the model, or its options, for the named GPU"),
        Code("gpu.memory", "the weights and the KV cache do not fit the named GPU, or barely do"),
    )

    def cells(self, axes: Axes) -> Iterator[Cell]:
        for request in axes.environments:
            for model in axes.models_on(request):
                yield from self._own_cells(axes, request, model)
                if model.kind == "generate":
                    yield from self._client_cells(axes, request, model)

    def run(self, cell: Cell, context: Context) -> Outcome:
        assert cell.model is not None
        workspace = engine_workspace(context, cell.environment)
        if cell.for_gpu:
            with naming(workspace, cell.for_gpu):
                return judging.run(cell, workspace, context, lambda plain: self.run(plain, context))
        if cell.model.is_bare_adapter:
            outcome = adapter.run(cell.model, workspace)
        else:
            outcome = files.run(cell, workspace, lambda: _run_engine(cell, workspace, context))
        partial.say_what_held(outcome)
        if trial := workspace.kept("trial", cell.model.fingerprint):
            outcome.details = {**trial.choices, **outcome.details}
        seconds = self_test(context, engine_request(context, cell.environment)).seconds
        if outcome.timed_out and context.settings.timeout < seconds * HANG_MARGIN:
            raise HarnessError(
                f"--timeout is too short: a known-good model takes {seconds:.0f} s here."
            )
        return outcome

    def fixes(
        self, cell: Cell, outcome: Outcome, context: Context
    ) -> Iterator[tuple[Finding, Fix]]:
        errors = [
            f for f in outcome.findings if f.code.startswith("gpu.") and f.severity == "error"
        ]
        workspace = engine_workspace(context, cell.environment)
        if not errors:
            with naming(workspace, cell.for_gpu):
                yield from find_fixes(judging.without_card(cell), outcome, context)
        elif fix := gpu_fixes.search(cell, workspace):
            yield errors[0], fix

    def _own_cells(self, axes: Axes, request: Request, model: Model) -> Iterator[Cell]:
        cards: list[NamedCard | None] = [*axes.cards] or [None]
        return (Cell(self.name, request, model, for_gpu=card) for card in cards)

    def _client_cells(self, axes: Axes, request: Request, model: Model) -> Iterator[Cell]:
        if model.sends_adapter:  # No driver sends one.
            return
        for named, runnable in axes.runnable_clients.items():
            yield Cell(self.name, runnable.beside(request), model, client=named, runnable=runnable)


class PoolingCheck(LoadCheck):
    name = "pooling"
    codes = (
        *LoadCheck.codes,  # A model that does not load fails this cell with the same finding.
        Code("pooling.crash", "a request crashes or hangs a pooling engine"),
        Code(
            "pooling.wrong-result",
            "an embedding or score differs from transformers', has another shape, or ignores a "
            "field of the request",
        ),
    )

    def cells(self, axes: Axes) -> Iterator[Cell]:
        for request in axes.environments:
            for model in axes.models_on(request):
                if model.kind != "generate":
                    yield from self._own_cells(axes, request, model)
                    yield from self._client_cells(axes, request, model)


def _run_engine(cell: Cell, workspace: Workspace, context: Context) -> Outcome:
    if cell.runnable:
        return client.attempt(cell, workspace, context.environment(cell.environment))[0]
    run = load.run if cell.check == LoadCheck.name else pooling.run
    return run(cell, workspace)
