"""Run a matrix as pytest tests. Registered only when there is a matrix."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from vllm_compat.matrix import shards
from vllm_compat.report import content
from vllm_compat.run.planning import plan
from vllm_compat.run.session import Judged, Session
from .front import MARKER_OF, NAME, CellItem, Front, ending_the_run


class MatrixPlugin:
    def __init__(self, front: Front, matrices: list[str], may_be_empty: bool) -> None:
        """A matrix `may_be_empty` where it serves to name the releases of marked tests."""
        self.front, settings = front, front.settings
        self._sessions: dict[str, Session] = {}
        flags = {"vllm": front.config.getoption("compat_vllm")}
        with ending_the_run():
            cells = plan(matrices, flags, settings, is_gate=True, may_be_empty=may_be_empty)
            self.cells, front.shard = shards.take(cells, settings.shard)

    def session(self, device: str) -> Session:
        if device not in self._sessions:
            self._sessions[device] = Session(self.front.settings, self.front.say, device)
        return self._sessions[device]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            report.result.append(Matrix.from_parent(collector, name=NAME, nodeid=NAME, plugin=self))
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for opened in self._sessions.values():
            opened.close()
        if self.front.shard and not (self.cells or self.front.is_worker):  # More shards than work.
            self.front.open_output()
            if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
                session.exitstatus = pytest.ExitCode.OK


class Matrix(pytest.Collector):
    def __init__(self, *, plugin: MatrixPlugin, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.plugin = plugin

    def collect(self) -> Iterator[MatrixItem]:
        front = self.plugin.front
        for position, cell in enumerate(self.plugin.cells):
            item = MatrixItem.from_parent(self, name=content.inert(content.printable(cell.id)))
            item.plugin, item.front, item.position, item.cell = self.plugin, front, position, cell
            item.device = "cpu" if cell.reads_source or cell.for_gpu else front.device
            item.add_marker("source" if cell.reads_source else MARKER_OF[item.device])
            yield item


class MatrixItem(CellItem):
    plugin: MatrixPlugin
    device: str

    def judge(self) -> Judged:
        return self.plugin.session(self.device).judge(self.cell)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / NAME, 0, self.name
