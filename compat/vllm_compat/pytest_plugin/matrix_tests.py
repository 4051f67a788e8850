"""Run a matrix as pytest tests. Registered only when there is a matrix."""

import functools
from collections.abc import Generator, Iterator

import pytest

from vllm_compat.matrix import shards
from vllm_compat.report import content
from vllm_compat.run.planning import plan
from vllm_compat.run.session import Session
from .front import MARKER_OF, NAME, CellItem, Cells, Front, ending_the_run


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
            report.result.append(Cells.from_parent(collector, name=NAME, make_items=self._items))
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for opened in self._sessions.values():
            opened.close()
        if self.front.shard and not (self.cells or self.front.is_worker):  # More shards than work.
            self.front.open_output()
            if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
                session.exitstatus = pytest.ExitCode.OK

    def _items(self, parent: Cells) -> Iterator[CellItem]:
        for position, cell in enumerate(self.cells):
            device = "cpu" if cell.reads_source or cell.for_gpu else self.front.device
            item = CellItem.from_parent(parent, name=content.inert(content.printable(cell.id)))
            item.front, item.position, item.cell = self.front, position, cell
            item.open_session = functools.partial(self.session, device)
            item.add_marker("source" if cell.reads_source else MARKER_OF[device])
            yield item
