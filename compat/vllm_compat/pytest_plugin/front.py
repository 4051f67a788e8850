"""What a matrix and a project's own tests share under pytest: settings, progress and the results."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from vllm_compat.core.errors import NoVerdict, UsageError
from vllm_compat.core.results import Results, Shard
from vllm_compat.core.settings import Settings
from vllm_compat.matrix.cells import Cell
from vllm_compat.report import content, github, terminal
from vllm_compat.run.output import Output
from vllm_compat.run.session import Judged, Session
from vllm_compat.runtime.gpus import choose_device, find_gpus
from . import distributed

NAME = "vllm-compat"
MARKER_OF = {"cuda": "gpu", "cpu": "cpu"}


@contextlib.contextmanager
def ending_the_run() -> Iterator[None]:
    """Turn our errors into pytest's, which end the run without a traceback."""
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(f"{NAME}: {error}") from None
    except NoVerdict as error:
        pytest.exit(f"{NAME}: {error}", returncode=3)


def _markers_in(node: ast.AST, is_wanted: bool = True) -> Iterator[tuple[str, bool]]:
    """Yield each marker of a `-m` expression, and whether it is asked for or asked against."""
    if isinstance(node, ast.Name):
        yield node.id, is_wanted
    for child in ast.iter_child_nodes(node):
        yield from _markers_in(child, is_wanted != isinstance(node, ast.UnaryOp))


class CellItem(pytest.Item):
    """A cell as a test. It is judged in the set-up, so that a missing verdict is an error."""

    front: Front
    position: int  # In the results.
    cell: Cell
    open_session: Callable[[], Session]
    judged: Judged  # Absent until the set-up has judged it.

    def judge(self) -> Judged:
        return self.open_session().judge(self.cell)

    def setup(self) -> None:
        if self.config.option.setuponly:
            return
        self.judged = self.judge()
        result = self.judged.result
        if self.get_closest_marker("gpu") and self.front.markers.get("gpu"):
            result.untested_allowed |= isinstance(find_gpus(), str)  # `-m gpu` without a GPU.
        if result.status == "untested" and result.exit_status:
            pytest.fail(self._verdict(), pytrace=False)

    def runtest(self) -> None:
        result = self.judged.result
        if result.as_expected:
            pytest.xfail("; ".join(e["reason"] for e in result.expected if e["found"]))
        if result.exit_status:
            pytest.fail(self._verdict(), pytrace=False)
        if result.status != "pass":
            pytest.skip(self._verdict())

    def _verdict(self) -> str:
        result = self.judged.result
        return f"{result.status}: {content.inert(content.printable(result.reason))}"

    def complete(self, report: pytest.TestReport) -> None:
        """Add to the report of the call what pytest cannot know."""
        if report.skipped and isinstance(report.longrepr, tuple):
            path, line, _ = self.reportinfo()
            report.longrepr = (str(path), (line or 0) + 1, report.longrepr[2])
        elif report.passed and (unmet := self.judged.result.unmet_expectations):
            report.wasxfail = unmet[0]["reason"]

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / NAME, 0, self.name


class Cells(pytest.Collector):
    """A node of the session, under which `make_items` puts its cells."""

    def __init__(self, *, make_items: Callable[[Cells], Iterator[CellItem]], **rest: Any) -> None:
        super().__init__(**rest, nodeid=rest["name"])
        self._make_items = make_items

    def collect(self) -> Iterator[CellItem]:
        return self._make_items(self)


class Front:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.settings = config, Settings.of(config.option, "compat_")
        self.folder = Path(config.getoption("compat_out"))
        self.shard: Shard | None = None
        self.output: Output | None = None
        self.results: Results | None = None
        self.markers: dict[str, bool] = {}
        with contextlib.suppress(SyntaxError):  # pytest says what is wrong with the expression.
            self.markers = dict(_markers_in(ast.parse(config.option.markexpr.strip())))

    @functools.cached_property
    def device(self) -> str:
        """The device of `--compat-device`, or else the one that `-m` selects, or else the best."""
        gpu, cpu = self.markers.get("gpu"), self.markers.get("cpu")
        wants_gpu, wants_cpu = bool(gpu or cpu is False), bool(cpu or gpu is False)
        if self.settings.device == "auto" and wants_gpu != wants_cpu:
            return "cuda" if wants_gpu else "cpu"
        return choose_device(self.settings.device, self.settings.require_gpu)

    def say(self, text: str) -> None:
        capture = self.config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            print(f"\n{text}", end=" ", file=sys.stderr, flush=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CellItem) and hasattr(item, "judged"):
            if report.when == "setup":
                # Under xdist the verdict travels on the report, and only the controller writes files.
                vars(report)["compat"] = distributed.pack(
                    item.position, item.judged, self.is_worker
                )
            elif report.when == "call":
                item.complete(report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (payload := getattr(report, "compat", None)) and not self.is_worker:
            self.open_output().add(*distributed.unpack(payload, lambda: self._received))

    @property
    def is_worker(self) -> bool:
        return hasattr(self.config, "workerinput")

    @functools.cached_property
    def _received(self) -> Path:
        scratch = tempfile.TemporaryDirectory(prefix="vllm-compat-")
        self.config.add_cleanup(scratch.cleanup)
        return Path(scratch.name)

    def open_output(self) -> Output:
        try:
            self.output = self.output or Output(self.folder, self.shard)
        except UsageError as error:
            pytest.exit(f"{NAME}: {error}", returncode=2)
        return self.output

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self.results = self.output.save() if self.output else None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.results:
            terminalreporter.section(NAME)
            is_verbose = self.config.option.verbose > 0
            terminalreporter.write_line(terminal.render(self.results, self.folder, is_verbose))
            github.publish(self.results, terminalreporter.write_line)
