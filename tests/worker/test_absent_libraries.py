"""A kernel compiler that is left out can be imported by vLLM's model files, and used by nobody."""

import runpy
import sys

import pytest

from vllm_compat.core import cache

MODEL_FILE = """
import cutlass.cute as cute

@cute.jit
def kernel(x: cute.Tensor | None): ...
"""


def test_a_kernel_is_defined_and_never_runs_silently(monkeypatch):
    finder = runpy.run_path(str(cache.worker_folder() / "standins/absent.py"))["Finder"]()
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    with pytest.raises(ModuleNotFoundError):
        exec(MODEL_FILE, {"__name__": "vllm.utils"})
    try:
        exec(MODEL_FILE, model := {"__name__": "vllm.models.owl"})
        with pytest.raises(ModuleNotFoundError, match="cutlass"):
            model["kernel"](1)
    finally:
        del sys.modules["cutlass"], sys.modules["cutlass.cute"]
