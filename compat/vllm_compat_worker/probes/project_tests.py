"""A pytest session of the user's project, which stays open from one call to the next."""

from __future__ import annotations

import os
import site
import sys
from pathlib import Path
from typing import Any

from .. import protocol
from ..protocol import Collection, Ended, TestRun, implements

# Tests start servers and scripts, and this sets each further interpreter up as this one is.
SITE = """\
import importlib.util, site, sys
spec = importlib.util.spec_from_file_location("vllm_compat_worker", {package!a})
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
for folder in {folders!a}:
    site.addsitedir(folder)
if "multiprocessing.resource_tracker" not in " ".join(getattr(sys, "orig_argv", ())):
    from vllm_compat_worker.releases.abandoned import supply_empty_modules
    supply_empty_modules()
    if {is_cpu}:
        from vllm_compat_worker.standins.install import install
        install()
"""
# The host does their work, or has none for them.
SWITCHED_OFF = (
    "xdist",
    "xdist.looponfail",
    "pytest_cov",
    "cacheprovider",
    "vllm_compat",
    "faulthandler",
)
_sessions: list[Any] = []


@implements(protocol.start_tests)
def start_tests(run: TestRun, scratch: Path, device: str) -> Collection:
    """Run pytest, which answers with what it collected. This returns only after `finish_tests`."""
    _set_up(run, scratch, device)
    import pytest

    from ..testing import fixtures
    from ..testing.session import Session

    _sessions.append(session := Session(run))
    words = [word for name in SWITCHED_OFF for word in ("-p", f"no:{name}")]
    words += ["-o", "addopts=", "-o", "required_plugins=", f"--rootdir={run['root']}"]
    words += [f"--basetemp={scratch / 'tmp'}", "--continue-on-collection-errors"]
    status = pytest.main([*words, *run["arguments"]], plugins=[session, fixtures])
    if not (session.has_collected or session.collection["files"]):
        raise RuntimeError(f"pytest ended with status {int(status)} before it had collected")
    return session.collection


def _set_up(run: TestRun, scratch: Path, device: str) -> None:
    folders, package = list(map(str, run["sites"])), str(Path(__file__).parents[1] / "__init__.py")
    text = SITE.format(package=package, folders=folders, is_cpu=device == "cpu")
    (scratch / "sitecustomize.py").write_text(text)
    paths = [str(scratch), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["PATH"] = os.pathsep.join([*(f"{root}/bin" for root in folders), os.environ["PATH"]])
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        del os.environ[name]
    os.chdir(run["cwd"])
    known = list(sys.path)
    for folder in folders:
        site.addsitedir(folder)
    # The project comes before any release of it that the environment has.
    sys.path[:] = [*(path for path in sys.path if path not in known), *known]


@implements(protocol.run_test)
def run_test(name: str, following: str | None) -> Ended | None:
    """Run a test, keeping the fixtures that `following` shares. Return None if there is none."""
    ended: Ended | None = _sessions[0].run_test(name, following)
    return ended


@implements(protocol.resume)
def resume() -> Ended | None:
    """Only a test that has asked for something can be resumed, and it takes this call itself."""
    raise RuntimeError("no test is waiting")


@implements(protocol.finish_tests)
def finish_tests() -> None:
    """The session takes this call itself, and then tears down its fixtures."""
    raise RuntimeError("no session is open")
