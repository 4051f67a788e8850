"""Link trimmed packages from other environments, since uv's store no longer has them."""

import contextlib
import os
from pathlib import Path

from .. import system
from .environment import SITE_PACKAGES
from .storage import folders, read
from .trimming import packages_in


def borrow(folder: Path, pins: dict[str, str]) -> list[str]:
    """Give a new environment those of its packages that another has trimmed. Return their names."""
    (ours,), borrowed = folder.glob(SITE_PACKAGES), list[str]()
    for lender in folders():
        theirs = lender / ours.relative_to(folder)
        with open(f"{lender}.use", "a") as in_use:
            system.lock_shared(in_use)
            environment = read(lender)
            # What is loaded depends on torch, and what is installed on Python.
            if not (environment and theirs.is_dir()):
                continue
            if environment.packages.get("torch") != pins.get("torch"):
                continue
            for name, package in packages_in(lender).items():
                # Under one version of vLLM there may be any build.
                is_wanted = name not in (*borrowed, "vllm") and package.version == pins.get(name)
                if is_wanted and name in environment.trimmed:
                    with contextlib.suppress(OSError):  # Without hard links, it is downloaded.
                        _link([str(file) for file in package.files or ()], theirs, ours)
                        borrowed.append(name)
    return borrowed


def _link(names: list[str], theirs: Path, ours: Path) -> None:
    # Commands lie outside the packages' folder, and start the lender's Python.
    for name in (name for name in names if not name.startswith("..")):
        if (theirs / name).exists() and not (ours / name).exists():
            (ours / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(theirs / name, ours / name)
