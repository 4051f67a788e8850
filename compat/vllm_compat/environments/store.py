"""Build environments once, keep them, and remove them only while nobody uses them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import fcntl
import json
import shutil
import time
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from .. import cache, uv
from ..errors import HarnessError
from ..files import digest, write_atomically
from ..index import http, projects, settings
from .environment import Environment, Request, inspect_interpreter
from .resolve import Resolution, python_request, resolve, resolve_layer

Say = Callable[[str], None]
# Written last, so a folder without it is half built.
RECORD = "environment.json"
UNPACKED_PER_BYTE = 2.4
USUAL_DOWNLOAD = 4e9
PROGRESS_SECONDS = 30


@contextlib.contextmanager
def use(request: Request, say: Say) -> Iterator[Environment]:
    if request.python:
        yield inspect_interpreter(request.python)
        return
    folder = _folder(request)
    beneath = use(request.base, say) if request.base else contextlib.nullcontext()
    with beneath as base, open(f"{folder}.use", "a") as in_use:
        fcntl.flock(in_use, fcntl.LOCK_SH)
        with FileLock(f"{folder}.build"):
            environment = read(folder) or _build(request, folder, base, say)
        (folder / RECORD).touch()
        yield environment


def folders() -> list[Path]:
    """Ours are those with a lock file beside them."""
    locks = (cache.root() / "environments").glob("vllm-*.use")
    return sorted(lock.with_suffix("") for lock in locks if lock.with_suffix("").is_dir())


def read(folder: Path) -> Environment | None:
    try:
        environment = Environment(**json.loads((folder / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    # Its base interpreter may have been removed, or the cache moved.
    is_whole = Path(environment.python).exists() and Path(environment.python).is_relative_to(folder)
    return environment if is_whole else None


def last_used(folder: Path) -> float:
    record = folder / RECORD
    return record.stat().st_mtime if record.exists() else 0


def remove(folder: Path) -> bool:
    """Return False, and remove nothing, if a run is using it."""
    with open(f"{folder}.use", "a") as in_use:
        try:
            fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        (folder / RECORD).unlink(missing_ok=True)
        shutil.rmtree(folder)
    return True


def _folder(request: Request) -> Path:
    day = date.today() if request.resolve == "today" else None
    indexes = [http.without_password(url) for url in settings.configured().urls]
    fields = dataclasses.astuple(request)
    key = digest(fields if request.extras else fields[:4], day, indexes)[:8]
    return cache.section("environments") / f"vllm-{request.vllm}-{key}"


def _build(request: Request, folder: Path, base: Environment | None, say: Say) -> Environment:
    added = [f"transformers=={request.transformers}"] if request.transformers else []
    name = " with ".join([f"vLLM {request.vllm}", *added, *request.extras[:1]])
    release = projects.releases("vllm")[Version(request.vllm)]
    python = folder / "bin" / "python"
    shutil.rmtree(folder, ignore_errors=True)
    try:
        say(f"{name}: resolving its environment")
        interpreter = base.python if base else python_request(release)
        _uv(name, "venv", "--no-project", "--python", interpreter, str(folder))
        if base:
            resolution = resolve_layer(request, release, python, Path(base.python).parents[1])
        else:
            resolution = resolve(request, release, python)
        if resolution.kind == "lowest":
            say(
                f"{name}: the index has no upload times, so this takes the oldest transformers allowed"
            )
        _announce_and_check_disk(name, resolution, folder, say)
        if resolution.pins:
            _install(name, python, resolution, say)
        if base:
            _stack(folder, Path(base.python).parents[1])
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    environment = dataclasses.replace(
        inspect_interpreter(str(python)),
        resolution=resolution.kind,
        cutoff=resolution.cutoff,
        later=resolution.later,
    )
    write_atomically(folder / RECORD, json.dumps(dataclasses.asdict(environment)))
    return environment


def _stack(layer: Path, base: Path) -> None:
    """Put the base's packages on the layer's path, behind its own."""
    (ours,), (theirs,) = (folder.glob("lib/python*/site-packages") for folder in (layer, base))
    (ours / "base.pth").write_text(f"import site; site.addsitedir({str(theirs)!a})\n")


def _announce_and_check_disk(name: str, resolution: Resolution, folder: Path, say: Say) -> None:
    kept = {pin for other in filter(None, map(read, folders())) for pin in other.packages.items()}
    new = [
        package for package, version in resolution.pins.items() if (package, version) not in kept
    ]
    download = float(sum(resolution.sizes[package] for package in new))
    if "torch" in new and not resolution.sizes["torch"]:  # The index gives no sizes.
        download = USUAL_DOWNLOAD
    needed, free = download * UNPACKED_PER_BYTE, shutil.disk_usage(folder).free
    if needed > free:
        raise HarnessError(
            f"{name} needs about {needed / 1e9:.1f} GB in {cache.root()}, where {free / 1e9:.1f} GB "
            "is free; run `vllm-compat cache prune`, or point VLLM_COMPAT_CACHE at a larger disk."
        )
    say(
        f"{name}: installing {len(resolution.pins)} packages, up to {download / 1e9:.1f} GB to "
        f"download and {needed / 1e9:.1f} GB on disk ({free / 1e9:.0f} GB free)"
    )


def _install(name: str, python: Path, resolution: Resolution, say: Say) -> None:
    pins = [f"{package}=={version}" for package, version in resolution.pins.items()]
    arguments = ["pip", "install", "--python", str(python), "--no-deps", "--only-binary", "vllm"]
    started = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        installing = pool.submit(_uv, name, *arguments, *pins)
        while concurrent.futures.wait([installing], PROGRESS_SECONDS).not_done:
            say(f"{name}: still installing ({time.monotonic() - started:.0f} s)")
        installing.result()
    say(f"{name}: installed in {time.monotonic() - started:.0f} s")


def _uv(name: str, *arguments: str) -> None:
    result = uv.run(*arguments, settings=settings.configured().uv_environment)
    if result.returncode:
        raise HarnessError(f"Cannot build the environment for {name}: {uv.complaint(result)}")
