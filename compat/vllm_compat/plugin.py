"""The pytest entry point. It loads in every test run, so it only declares options and fixtures."""

import argparse
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest
from packaging.version import Version

from vllm_compat.core.settings import DEVICES, SHARED_OPTIONS

EACH_VLLM = "each_vllm: run this test inside the environment of each release of the run"
# The folder of a conftest.py that needs what only a release's environment has.
UNIMPORTABLE = pytest.StashKey[Path]()
MARKERS = {
    "gpu": "a vllm-compat cell that runs vLLM on CUDA",
    "cpu": "a vllm-compat cell that runs vLLM on the CPU",
    "source": "a vllm-compat cell that only reads source code",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("vllm-compat").addoption
    add(
        "--compat-matrix",
        action="append",
        default=[],
        metavar="FILE",
        help="run this matrix, one test a cell",
    )
    add(
        "--compat-vllm",
        action="append",
        metavar="SPEC",
        help="run each_vllm tests on these releases, and use them instead of a matrix's",
    )
    add(
        "--compat-device",
        choices=DEVICES,
        default="auto",
        help="default: as -m says, else a GPU if there is one",
    )
    for name, keywords in SHARED_OPTIONS.items():
        add(f"--compat-{name}", **keywords)
    add(
        "--compat-allow-untested",
        "--allow-untested",
        action="store_true",
        help="skip a cell that is untested, though its subject and its release were named",
    )
    add("--compat-shard", metavar="I/N", help="run only this part of the cells")
    parser.addini("compat_matrix", "vllm-compat matrix files to run", type="paths", default=[])
    parser.addini(
        "compat_requirements",
        "what each_vllm tests need, instead of the test extras",
        type="linelist",
    )


def _files_marking(config: pytest.Config, options: argparse.Namespace) -> tuple[Path, ...]:
    """Return the files that name the marker `each_vllm`, if the run has releases for their tests."""
    has_matrix = options.compat_matrix or config.getini("compat_matrix")
    if not (options.compat_vllm or (has_matrix and not options.compat_python)):
        return ()
    from vllm_compat.inputs.suites import files_marking

    return files_marking(config.rootpath)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    try:
        yield
    except Exception as error:
        is_conftest = isinstance(error.__cause__, ImportError) and hasattr(error, "path")
        if not (is_conftest and _files_marking(early_config, early_config.known_args_namespace)):
            raise
        early_config.stash[UNIMPORTABLE] = vars(error)["path"].parent


# Last, so that a conftest.py can still name matrices.
@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", EACH_VLLM)
    matrices = config.getoption("compat_matrix") or list(map(str, config.getini("compat_matrix")))
    if config.option.help or not ((marking := _files_marking(config, config.option)) or matrices):
        return
    from vllm_compat.pytest_plugin import distributed
    from vllm_compat.pytest_plugin.each_release import EachRelease, releases_to_test
    from vllm_compat.pytest_plugin.front import Front
    from vllm_compat.pytest_plugin.matrix_tests import MatrixPlugin

    register = config.pluginmanager.register
    register(front := Front(config), "vllm-compat-front")
    register(distributed, "vllm-compat-xdist")
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    releases = releases_to_test(front, matrices) if marking else []
    if matrices:
        register(MatrixPlugin(front, matrices, may_be_empty=bool(marking)), "vllm-compat-matrix")
    if releases:
        unimportable = config.stash.get(UNIMPORTABLE, None)
        register(EachRelease(front, releases, marking, unimportable), "vllm-compat-each")


@pytest.fixture(scope="session")
def vllm_version() -> Version:
    """The version of the vLLM on which the test runs."""
    import importlib.metadata

    try:
        return Version(importlib.metadata.version("vllm"))
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("vLLM is not installed; name releases with --compat-vllm")


@pytest.fixture(scope="session")
def _installed_vllm(pytestconfig: pytest.Config, vllm_version: Version) -> Iterator[Any]:
    from vllm_compat.pytest_plugin import installed

    yield from installed.asking(pytestconfig, str(vllm_version))


@pytest.fixture(scope="session")
def miniature(_installed_vllm: Any) -> Callable[..., str]:
    """`miniature(model, **config)` is a folder with a small, random copy of any model."""
    return lambda model, **config: _installed_vllm(model=str(model), config=config)["folder"]


@pytest.fixture(scope="session")
def engine_options(_installed_vllm: Any) -> Callable[..., dict[str, Any]]:
    """`engine_options(folder)` are keywords for `vllm.LLM` that suit this machine and that miniature."""
    return lambda model="": dict(_installed_vllm(options_for=str(model))["options"])
