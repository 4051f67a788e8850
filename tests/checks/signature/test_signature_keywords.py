"""Arguments, and the dicts that carry them."""

import pytest
from signature_patterns import cases, errors_by_release

PATTERNS = """
--- inherited dataclass field: device
EngineArgs(model="m", device="cpu")
--- forwarded keyword: device
LLM("m", device="cpu")
--- popped keyword:
LLM("m", swap=4)
--- overloads: token_ids
LLM("m").generate([], token_ids=[])
--- too many by position: generate
LLM("m").generate([], None, [])
--- pydantic that forbids extras: size
from vllm.config import Strict
Strict(size=1)
--- pydantic that ignores extras:
from vllm.config import Lenient
Lenient(size=1)
--- new required field: model
from vllm.config import Request
Request(text="")
--- required field that may be in a dict:
from vllm.config import Request
def f(rest):
    Request(text="", **rest)
--- dict from a property, merged: best_of
class A:
    @property
    def defaults(self):
        return {"n": 1, "best_of": 2}
    def f(self, **kwargs):
        SamplingParams(**{**self.defaults, **kwargs})
--- dict filled in a loop: best_of
def f(config):
    found = {}
    for key in ["n", "best_of"]:
        if getattr(config, key) is not None:
            found[key] = getattr(config, key)
    SamplingParams(**found)
--- dict updated by a helper: best_of
def fill(found):
    found.update(best_of=2)
def f():
    found = dict(n=1)
    fill(found)
    SamplingParams(**found)
--- dict kept on self: device
class A:
    def __init__(self):
        self.args = {"model": "m"} | {"device": "cpu"}
    def f(self):
        LLM(**self.args)
--- key that is popped again:
def f():
    found = {"best_of": 2}
    found.pop("best_of")
    SamplingParams(**found)
--- the client's own wrapper: best_of
def make(**kwargs):
    return SamplingParams(**kwargs)
def f():
    make(best_of=2)
--- partial: best_of
make = functools.partial(SamplingParams, best_of=2)
--- dict from a dataclass: best_of
@dataclasses.dataclass
class Options:
    n: int = 1
    best_of: int = 1
def f(options: Options):
    SamplingParams(**dataclasses.asdict(options))
--- dict at the top of the module: best_of
DEFAULTS = {"best_of": 1}
def f(rest):
    found = DEFAULTS.copy()
    found.update(rest)
    SamplingParams(**found)
--- dict changed by another method: best_of
class A:
    def __init__(self):
        self.found = {"n": 1}
    def widen(self):
        self.found["best_of"] = 2
    def f(self):
        self.widen()
        SamplingParams(**self.found)
--- dict from a base class's method: best_of
class A:
    def found(self):
        return dict(best_of=1)
class B(A):
    def f(self):
        found = super().found()
        SamplingParams(**{k: v for k, v in found.items() if v is not None})
"""


@pytest.mark.parametrize(("source", "names"), cases(PATTERNS))
def test_pattern(source, names):
    assert errors_by_release(source) == [[], names, [], names]
