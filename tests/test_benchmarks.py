"""The benchmarks are run by hand, so nothing else notices when a name that they use has moved."""

import ast
import pkgutil
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_what_a_benchmark_imports_from_the_host_exists(script):
    missing = []
    for node in ast.walk(ast.parse(script.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm_compat":
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                try:
                    pkgutil.resolve_name(name)
                except AttributeError:
                    missing.append(name)
    assert not missing
