import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from browser_fixtures import browser, screen, visit  # noqa: F401
from index_fixtures import Index, forget, index, model  # noqa: F401
from mock_hub import mock_hub  # noqa: F401

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
# With the newest, all that plain `pytest` may install.
RELEASES = ("0.5.3", "0.8.5")
WITH_JOBS = ("run", "template", "deployment", "requests")

# What a test needs, from the least to the most. pyproject.toml describes them.
TIERS = ("quick", "slow", "published", "engine")


def tier_of(item):
    return max((TIERS.index(m.name) for m in item.iter_markers() if m.name in TIERS), default=0)


def pytest_itemcollected(item):
    if item.path.is_relative_to(ROOT / "tests/engine"):
        item.add_marker("engine")
    elif not tier_of(item):
        item.add_marker("quick")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Run first what needs least. Side by side, the long tests first end sooner."""
    if not hasattr(config, "workerinput"):
        items.sort(key=tier_of)


@pytest.fixture(scope="session")
def _nothing_published(tmp_path_factory):
    with (empty := Index()).running():
        cache = tmp_path_factory.mktemp("cache")
        yield {"UV_DEFAULT_INDEX": empty.url, "VLLM_COMPAT_CACHE": str(cache)}


@pytest.fixture(autouse=True)
def _only_its_tier(request, monkeypatch):
    """Keep the real index and cache from a test that is not marked as needing them."""
    if tier_of(request.node) < TIERS.index("published"):
        for name, value in request.getfixturevalue("_nothing_published").items():
            monkeypatch.setenv(name, value)
        request.getfixturevalue("forget")()


@dataclass
class Run:
    """One finished `vllm-compat` command."""

    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def results(self):
        assert (self.out / "results.json").exists(), self.stderr
        return json.loads((self.out / "results.json").read_text())

    def cell(self, **wanted):
        (cell,) = [c for c in self.results["cells"] if wanted.items() <= c.items()]
        return cell

    def findings(self, cell, **wanted):
        found = self.results["findings"]
        return [f for f in found if f["id"] in cell["findings"] and wanted.items() <= f.items()]

    def python(self, release):
        return next(e["python"] for e in self.results["environments"] if e["vllm"] == release)

    def reproduce(self, finding, python=None):
        python = python or self.python(finding["vllm"][0])
        command = [python, self.out / finding["repro"]]
        return subprocess.run(command, capture_output=True, text=True, cwd="/", timeout=600)

    def assert_fix_works(self, finding):
        assert finding["fix"]["verified"]
        ran = self.reproduce({**finding, "repro": finding["fix"]["script"]})
        assert ran.returncode == 0, ran.stderr

    def assert_reproduces(self, finding):
        ran = self.reproduce(finding)
        assert ran.returncode != 0, ran.stdout
        assert finding["error"] in ran.stderr[-3000:], ran.stderr


@pytest.fixture(scope="session", autouse=True)
def _outside_github_actions():
    """Otherwise the failures that tests provoke would be published as the job's own."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def compat(tmp_path_factory, pytestconfig, newest):
    """Run the real command, reusing no verdict unless asked to."""

    def run(*arguments, fresh=True, cwd=None, env=None, command=None):
        out = tmp_path_factory.mktemp("out")
        command = command or [sys.executable, "-m", "vllm_compat"]
        # Under xdist the other cores are taken, and each further engine imports vLLM again.
        if hasattr(pytestconfig, "workerinput") and arguments[0] in WITH_JOBS:
            arguments = arguments[0], "--jobs=1", *arguments[1:]
        ran = subprocess.run(
            [*command, *map(str, arguments), "--out", out, *(["--fresh"] if fresh else [])],
            capture_output=True,
            text=True,
            cwd=cwd or out,
            env={**os.environ, **(env or {})},
        )
        assert "Traceback" not in ran.stderr, ran.stderr
        if "not thorough" in pytestconfig.option.markexpr and (out / "results.json").exists():
            used = json.loads((out / "results.json").read_text())["environments"]
            assert {own["vllm"] for own in used} <= {*RELEASES, newest}, "Mark this test thorough."
        return Run(ran.returncode, ran.stdout, ran.stderr, out)

    return run


@pytest.fixture(scope="session")
def newest():
    from vllm_compat.runtime.index.selection import select

    return select("vllm", ["latest"])[0]
