"""Each pattern fits the old release. On the new one it has exactly the errors listed."""

import textwrap

import pytest
from signature_kit import NEW, OLD, errors, outcomes

HEAD = """\
import contextlib, dataclasses, functools, importlib, importlib.metadata, importlib.util, inspect
import vllm
from packaging.version import Version, parse
from vllm import LLM, AsyncEngine, Engine, EngineArgs, SamplingParams
"""
# "--- title: the names that are errors"
PATTERNS = """
--- name that is gone: Guided
from vllm import Guided
--- module that is gone: legacy
def f():
    from vllm.legacy import Helper
--- name that a module's __getattr__ serves:
from vllm.utils import served
--- name that a module's __getattr__ refuses: open_port
from vllm.utils import open_port
--- module attribute: Guided
vllm.params.Guided()
--- import by name: legacy
importlib.import_module("vllm.legacy")
--- import for type checkers only:
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    from vllm import Guided
--- every break, not only the first: Guided best_of legacy
from vllm.legacy import Helper
from vllm import Guided
SamplingParams(best_of=2)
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
--- attribute of a field of a field: executor
class A:
    def __init__(self):
        self.llm = None
    def load(self):
        self.llm = LLM("m")
    def f(self):
        return self.llm.engine.executor
--- yielded generic item: embedding
async def f(engine: AsyncEngine):
    async for result in engine.encode(""):
        return result.outputs.embedding
--- attribute that the client sets itself:
def f(params: SamplingParams):
    params.mine = 1
def g(params: SamplingParams):
    return params.mine
--- wrong annotation:
def f(engine: EngineArgs):
    return engine.step()
f(Engine())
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
--- class in a variable: device
def f(wide):
    cls = LLM if wide else EngineArgs
    cls(model="m", device="cpu")
--- one of two engines, told apart:
class A:
    def __init__(self, is_async):
        self.is_async = is_async
        self.engine = AsyncEngine() if is_async else Engine()
    def f(self):
        return self.engine.encode("") if self.is_async else self.engine.step()
    def only_called_when_async(self):
        return self.engine.encode("")
    def g(self):
        if isinstance(self.engine, Engine):
            self.engine.step()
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
--- patched by name: Guided load
from unittest.mock import patch
patch("vllm.params.Guided")
def load(path): ...
patch("vllm.worker.load", load)
--- guard that is an early return:
def f():
    if vllm.__version__ >= "0.2":
        return
    SamplingParams(best_of=1)
--- engine from a factory function: token_ids
def build():
    return LLM("m")
def f():
    with contextlib.nullcontext():
        build().generate([], token_ids=[])
--- engine in a global that a function sets: token_ids
engine = None
def load():
    global engine
    engine = LLM("m")
def f():
    engine.generate([], token_ids=[])
--- engine under a vague annotation: token_ids
class A:
    engine: "object | LLM" = None
    def __init__(self):
        self.engine = LLM("m")
    def f(self):
        self.engine.generate([], token_ids=[])
--- engine in a list: token_ids
def f():
    engines = [LLM("m") for _ in range(2)]
    for engine in engines:
        engine.generate([], token_ids=[])
--- engine given to a constructor: token_ids
class A:
    def __init__(self, engine):
        self.engine = engine
    def f(self):
        self.engine.generate([], token_ids=[])
A(LLM("m")).f()
--- engine set in a subclass: token_ids
class A:
    def f(self):
        self.engine.generate([], token_ids=[])
class B(A):
    def __init__(self):
        self.engine = LLM("m")
--- class imported for later use: best_of
class A:
    def __init__(self):
        from vllm import SamplingParams
        self.params = SamplingParams
    def f(self):
        self.params(best_of=1)
--- remote actor: device
import ray
ray.remote(LLM).options(num_gpus=1).remote("m", device="cpu")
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
--- filter by hasattr:
def f():
    found = {"n": 1, "best_of": 2}
    SamplingParams(**{k: v for k, v in found.items() if hasattr(SamplingParams, k)})
--- find_spec:
if importlib.util.find_spec("vllm.legacy"):
    import vllm.legacy
--- fallback import:
try:
    from vllm.modern import Helper
except ImportError:
    from vllm.legacy import Helper
--- handler for the wrong exception: open_port
try:
    from vllm.utils import open_port
except ModuleNotFoundError:
    pass
--- handler that raises again: Guided
try:
    from vllm import Guided
except ImportError as error:
    raise RuntimeError("Install vLLM") from error
--- handler that leaves the name unbound: Guided
try:
    from vllm import Guided
except ImportError:
    pass
def f():
    return Guided()
--- None in its place, used anyway: Guided
try:
    from vllm import Guided
except ImportError:
    Guided = None
def f():
    return Guided()
--- None in its place, and asked for:
try:
    from vllm import Guided
except ImportError:
    Guided = None
def f():
    return Guided() if Guided is not None else None
--- fallback call:
try:
    SamplingParams(best_of=1)
except TypeError:
    SamplingParams(seed=1)
--- suppress:
with contextlib.suppress(ImportError):
    import vllm.legacy
--- a break after a guard that cannot be read: Guided
import elsewhere
if elsewhere.check(vllm.__version__):
    SamplingParams(best_of=1)
from vllm import Guided
--- name passed on by another module: best_of
from helpers import Params
Params(best_of=1)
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
HELPERS = """
    import vllm
    from packaging import version
    from vllm import SamplingParams as Params

    def at_least(wanted):
        return version.parse(vllm.__version__) >= version.parse(wanted)

    IS_NEW = at_least("0.2")
"""


def cases():
    for text in PATTERNS.split("\n--- ")[1:]:
        head, _, source = text.partition("\n")
        title, _, names = head.rpartition(":")
        yield pytest.param(source, names.split(), id=title)


@pytest.mark.parametrize(("source", "names"), list(cases()))
def test_pattern(source, names):
    checked = outcomes(HEAD + textwrap.dedent(source), (OLD, NEW, OLD, NEW), helpers=HELPERS)
    assert [errors(outcome) for outcome in checked] == [[], names, [], names]
