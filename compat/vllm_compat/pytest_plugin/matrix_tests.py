"""Run a matrix as pytest tests. Registered only when there is a matrix."""

from __future__ import annotations

import dataclasses
import functools
import sys
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from vllm_compat.core.errors import NoVerdict, UsageError
from vllm_compat.core.results import Results
from vllm_compat.core.settings import Settings
from vllm_compat.matrix import shards
from vllm_compat.matrix.cells import Cell
from vllm_compat.report import content, github, terminal
from vllm_compat.run.output import Output
from vllm_compat.run.planning import plan
from vllm_compat.run.session import Judged, Session
from vllm_compat.runtime.gpus import choose_device
from . import distributed

MARKER_OF = {"cuda": "gpu", "cpu": "cpu"}
NODE_PREFIX = "vllm-compat"


class MatrixPlugin:
    def __init__(self, config: pytest.Config, matrices: list[str]) -> None:
        names = [
            f.name
            for f in dataclasses.fields(Settings)
            if hasattr(config.option, f"compat_{f.name}")
        ]
        self.settings = Settings(**{name: config.getoption(f"compat_{name}") for name in names})
        self.config = config
        self.folder = Path(config.getoption("compat_out"))
        self.sessions: dict[str, Session] = {}
        self.output: Output | None = None
        self.results: Results | None = None
        try:
            cells = plan(matrices, {"vllm": config.getoption("compat_vllm")}, self.settings)
            self.cells, self.shard = shards.take(cells, self.settings.shard)
        except UsageError as error:
            raise pytest.UsageError(f"vllm-compat: {error}") from None
        except NoVerdict as error:
            pytest.exit(f"vllm-compat: {error}", returncode=3)

    def judge(self, cell: Cell, device: str) -> Judged:
        if device not in self.sessions:
            self.sessions[device] = Session(self.settings, self._say, device)
        return self.sessions[device].judge(cell)

    def _say(self, text: str) -> None:
        capture = self.config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled():  # type: ignore[union-attr]
            print(f"\n{text}", end=" ", file=sys.stderr, flush=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            report.result.append(
                Matrix.from_parent(collector, name=NODE_PREFIX, nodeid=NODE_PREFIX, plugin=self)
            )
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Each cell was offered for both devices so that `-m` could choose. Keep one."""
        offers = Counter(item.position for item in items if isinstance(item, CellItem))
        device = choose_device(self.settings.device, self.settings.require_gpu)
        items[:] = [
            item
            for item in items
            if not isinstance(item, CellItem) or offers[item.position] == 1 or item.device == device
        ]

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        return distributed.scheduler(config, log)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Under xdist the verdict arrives on the report, and only the controller writes files.
        if (payload := getattr(report, "compat", None)) and not self.is_worker:
            self._open_output().add(*distributed.unpack(payload, lambda: self._received))

    @property
    def is_worker(self) -> bool:
        return hasattr(self.config, "workerinput")

    @functools.cached_property
    def _received(self) -> Path:
        scratch = tempfile.TemporaryDirectory(prefix="vllm-compat-")
        self.config.add_cleanup(scratch.cleanup)
        return Path(scratch.name)

    def _open_output(self) -> Output:
        try:
            self.output = self.output or Output(self.folder, self.shard)
        except UsageError as error:
            pytest.exit(f"vllm-compat: {error}", returncode=2)
        return self.output

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CellItem) and call.when == "call" and item.judged:
            vars(report)["compat"] = distributed.pack(item.position, item.judged, self.is_worker)
            if report.skipped and isinstance(report.longrepr, tuple):
                report.longrepr = (NODE_PREFIX, 1, report.longrepr[2])
            elif report.passed and (unmet := item.judged.result.unmet_expectations):
                report.wasxfail = unmet[0]["reason"]
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for own in self.sessions.values():
            own.close()
        if self.shard and not (self.cells or self.is_worker):  # There were more shards than work.
            self._open_output()
            if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
                session.exitstatus = pytest.ExitCode.OK
        self.results = self.output.save() if self.output else None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.results:
            terminalreporter.section(NODE_PREFIX)
            terminalreporter.write_line(terminal.render(self.results, self.folder))
            github.publish(self.results, terminalreporter.write_line)


class Matrix(pytest.Collector):
    def __init__(self, *, plugin: MatrixPlugin, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.plugin = plugin

    def collect(self) -> Iterator[CellItem]:
        asked = self.plugin.settings.device
        devices = list(MARKER_OF) if asked == "auto" else [asked]
        for position, cell in enumerate(self.plugin.cells):
            for device in ["cpu"] if cell.reads_source or cell.for_gpu else devices:
                name = content.inert(content.printable(cell.id))
                item = CellItem.from_parent(
                    self, name=name, plugin=self.plugin, position=position, device=device
                )
                item.add_marker("source" if cell.reads_source else MARKER_OF[device])
                yield item


class CellItem(pytest.Item):
    def __init__(
        self, *, plugin: MatrixPlugin, position: int, device: str, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self.plugin, self.position, self.device = plugin, position, device
        self.judged: Judged | None = None

    def runtest(self) -> None:
        self.judged = self.plugin.judge(self.plugin.cells[self.position], self.device)
        result = self.judged.result
        reason = content.inert(content.printable(result.reason))
        if result.as_expected:
            pytest.xfail("; ".join(e["reason"] for e in result.expected if e["found"]))
        if result.status in ("fail", "error"):
            pytest.fail(f"{result.status}: {reason}", pytrace=False)
        if result.status != "pass":
            pytest.skip(f"{result.status}: {reason}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / NODE_PREFIX, 0, self.name
