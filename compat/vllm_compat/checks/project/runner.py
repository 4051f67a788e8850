"""Keep a pytest session open in a release's worker, and replace it when a test has spent it."""

import json
import tempfile
from pathlib import Path

from vllm_compat.checks import blame
from vllm_compat.checks.context import Context
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, Killed
from vllm_compat.core.files import decode
from vllm_compat.inputs.suites import ProjectTest, Suite, is_within
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import Collection, Ended, TestRun
from .layer import layer_of
from .miniatures import Miniatures


class Runner:
    def __init__(self, workspace: Workspace, suite: Suite, sites: list[Path]) -> None:
        self.workspace, self.suite, self.sites = workspace, suite, sites
        self._miniatures = Miniatures(workspace, suite.cwd)
        self._job: Job | None = None
        self._collection = Collection(tests=[], files={}, unmarked=[], is_open=False)

    @classmethod
    def of(cls, suite: Suite, release: Request, context: Context) -> "Runner":
        request, sites = layer_of(suite, release, context)
        workspace = context.workspace(request)
        return workspace.latest("tests", suite, lambda: cls(workspace, suite, sites))

    def collect(self, imports_vllm: bool = True) -> Collection:
        """Open a session. Without `imports_vllm` it is quick, and serves only to list the tests."""
        suite, worker = self.suite, self.workspace.worker
        run = TestRun(
            root=suite.root,
            cwd=suite.cwd,
            arguments=suite.arguments,
            options=suite.options,
            only=list(suite.marking) if suite.marks_directly else [],
            sites=[*self.sites, *[suite.cwd] * suite.imports_from_cwd],
        )
        job = worker.start_job(self.workspace.settings.timeout, uses_vllm=imports_vllm)
        scratch = Path(tempfile.mkdtemp(dir=worker.scratch, prefix="tests-"))
        try:
            self._collection = job.call(protocol.start_tests(run, scratch, worker.device))
        except Crash as crash:
            job.end()
            log = decode((worker.scratch / "job.log").read_bytes(), "replace").strip()
            raise HarnessError(
                f"pytest does not get through the project here ({crash}): {log[-500:]}"
            ) from None
        self._job = job
        if not self._collection["is_open"]:
            job.end()
        elif not imports_vllm:
            self.close()
        return self._collection

    def run(self, test: ProjectTest) -> Ended:
        """Return how the test ended. Raises `Crash` if it ends its process, or does not end."""
        if not (self._job and self._job.is_alive):
            self.collect()
        assert self._job is not None
        ended = self._ended(self._job, test) if self._job.is_alive else None
        if ended is None:  # Its class, file or folder may have failed, or been skipped, as a whole.
            files = self._collection["files"]
            ended = next((files[place] for place in files if is_within(test.name, place)), None)
        if ended is None:
            raise HarnessError("The test was not collected a second time; its name may be random.")
        return ended

    def _ended(self, job: Job, test: ProjectTest) -> Ended | None:
        try:
            ended = job.call(protocol.run_test(test.name, test.following))
            while ended and (question := ended["asks"]):
                with self.workspace.worker.lending(job):
                    answer = self._miniatures.answer(question)
                if not job.is_alive:
                    raise HarnessError(answer.get("skip", "The test's process ended."))
                Path(question["answer_file"]).write_text(json.dumps(answer))
                ended = job.call(protocol.resume())
        except (Crash, HarnessError):
            job.end()
            raise
        return ended

    def close(self) -> Crash | Killed | None:
        """Tear down the fixtures that are left. Return what cut that short, unless it is our bug."""
        if not (self._job and self._job.is_alive):
            return None
        try:
            self._job.call(protocol.finish_tests())
        except Killed as stop:
            return stop
        except Crash as crash:
            blame.rule_out_own_trouble(crash)
            return crash
        finally:
            self._job.end()
        return None
