"""A few libraries in a folder of their own, which a worker puts ahead of its environment's."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from vllm_compat.core import cache
from vllm_compat.core.errors import HarnessError
from vllm_compat.core.files import building, digest
from .. import uv
from ..index import settings
from .environment import Environment

PINS_FILE = "pins.json"
# Never in an overlay: torch is gigabytes, and was built against the environment's numpy.
SHARED = ("torch", "numpy")


@dataclass(frozen=True)
class Overlay:
    folder: Path
    pins: tuple[str, ...]


def build_overlay(environment: Environment, wanted: list[str], cutoff: str | None) -> Overlay:
    """Install what `wanted` needs and the environment lacks. The environment is not touched."""
    key = digest(environment.python_version, environment.packages, wanted, cutoff)
    folder = cache.section("sources") / f"overlay-{key}"
    with building(folder) as partial:
        if partial:
            pins = _resolve(environment, wanted, cutoff)
            if pins:
                target = ("--target", str(partial), "--compile-bytecode")
                _uv(wanted, "install", "--python", environment.python, "--no-deps", *target, *pins)
            (partial / PINS_FILE).write_text(json.dumps(pins))
    return Overlay(folder, tuple(json.loads((folder / PINS_FILE).read_bytes())))


def _resolve(environment: Environment, wanted: list[str], cutoff: str | None) -> list[str]:
    installed = {f"{name}=={version}" for name, version in environment.packages.items()}
    with tempfile.TemporaryDirectory() as scratch:
        listing, overrides = Path(scratch, "pins.txt"), Path(scratch, "overrides.txt")
        # uv keeps the pins of the file that is already there, wherever it can.
        listing.write_text("\n".join(installed))
        overrides.write_text("".join(f"{name}; sys_platform == 'never'\n" for name in SHARED))
        options = ["--python", environment.python, "--overrides", overrides.as_uri()]
        options += ["--exclude-newer", cutoff] if cutoff else []
        _uv(wanted, "compile", "-", "-o", str(listing), *options, stdin="\n".join(wanted))
        pins = re.findall(r"(?m)^[\w.-]+==\S+", listing.read_text(encoding="utf-8"))
    return sorted(set(pins) - installed)


def _uv(wanted: list[str], *arguments: str, stdin: str = "") -> None:
    variables = settings.configured().uv_environment
    result = uv.run("pip", *arguments, "--only-binary", ":all:", stdin=stdin, settings=variables)
    if result.returncode:
        raise HarnessError(f"Cannot install {' with '.join(wanted)}: {uv.complaint(result)}")
