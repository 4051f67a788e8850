"""The pytest plugin that lets the host choose, one at a time, which tests a session runs."""

from __future__ import annotations

import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from ..channel import HOST
from ..crashes import describe
from ..protocol import EACH_VLLM, Collection, Ended, Json, TestRun

# Of pytest's own options, those that bear on how a test runs or is reported.
FORWARDED = (
    "tbstyle",
    "showlocals",
    "fulltrace",
    "verbose",
    "runxfail",
    "pythonwarnings",
    "log_level",
)
MAX_TEXT = 50_000


class Session:
    def __init__(self, run: TestRun) -> None:
        self.run = run
        self.collection = Collection(tests=[], files={}, unmarked=[], is_open=False)
        self.has_collected = False
        self._items: dict[str, pytest.Item] = {}
        self._builtin_options: set[str] = set()
        self._reports: list[pytest.TestReport] = []
        self._crash: Json | None = None
        # The fixture that started the engine and outlives its test.
        self._engine_owner: object = None

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        self._builtin_options = set(vars(parser.parse_known_args([])))

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", EACH_VLLM)
        for name, value in self.run["options"].items():
            if name in FORWARDED or name not in self._builtin_options:
                setattr(config.option, name, value)

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, None, None]:
        try:
            return (yield)
        except Exception as error:
            cause = error.__cause__ or error
            folder = Path(getattr(error, "path", self.run["root"] / "conftest.py")).parent
            ended = _ended("failed", f"{error}", describe(cause))
            self.collection["files"][self._name_of(folder)] = ended
            raise

    def _name_of(self, path: Path) -> str:
        root = self.run["root"]
        return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        only = self.run["only"]
        is_other = collection_path.suffix == ".py" and collection_path not in only
        return (bool(only) and is_other and collection_path.name != "__init__.py") or None

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: Any) -> None:
        if call.excinfo is not None:
            self._crash = self._crash or describe(call.excinfo.value)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            ended = _ended(report.outcome, _text_of(report), self._crash)
            self.collection["files"][report.nodeid or "."], self._crash = ended, None

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if item.get_closest_marker(EACH_VLLM):
                self._items[item.nodeid] = item
                markers = sorted({mark.name for mark in item.iter_markers()})
                self.collection["tests"].append((item.nodeid, item.location[1] or 0, markers))
            else:
                self.collection["unmarked"].append(item.nodeid)

    def pytest_runtestloop(self) -> bool:
        self.has_collected = True
        HOST.send({"value": {**self.collection, "is_open": True}})
        HOST.answer_calls(until="finish_tests")
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        had_engine = _has_engine()
        try:
            return (yield)
        finally:
            if not had_engine and _has_engine() and fixturedef.scope != "function":
                self._engine_owner = self._engine_owner or fixturedef

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        if fixturedef is self._engine_owner:
            self._engine_owner = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def run_test(self, name: str, following: str | None) -> Ended | None:
        if (item := self._items.get(name)) is None:
            return None
        self._reports, self._crash = [], None
        item.config.hook.pytest_runtest_protocol(
            item=item, nextitem=self._items.get(following or "")
        )
        reports = sorted(
            self._reports, key=lambda r: (not r.failed, not r.skipped, r.when != "call")
        )
        ended = _ended(reports[0].outcome, _text_of(reports[0]), self._crash)
        ended["xfail"] = getattr(reports[0], "wasxfail", None)
        ended["sections"] = [
            (title, text[-MAX_TEXT:]) for title, text in self._reports[-1].sections
        ]
        ended["is_spent"] = _has_engine() and self._engine_owner is None
        return ended


def _has_engine() -> bool:
    """Return whether an engine has left its state here, on which a second one would fail."""
    if "torch" not in sys.modules:
        return False
    levels = vars(sys.modules.get("vllm.distributed.parallel_state", sys))
    return bool(levels.get("_WORLD") or sys.modules["torch"].distributed.is_initialized())


def _text_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return report.longreprtext[-MAX_TEXT:]


def _ended(outcome: str, text: str, crash: Json | None) -> Ended:
    return Ended(
        outcome=outcome, text=text, crash=crash, xfail=None, sections=[], is_spent=False, asks=None
    )
