"""Recognise a build in what a user writes for a version."""

import os
import re
from pathlib import Path

from vllm_compat.core.errors import UsageError
from .build import KNOWN

NIGHTLY = "nightly"
ADDRESS = re.compile(r"https?://", re.IGNORECASE)
COMMIT = re.compile(r"(?=.*[a-f])[0-9a-f]{7,40}|\d{40}", re.IGNORECASE)
# A folder that is called like one of these is named with a slash.
NOT_A_PATH = re.compile(r"[<>=!~]|v?\d+\.[\w.*+]*$|(latest|minors|all|declared|nightly)$", re.I)


def names_build(spec: str) -> bool:
    """Return whether `spec` is meant as a build. A path is one only after `located`."""
    is_remote = ADDRESS.match(spec) or COMMIT.fullmatch(spec) or spec.lower() == NIGHTLY
    return bool(spec in KNOWN or is_remote or os.path.isabs(spec))


def located(spec: str, folder: Path = Path()) -> str:
    """Return `spec` as an absolute path if it is a path, which is taken from `folder`."""
    if ADDRESS.match(spec) or (NOT_A_PATH.match(spec) and not spec.startswith("~/")):
        return spec
    path = folder / os.path.expanduser(spec)
    is_path = "/" in spec or os.sep in spec or spec.endswith(".whl") or os.path.isdir(path)
    return os.path.abspath(path) if is_path else spec


def find_build(spec: str) -> str | None:
    """Return the label of the build that `spec` names, or None if it is meant as a release."""
    if not names_build(spec := located(spec.strip())):
        return None
    if spec in KNOWN:
        return spec
    # Here, since most runs name no build.
    from . import source_folder, wheel_builds

    if os.path.isdir(spec) and os.path.isabs(spec):
        build = source_folder.read(Path(spec))
    elif ADDRESS.match(spec) or os.path.isabs(spec):
        build = wheel_builds.of_wheel(spec)
    elif spec.lower() == NIGHTLY or len(spec) == 40:
        build = wheel_builds.of_main_branch(spec.lower())
    else:
        raise UsageError(f"A commit of vLLM is named by all 40 characters, not by {spec!r}.")
    return KNOWN.setdefault(build.label, build).label
