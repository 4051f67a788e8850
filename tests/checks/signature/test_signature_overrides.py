"""Subclasses and patches, which vLLM calls."""

import pytest
from signature_kit import errors, outcomes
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


@pytest.mark.parametrize(
    ("rest", "names"),
    [
        ("pass", ["finish"]),
        ("def finish_all(self): self.finish(1)", []),
        ("def finish_all(self): super().finish_all()", ["finish"]),
    ],
    ids=["caller inherited", "caller replaced", "caller extended"],
)
def test_a_call_that_the_base_class_makes_on_itself(rest, names):
    source = f"""
        import vllm
        class VllmBase:
            def finish(self, one, other=None): ...
            def finish_all(self):
                self.finish(1, 2)
        class VllmNarrow(VllmBase):
            def finish(self, one): ...
            {rest}
    """
    assert errors(outcomes(source)[0]) == names
