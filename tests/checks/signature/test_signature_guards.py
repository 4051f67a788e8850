"""Tests of the version or of a feature."""

import pytest
from signature_patterns import cases, errors_by_release

PATTERNS = """
--- version guard:
if Version(vllm.__version__) < Version("0.2"):
    from vllm import Guided
else:
    from vllm import Structured
--- version guard with the wrong bound: Guided
if parse(importlib.metadata.version("vllm")) <= parse("0.2.0"):
    from vllm import Guided
--- version as a tuple:
if tuple(int(part) for part in vllm.__version__.split(".")[:2]) < (0, 2):
    from vllm import Guided
--- version helper in another module:
from helpers import at_least
def f():
    if at_least("0.2"):
        return SamplingParams(seed=1)
    return SamplingParams(best_of=1)
--- version helper with the wrong bound: best_of
from helpers import at_least
def f():
    if not at_least("0.3"):
        return SamplingParams(best_of=1)
--- version constant in another module:
import helpers
def f(wanted):
    if wanted and not helpers.IS_NEW:
        SamplingParams(best_of=1)
--- flag on self:
class A:
    def __init__(self):
        self.is_old = False
        if parse(vllm.__version__) < parse("0.2"):
            self.is_old = True
    def f(self):
        if self.is_old:
            SamplingParams(best_of=1)
--- flag from a try, kept on self:
try:
    from vllm import Guided
    IS_OLD = True
except ImportError:
    IS_OLD = False
class A:
    def __init__(self):
        self.is_old = IS_OLD
    def f(self):
        if self.is_old:
            SamplingParams(best_of=1)
--- default of a setting is no guard: best_of
class A:
    def __init__(self):
        self.beams = False
    def f(self):
        if self.beams:
            SamplingParams(best_of=1)
--- guard in the caller:
from helpers import at_least
def old_way():
    SamplingParams(best_of=1)
def f():
    if not at_least("0.2"):
        old_way()
--- guard in only one of the callers: best_of
from helpers import at_least
def old_way():
    SamplingParams(best_of=1)
def f():
    if not at_least("0.2"):
        old_way()
def g():
    old_way()
--- guard passed as an argument:
from helpers import at_least
class A:
    def __init__(self, beams=False):
        self.beams = beams
    def f(self):
        SamplingParams(**({"best_of": 2} if self.beams else {}))
def g(wanted):
    A(beams=wanted and not at_least("0.2"))
--- refusal in a constructor:
from helpers import at_least
class A:
    def __init__(self):
        assert not at_least("0.2")
    def f(self):
        SamplingParams(best_of=1)
--- hasattr:
def f(engine: Engine):
    if hasattr(engine, "executor"):
        return engine.executor
    return getattr(engine, "executor", None)
--- hasattr of something else: executor
def f(engine: Engine):
    if hasattr(engine, "step"):
        return engine.executor
--- inspect.signature:
def f():
    found = {}
    if "device" in inspect.signature(EngineArgs).parameters:
        found["device"] = "cpu"
    EngineArgs(**found)
--- inspect.signature of something else: device
def f():
    if "model" in inspect.signature(EngineArgs.__init__).parameters:
        EngineArgs(device="cpu")
--- filter by annotations:
def f():
    found = {"n": 1, "best_of": 2}
    SamplingParams(**{k: v for k, v in found.items() if k in SamplingParams.__annotations__})
--- filter by fields, in a helper:
def fitted(cls, found):
    names = {field.name for field in dataclasses.fields(cls)}
    for key in list(found):
        if key not in names:
            del found[key]
    return found
EngineArgs(**fitted(EngineArgs, {"device": "cpu"}))
--- filter by a set difference:
def f():
    found = {"device": "cpu"}
    for key in set(found) - set(inspect.signature(EngineArgs).parameters):
        found.pop(key)
    EngineArgs(**found)
--- subset of the parameters, in a helper that refuses:
def require():
    if not {"model", "device"}.issubset(inspect.signature(EngineArgs).parameters):
        raise RuntimeError("Too new")
def f():
    require()
    EngineArgs(device="cpu")
--- subset as a comparison:
if {"swap", "model"} <= set(inspect.signature(EngineArgs).parameters):
    EngineArgs(swap=1)
--- keyword for only one of two classes:
def f(is_engine):
    cls, found = EngineArgs if is_engine else SamplingParams, {}
    if is_engine:
        found["model"] = "m"
    if "n" in inspect.signature(cls).parameters:
        found["n"] = 1
    cls(**found)
--- guard that is an early return:
def f():
    if vllm.__version__ >= "0.2":
        return
    SamplingParams(best_of=1)
--- filter by hasattr:
def f():
    found = {"n": 1, "best_of": 2}
    SamplingParams(**{k: v for k, v in found.items() if hasattr(SamplingParams, k)})
--- stand-in for a vLLM that is not installed: best_of
from unittest.mock import Mock
import elsewhere
def is_package_available(name):
    return elsewhere.known[name].is_there
if is_package_available("vllm"):
    from vllm import SamplingParams as Params
else:
    Params = Mock()
def f():
    Params(best_of=1)
--- availability that also asks for a version:
def is_package_available(name):
    return parse(importlib.metadata.version(name)) < parse("0.2")
if is_package_available("vllm"):
    SamplingParams(best_of=1)
--- find_spec:
if importlib.util.find_spec("vllm.legacy"):
    import vllm.legacy
--- a break after a guard that cannot be read: Guided
import elsewhere
if elsewhere.check(vllm.__version__):
    SamplingParams(best_of=1)
from vllm import Guided
"""


@pytest.mark.parametrize(("source", "names"), cases(PATTERNS))
def test_pattern(source, names):
    assert errors_by_release(source) == [[], names, [], names]
