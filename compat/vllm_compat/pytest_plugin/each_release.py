"""Run the tests that are marked `each_vllm` once for each release. Registered only if there are any."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import shutil
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from vllm_compat.checks.project.check import REPORT, TestCheck
from vllm_compat.checks.project.runner import Runner
from vllm_compat.inputs.suites import ProjectTest, is_within
from vllm_compat.matrix import shards
from vllm_compat.matrix.cells import Cell
from vllm_compat.report import content
from vllm_compat.run.planning import plan_releases
from vllm_compat.run.session import Judged, Session
from vllm_compat_worker.protocol import EACH_VLLM, Collection, Ended
from . import invocation, listing
from .front import MARKER_OF, NAME, CellItem, Cells, Front, ending_the_run
from .listing import Listed

# A worker that has imported vLLM takes about a gigabyte.
MAX_OPEN_RELEASES = 3
# In the results, these follow any matrix's cells.
FIRST_POSITION = 10**9


def releases_to_test(front: Front, matrices: list[str]) -> list[Cell]:
    """Return a cell for each release of `--compat-vllm`, or else of the matrices."""
    if front.settings.python:
        raise pytest.UsageError(
            f"{NAME}: --compat-python has one release, so leave out --compat-vllm."
        )
    flags = {"vllm": front.config.getoption("compat_vllm")}
    wanted = {name for name, is_wanted in front.markers.items() if is_wanted}
    if wanted == {"source"} and not flags["vllm"]:
        return []  # Merely listing the tests would install each release.
    with ending_the_run():
        shards.take([], front.settings.shard)  # A bad one is refused before anything is installed.
        return plan_releases(TestCheck.name, matrices, flags, front.settings)


class EachRelease:
    def __init__(
        self,
        front: Front,
        releases: list[Cell],
        marking: tuple[Path, ...],
        unimportable: Path | None,
    ) -> None:
        """`unimportable` is the folder whose conftest.py the host could not import."""
        self.front, config = front, front.config
        self.releases = {cell.environment.vllm: cell for cell in releases}
        self.suite, self.unimportable = invocation.suite_of(config, marking), unimportable
        self.cells: list[tuple[Cell, Listed]] = []
        self._marked: set[str] = set()
        self._unmarked: set[str] = set()
        self._sessions: dict[str, Session] = {}

    def session(self, release: str) -> Session:
        """Return the release's session, after closing the least recently used if too many are open."""
        front = self.front
        session = self._sessions.pop(release, None) or Session(
            front.settings, front.say, front.device
        )
        if len(self._sessions) == MAX_OPEN_RELEASES:
            self._sessions.pop(next(iter(self._sessions))).close()
        self._sessions[release] = session
        return session

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        config = session.config
        if config.pluginmanager.has_plugin("dsession"):  # xdist's controller collects nothing.
            return
        run = getattr(config, "workerinput", {}).get("testrunuid")
        found = {release: listing.shared(run, release, self._collect) for release in self.releases}
        self._unmarked = {name for one in found.values() if one for name in one["unmarked"]}
        wanted = [self._node_id(argument) for argument in config.args]
        for release, tests in listing.tests_by_release(self.suite, found).items():
            self._marked.update(test.name for test in tests)
            for test in tests:
                if _is_chosen(test.name, release, wanted):
                    subject = ProjectTest(self.suite, test.name)
                    self.cells.append(
                        (dataclasses.replace(self.releases[release], test=subject), test)
                    )
        taken = set(shards.take([cell for cell, _ in self.cells], self.front.settings.shard)[0])
        self.cells = [pair for pair in self.cells if pair[0] in taken]
        config.args[:] = filter(self._is_for_host, config.args)

    def _collect(self, release: str) -> Collection:
        context = self.session(release).context.for_cell(self.releases[release])
        stays_open = len(self.releases) <= MAX_OPEN_RELEASES and not self.front.is_worker
        with context.holding_gpu():
            runner = Runner.of(self.suite, self.releases[release].environment, context)
            return runner.collect(
                imports_vllm=stays_open and not self.front.config.option.collectonly
            )

    def _node_id(self, argument: str) -> str:
        path, colons, rest = argument.partition("::")
        return (
            Path(os.path.relpath(self.suite.cwd / path, self.suite.root)).as_posix() + colons + rest
        )

    def _is_for_host(self, argument: str) -> bool:
        """Return whether this pytest can collect the argument. It refuses one that leads to no test."""
        name = invocation.without_release(self._node_id(argument))
        if self.unimportable and (self.suite.cwd / argument.partition("::")[0]).is_relative_to(
            self.unimportable
        ):
            if left := sum(is_within(test, name) for test in self._unmarked):
                self.front.say(
                    f"{left} tests without the marker are not run: their conftest.py needs a release."
                )
            return False
        is_ours = any(is_within(test, name) or is_within(name, test) for test in self._marked)
        return (
            "::" not in name or not is_ours or any(is_within(test, name) for test in self._unmarked)
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            report.result.append(
                Cells.from_parent(collector, name=EACH_VLLM, make_items=self._items)
            )
        elif report.passed:
            report.result[:] = [node for node in report.result if not self._is_replaced(node)]
        elif any(is_within(name, collector.nodeid) for name in self._marked):
            # It may import what only the releases' environments have. They report their own errors.
            left = sum(is_within(name, collector.nodeid) for name in self._unmarked)
            why = f"Skipped: {left} tests without the marker {EACH_VLLM} cannot be collected outside a release"
            outcome, text = ("skipped", (str(collector.path), 1, why)) if left else ("passed", None)
            return pytest.CollectReport(report.nodeid, outcome, text, [])  # type: ignore[arg-type]
        return report

    def _items(self, parent: Cells) -> Iterator[ReleaseItem]:
        # Only `-m` gets to see markers, since they have had their effect inside the environment.
        asked = set(re.findall(r"\w+", parent.config.option.markexpr))
        for position, (cell, listed) in enumerate(self.cells, FIRST_POSITION):
            nodeid = invocation.with_release(listed.name, cell.environment.vllm)
            path = parent.config.rootpath / listed.name.partition("::")[0]
            item = ReleaseItem.from_parent(
                parent, name=nodeid.partition("::")[2] or nodeid, nodeid=nodeid, path=path
            )
            item.front, item.position, item.cell, item.listed = self.front, position, cell, listed
            item.open_session = functools.partial(self.session, cell.environment.vllm)
            item.add_marker(MARKER_OF[self.front.device])
            item.extra_keyword_matches.update([*listed.markers, path.name])
            for name in asked & {*listed.markers, EACH_VLLM}:
                item.add_marker(getattr(pytest.mark, name))
            yield item

    def _is_replaced(self, node: pytest.Item | pytest.Collector) -> bool:
        return isinstance(node, pytest.Item) and node.nodeid in self._marked

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            if not isinstance(item, ReleaseItem) and item.get_closest_marker(EACH_VLLM):
                item.add_marker(pytest.mark.skip(reason="no release collected it with this marker"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        if isinstance(item, ReleaseItem) and isinstance(nextitem, ReleaseItem):
            if item.cell.environment == nextitem.cell.environment:
                test = ProjectTest(self.suite, item.listed.name, nextitem.listed.name)
                item.cell = dataclasses.replace(item.cell, test=test)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        folder = listing.folder_of(node.workerinput["testrunuid"])
        node.config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))

    def pytest_unconfigure(self) -> None:
        for session in self._sessions.values():
            session.close()


def _is_chosen(name: str, release: str, wanted: list[str]) -> bool:
    """Return whether the command line's arguments, given as node ids, select this test."""
    named = [node for node in wanted if "::" in node and is_within(name, node.partition("::")[0])]
    if not named or any(is_within(name, node) for node in wanted if "::" not in node):
        return True
    for node in named:
        release_id, place = invocation.RELEASE_ID.search(node), invocation.without_release(node)
        if ("::" not in name or is_within(name, place)) and (
            not release_id or release_id[1] == release
        ):
            return True
    return False


class ReleaseItem(CellItem):
    listed: Listed
    # What pytest said of the test inside the environment, if it got that far.
    ended: Ended | None = None

    def judge(self) -> Judged:
        judged = super().judge()
        self.ended = judged.outcome.details.pop(REPORT, None)
        judged.result.untested_allowed |= self.ended is not None  # A test that ran may skip.
        return judged

    def runtest(self) -> None:
        result, ended = self.judged.result, self.ended
        if ended and ended["outcome"] == "skipped":
            if ended["xfail"] is not None:
                pytest.xfail(ended["xfail"])
            pytest.skip(content.inert(ended["text"]))
        if ended and ended["text"] and result.exit_status:
            lead = f"{content.printable(result.reason)}\n\n" if result.status == "error" else ""
            pytest.fail(content.inert(lead + ended["text"]), pytrace=False)
        super().runtest()

    def complete(self, report: pytest.TestReport) -> None:
        super().complete(report)
        if self.ended:
            report.sections += [(title, text) for title, text in self.ended["sections"]]
            if report.passed and self.ended["xfail"] is not None:
                report.wasxfail = self.ended["xfail"]

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.listed.line, self.name
