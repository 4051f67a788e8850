"""A few libraries in a folder of their own, which a worker puts ahead of its environment's."""

import json
import os
import re
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

from vllm_compat.core import cache
from vllm_compat.core.errors import HarnessError
from vllm_compat.core.files import building, digest
from .. import uv
from ..index import settings
from .environment import Environment, inspect_interpreter

PINS_FILE = "pins.json"
# These stay the environment's: torch is gigabytes, and was built against that numpy.
SHARED = ("torch", "numpy")


@dataclass(frozen=True)
class Overlay:
    folder: Path
    pins: tuple[str, ...]


def bare_environment() -> Environment:
    """Return this Python without any package, to put an overlay on."""
    folder = cache.section("sources") / f"bare-{digest(os.path.realpath(sys.executable))}"
    with building(folder) as partial:
        if partial:
            venv.create(partial, symlinks=True)
    return inspect_interpreter(str(folder / "bin" / "python"), needs_vllm=False)


def build_overlay(
    environment: Environment, wanted: list[str], cutoff: str | None, is_large: bool = False
) -> Overlay:
    """Install what `wanted` needs and the environment lacks. The environment is not touched.

    A package of `SHARED` is resolved only if `wanted` names it. `is_large` is for a tool
    with many dependencies: some have no wheel, and few of their modules are ever imported.
    """
    key = digest(environment.python_version, environment.packages, wanted, cutoff)
    folder = cache.section("sources") / f"overlay-{key}"
    with building(folder) as partial:
        if partial:
            pins = _install(environment, wanted, cutoff, is_large, partial)
            (partial / PINS_FILE).write_text(json.dumps(pins))
    return Overlay(folder, tuple(json.loads((folder / PINS_FILE).read_bytes())))


def _install(
    environment: Environment, wanted: list[str], cutoff: str | None, is_large: bool, folder: Path
) -> list[str]:
    kinds = () if is_large else ("--only-binary", ":all:")
    options = ["--python", environment.python, "--no-deps", "--target", str(folder), *kinds]
    try:
        if pins := _resolve(environment, wanted, cutoff, kinds):
            _uv(wanted, "install", *options, *["--compile-bytecode"] * (not is_large), *pins)
    except HarnessError as error:
        if narrower := uv.avoiding_unbuildable(wanted, error):
            return _install(environment, narrower, cutoff, is_large, folder)
        raise
    return pins


def _resolve(
    environment: Environment, wanted: list[str], cutoff: str | None, kinds: tuple[str, ...]
) -> list[str]:
    installed = {f"{name}=={version}" for name, version in environment.packages.items()}
    with tempfile.TemporaryDirectory() as scratch:
        listing, overrides = Path(scratch, "pins.txt"), Path(scratch, "overrides.txt")
        # uv keeps the pins of the file that is already there, wherever it can.
        listing.write_text("\n".join(installed))
        shared = [name for name in SHARED if name not in wanted]
        overrides.write_text("".join(f"{name}; sys_platform == 'never'\n" for name in shared))
        options = ["--python", environment.python, "--overrides", overrides.as_uri(), *kinds]
        options += ["--exclude-newer", cutoff] if cutoff else []
        _uv(wanted, "compile", "-", "-o", str(listing), *options, stdin="\n".join(wanted))
        pins = re.findall(r"(?m)^[\w.-]+==\S+", listing.read_text(encoding="utf-8"))
    return sorted(set(pins) - installed)


def _uv(wanted: list[str], *arguments: str, stdin: str = "") -> None:
    variables = settings.configured().uv_environment
    result = uv.run("pip", *arguments, stdin=stdin, settings=variables)
    if result.returncode:
        raise HarnessError(f"Cannot install {' with '.join(wanted)}: {uv.complaint(result)}")
