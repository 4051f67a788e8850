"""One of the user's own tests passes on a release."""

import os
from collections.abc import Iterable
from pathlib import Path

from vllm_compat.checks import blame
from vllm_compat.checks.base import Check, Code
from vllm_compat.checks.context import Context
from vllm_compat.checks.fault import Fault
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, NoVerdict, Untested
from vllm_compat.core.results import Outcome
from vllm_compat.core.secrets import scrub
from vllm_compat.inputs.suites import ProjectTest
from vllm_compat.matrix.axes import Axes
from vllm_compat.matrix.cells import Cell, Needs
from vllm_compat_worker.protocol import Ended
from .runner import Runner

CODE = "test.failed"
# In an outcome's details until the pytest item has taken it: all that pytest said of the test.
REPORT = "pytest"


class TestCheck(Check):
    __test__ = False
    name = "test"
    needs = Needs.ENGINE
    codes = (Code(CODE, "a test that is marked `each_vllm` fails, crashes or hangs"),)

    def cells(self, axes: Axes) -> Iterable[Cell]:
        """Return no cells: only pytest can list a project's tests, so its plugin makes them."""
        return ()

    def run(self, cell: Cell, context: Context) -> Outcome:
        assert cell.test is not None
        runner = Runner.of(cell.test.suite, cell.environment, context)
        try:
            ended = runner.run(cell.test)
        except Crash as crash:
            blame.rule_out_own_trouble(crash)
            return _failure(cell.test, crash, f"The test did not finish: {crash.message}.")
        outcome = _outcome(cell.test, ended, context.device)
        outcome.details[REPORT] = ended
        if ended["is_spent"] or cell.test.following is None:
            if trouble := runner.close():
                outcome.add_gap("teardown", f"Its pytest session did not end well: {trouble}")
        return outcome


def _outcome(test: ProjectTest, ended: Ended, device: str) -> Outcome:
    if ended["outcome"] == "passed":
        return Outcome("pass", "The test passes.")
    if ended["outcome"] == "skipped":
        reason = f"It is skipped: {ended['text']}"
        if ended["xfail"] is not None:
            reason = f"It is expected to fail, and does. {ended['xfail']}".strip()
        return Outcome("untested", scrub(reason))
    crash = (
        Crash.from_json(ended["crash"]) if ended["crash"] else Crash("Failed", scrub(ended["text"]))
    )
    try:
        blame.apply(RULES, blame.Failure(crash, device))
    except NoVerdict as stop:
        return Outcome.of(stop)
    return _failure(test, crash, "The test fails.")


def asks_for_cuda(failure: blame.Failure) -> NoVerdict | None:
    """The test itself calls a GPU library, on a machine without a GPU."""
    frames = failure.crash.frames
    if failure.device == "cpu" and frames and frames[-1].module.startswith(blame.GPU_LIBRARIES):
        return Untested(f"This needs a GPU: the test stops with {failure.crash}")
    return None


def undeclared_requirement(failure: blame.Failure) -> NoVerdict | None:
    """The project imports a package that it does not declare, which says nothing of the release."""
    crash, missing = failure.crash, failure.crash.missing_module
    if missing and "." not in missing and missing != "vllm" and not crash.innermost("vllm"):
        return HarnessError(
            f"{missing} is not in the release's environment; declare it as a requirement of the "
            "project, or in the ini option compat_requirements."
        )
    return None


TEST_RULES = (asks_for_cuda, undeclared_requirement)
RULES = (*blame.MACHINE, blame.stand_in_bug, blame.needs_gpu, *TEST_RULES, blame.worker_bug)


def _failure(test: ProjectTest, crash: Crash, message: str) -> Outcome:
    root = test.suite.project or test.suite.root
    frames = [
        f for f in crash.frames if Path(f.file).is_relative_to(root) and "-packages/" not in f.file
    ]
    path = frames[-1].file if frames else test.suite.root / test.name.partition("::")[0]
    line = frames[-1].line if frames else None
    file = os.path.relpath(path, test.suite.cwd)
    cause = {"file": file, "line": line}, crash.cause
    details = {"timed_out": True} if crash.seconds else {}
    finding = Fault(
        CODE, cause, message, layer="client", error=crash.summary, details=details
    ).as_finding()
    finding.file, finding.line = file, line
    return Outcome("fail", message, [finding])
