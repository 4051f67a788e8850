"""Which of vLLM's classes an object is of."""

import pytest
from signature_patterns import cases, errors_by_release

PATTERNS = """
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
--- engine from a method that a subclass overrides: token_ids
class A:
    def __init__(self):
        self.engine = self.build()
    def build(self):
        return LLM("m")
    def f(self):
        self.engine.generate([], token_ids=[])
class B(A):
    def build(self):
        return AsyncEngine()
    def f(self):
        self.engine.encode("")
--- engine from an override, which the release changes: executor
class A:
    def __init__(self):
        self.engine = self.build()
    def build(self):
        return LLM("m")
class B(A):
    def build(self):
        return Engine()
    def f(self):
        return self.engine.executor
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
"""


@pytest.mark.parametrize(("source", "names"), cases(PATTERNS))
def test_pattern(source, names):
    assert errors_by_release(source) == [[], names, [], names]
