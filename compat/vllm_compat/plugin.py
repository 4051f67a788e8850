"""The pytest entry point. It loads in every test run, so it only declares options."""

import pytest

from vllm_compat.core.settings import DEFAULT_OUT, DEVICES, RESOLVE_MODES, Settings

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
        help="use these releases instead of the matrix's",
    )
    add(
        "--compat-device",
        choices=DEVICES,
        default="auto",
        help="default: as -m says, else a GPU if there is one",
    )
    add("--compat-python", metavar="EXE", help="use this interpreter's vLLM, and install nothing")
    add(
        "--compat-resolve",
        choices=RESOLVE_MODES,
        default="release",
        help="the date as of which pins are chosen",
    )
    add("--compat-out", default=DEFAULT_OUT, metavar="DIR", help="where results go")
    add("--compat-fresh", action="store_true", help="reuse no earlier verdict")
    add(
        "--compat-timeout",
        type=float,
        default=Settings.timeout,
        metavar="SECONDS",
        help="limit for each step",
    )
    add("--compat-trust-remote-code", action="store_true", help="run code that comes with a model")
    add("--compat-require-gpu", action="store_true", help="a missing or unusable GPU is an error")
    add("--compat-shard", metavar="I/N", help="run only this part of the cells")
    parser.addini("compat_matrix", "vllm-compat matrix files to run", type="paths", default=[])


# Last, so that a conftest.py can still name matrices.
@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    matrices = config.getoption("compat_matrix") or [
        str(path) for path in config.getini("compat_matrix")
    ]
    if not matrices or config.getoption("help"):
        return
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")

    from vllm_compat.pytest_plugin.matrix_tests import MatrixPlugin

    config.pluginmanager.register(MatrixPlugin(config, matrices), "vllm-compat-matrix")
