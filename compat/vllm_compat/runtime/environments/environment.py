"""What an environment holds, as its own interpreter reports it."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import missing_path

# The packages whose versions decide verdicts most often.
KEY_PACKAGES = ("vllm", "transformers", "tokenizers", "torch", "jinja2")
# Its old releases are gone, and the name now holds an unrelated upload. Never install it.
ABANDONED = "pyairports"
NEVER_INSTALL = f"{ABANDONED}; sys_platform == 'never'"

LIST_PACKAGES = """
import importlib.metadata, json, platform
found = [d for d in importlib.metadata.distributions() if d.metadata["Name"]][::-1]
print(json.dumps({
    "python": platform.python_version(),
    "packages": {d.metadata["Name"]: d.version for d in found},
    "requires": [r for d in found for r in d.requires or ()],
}))
"""
# Where an environment has its packages, as a pattern under its folder.
SITE_PACKAGES = "lib/python*/site-packages"


@dataclass(frozen=True)
class Request:
    """What a cell asks for. With `python`, nothing is resolved or installed."""

    vllm: str
    transformers: str | None = None
    resolve: str = "release"
    python: str | None = None
    # Requirements to install beside the release, such as a client.
    extras: tuple[str, ...] = ()
    # When the extras were published, if that is known.
    extras_date: str | None = None

    @property
    def is_stock(self) -> bool:
        """Whether the pins are ours, so that a broken environment is our trouble."""
        return self.python is not None or self == Request(self.vllm)

    @property
    def without_client(self) -> Request:
        return replace(self, extras=(), extras_date=None)

    @property
    def base(self) -> Request | None:
        """The environment over which this one is a thin layer."""
        is_layer = self.python is None and (self.transformers or self.extras)
        return Request(self.vllm, resolve=self.resolve) if is_layer else None


@dataclass(frozen=True)
class Environment:
    python: str
    python_version: str
    packages: dict[str, str]
    wants_abandoned: bool
    resolution: str = "existing"  # Or "release", "lowest" or "today".
    cutoff: str | None = None
    # Packages that a pin moved past the cutoff.
    later: list[str] = field(default_factory=list)
    # Packages whose binaries were trimmed, and which the store of downloads therefore lacks.
    trimmed: list[str] = field(default_factory=list)

    @property
    def pins(self) -> dict[str, str]:
        return {name: self.packages[name] for name in KEY_PACKAGES if name in self.packages}

    @property
    def identity(self) -> tuple[object, ...]:
        """A value that is equal for environments with the same contents, wherever they lie."""
        return self.python_version, self.packages, self.resolution, self.cutoff, self.later

    @property
    def has_users_pins(self) -> bool:
        return self.resolution == "today" or bool(self.later)

    def as_json(self) -> dict[str, Any]:
        return {
            "vllm": self.packages["vllm"],
            "python": self.python,
            "python_version": self.python_version,
            "resolution": self.resolution,
            "cutoff": self.cutoff,
            "packages": self.packages,
        }


def inspect_interpreter(python: str, needs_vllm: bool = True) -> Environment:
    # Not resolved: following a virtual environment's symlink would leave it.
    found = shutil.which(os.path.expanduser(python))
    if found is None:
        if os.path.exists(python):
            raise UsageError(f"{python!r} is not a Python interpreter.")
        raise missing_path("interpreter", Path(python))
    executable = os.path.abspath(found)
    try:
        command = [executable, "-c", LIST_PACKAGES]
        ran = subprocess.run(command, capture_output=True, check=True, cwd="/", timeout=120)
        report = json.loads(ran.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        raise UsageError(f"{python!r} is not a working Python 3.9 or newer.") from None
    packages = {str(canonicalize_name(n)): version for n, version in report["packages"].items()}
    if needs_vllm and "vllm" not in packages:
        raise UsageError(
            f"vLLM is not installed for {python!r}; install it, or leave out --python."
        )
    wants_abandoned = any(name.startswith(ABANDONED) for name in report["requires"])
    return Environment(
        executable, report["python"], dict(sorted(packages.items())), wants_abandoned
    )
