"""Subclasses and patches, which vLLM calls."""

import pytest
from signature_patterns import cases, errors_by_release

PATTERNS = """
--- patched by name: Guided load
from unittest.mock import patch
patch("vllm.params.Guided")
def load(path): ...
patch("vllm.worker.load", load)
--- subclass that calls its base: device
class Mine(LLM):
    def __init__(self):
        super().__init__("m", device="cpu")
--- override that vLLM calls: report
class Mine(Engine):
    def report(self, count): ...
--- override that takes anything:
class Mine(Engine):
    def report(self, *args, **kwargs): ...
--- new abstract method: close
from vllm.engine import Plugin
class Mine(Plugin): ...
Mine()
--- class patched in: create
class Mine:
    def __init__(self, size): ...
    def create(self, model): ...
vllm.engine.Manager = Mine
--- function patched in: load
def load(path): ...
vllm.worker.load = load
"""


@pytest.mark.parametrize(("source", "names"), cases(PATTERNS))
def test_pattern(source, names):
    assert errors_by_release(source) == [[], names, [], names]
