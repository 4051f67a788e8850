"""The clients that we know how to drive: ours, and those that other packages add."""

import functools
import importlib.metadata
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from vllm_compat.core import cache
from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import read_text
from .clients import ASYNC_ENGINE

ENTRY_POINTS = "vllm_compat.clients"
BUILT_IN = {"ms-swift": "ms_swift", "llamafactory": "llamafactory", "openai": "openai_server"}


@dataclass(frozen=True)
class Driver:
    distribution: str
    file: Path

    @functools.cached_property
    def source(self) -> str:
        return read_text(self.file, "client driver")

    @property
    def package(self) -> str:
        """The client's import name."""
        named = re.search(r"""(?m)^PACKAGE = ["'](\w+)["']""", self.source)
        return named[1] if named else self.distribution.replace("-", "_")

    @property
    def is_route(self) -> bool:
        """Whether it is one of vLLM's own ways in, with no client code to blame or to read."""
        return self.distribution in ("openai", ASYNC_ENGINE)


def async_engine() -> Driver:
    return _built_in(ASYNC_ENGINE, "async_engine")


@functools.cache
def drivers() -> dict[str, Driver]:
    """Return the drivers by the name of their client's distribution."""
    found = {name: _built_in(name, module) for name, module in BUILT_IN.items()}
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            spec = importlib.util.find_spec(entry.module)
        except ImportError:
            spec = None
        if spec is None or spec.origin is None:
            raise UsageError(f"The {ENTRY_POINTS} entry point {entry.name!r} names no module.")
        name = canonicalize_name(entry.name)
        found[name] = Driver(name, Path(spec.origin))
    return found


def _built_in(distribution: str, module: str) -> Driver:
    return Driver(distribution, cache.worker_folder() / "drivers" / f"{module}.py")
