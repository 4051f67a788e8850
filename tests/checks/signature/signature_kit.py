"""Two made-up releases, and a way to check a few lines of client against them."""

import textwrap

from vllm_compat.checks.signature.check import Checker
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.clients import Client
from vllm_compat.inputs.trees import LocalTree

OLD, NEW = "0.1.0", "0.2.0"
# Lines that end in "# old" or "# new" are in that release only, and so are such files.
SOURCES = {
    "vllm/__init__.py": """
        from .version import __version__
        from .engine import LLM, AsyncEngine, Engine, EngineArgs
        from .params import *
    """,
    "vllm/version.py": "__version__ = 'set at build time'",
    "vllm/legacy.py # old": "class Helper: ...",
    "vllm/modern.py # new": "class Helper: ...",
    "vllm/params.py": """
        import msgspec
        from typing import TypedDict

        lazy = dict(parent=globals())

        class SamplingParams(msgspec.Struct):
            n: int = 1
            best_of: int = 1  # old
            seed: int = 0  # new

        class Guided: ...  # old
        class Structured: ...  # new

        class Prompt(TypedDict):
            text: str
    """,
    "vllm/config.py": """
        from pydantic import BaseModel, ConfigDict
        from pydantic.dataclasses import dataclass

        def config(cls):
            return dataclass(cls, config=ConfigDict(extra="forbid"))

        @config
        class Strict:
            size: int = 1  # old
            width: int = 1  # new

        @dataclass
        class Lenient:
            size: int = 1  # old
            width: int = 1  # new

        class Request(BaseModel):
            text: str
            model: str  # new
    """,
    "vllm/utils/__init__.py": """
        import importlib
        def open_port(): ...  # old
        def served(): ...  # old
        MOVED = {"served": "network"}

        def __getattr__(name):
            if name in MOVED:
                return getattr(importlib.import_module(f"vllm.utils.{MOVED[name]}"), name)
            raise AttributeError(name)
    """,
    "vllm/utils/network.py # new": "def open_port(): ...\ndef served(): ...",
    "vllm/engine.py": """
        from abc import ABC, abstractmethod
        from dataclasses import dataclass
        from typing import TYPE_CHECKING, AsyncIterator, Generic, TypeVar, overload
        from .worker import Manager

        if TYPE_CHECKING:
            from .params import Prompt

        @dataclass
        class Basics:
            model: str = ""

        @dataclass
        class EngineArgs(Basics):
            device: str = ""  # old
            swap: int = 0  # old
            disable_log: bool = False  # old
            enable_log: bool = False  # new

        class Vector:
            embedding: list  # old
            data: list  # new

        T = TypeVar("T", default=Vector)

        class Result(Generic[T]):
            def __init__(self, outputs: T):
                self.outputs = outputs

        class LLM:
            def __init__(self, model, **kwargs):
                kwargs.pop("swap", None)  # new
                self.engine = Engine.from_args(EngineArgs(model=model, **kwargs))

            @overload
            def generate(self, prompts): ...
            def generate(self, prompts, params=None, token_ids=None): ...  # old
            def generate(self, prompts, params=None): ...  # new

        class Engine:
            def __init__(self):
                self.executor = None  # old
                self.manager = Manager(1)

            @classmethod
            def from_args(cls, args) -> "Engine": ...

            def step(self):
                self.manager.create("model")  # old
                self.manager.create("model", "config")  # new
                self.report(1)  # old
                self.report(1, verbose=True)  # new

            def report(self, count): ...  # old
            def report(self, count, verbose=False): ...  # new

        class AsyncEngine:
            def encode(self, text) -> AsyncIterator[Result]: ...

        class Plugin(ABC):
            def name(self): ...
            @abstractmethod  # new
            def close(self): ...  # new
    """,
    "vllm/worker.py": """
        class Manager:
            def __init__(self, size): ...
            def create(self, model, config=None): ...

        class Transfer:
            def __init__(self, config, device): self.device = device  # old
            def __init__(self, config): ...  # new

        def load(path): ...  # old
        def load(path, device): ...  # new
        def start(): return load("path")  # old
        def start(): return load("path", "cpu")  # new
    """,
}


def release_files(version):
    other = "# new" if version == OLD else "# old"
    return {
        name.partition(" ")[0]: "\n".join(
            line for line in textwrap.dedent(source).splitlines() if not line.endswith(other)
        ).encode()
        for name, source in SOURCES.items()
        if not name.endswith(other)
    }


def outcomes(source, versions=(OLD, NEW), **others):
    """One checker sees all versions, as in a real run, so what it carries over is tested too."""
    sources = {"main": source, **others}
    files = {f"{name}.py": textwrap.dedent(text).encode() for name, text in sources.items()}
    client, checker = Client("client", LocalTree(files), None), Checker(Settings())
    return [checker.judge(client, v, LocalTree(release_files(v))) for v in versions]


def errors(outcome):
    return sorted(f.name for f in outcome.findings if f.severity == "error")
