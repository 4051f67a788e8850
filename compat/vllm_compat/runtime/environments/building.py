"""Build an environment once, and hold it while it is in use."""

import concurrent.futures
import contextlib
import dataclasses
import json
import os
import shutil
import time
from collections.abc import Iterator
from datetime import date
from pathlib import Path

from filelock import FileLock

from vllm_compat.core import cache, progress
from vllm_compat.core.errors import HarnessError, Unsupported
from vllm_compat.core.files import digest, write_atomically
from .. import system, uv
from ..gpus import choose_device
from ..index import settings
from ..index.builds.build import KNOWN, is_folder, release_of
from . import bytecode
from .borrowing import borrow
from .environment import SITE_PACKAGES, Environment, Request, inspect_interpreter
from .lean import CUDA_RUNTIME
from .mirror import mirrored
from .resolve import Resolution, python_request, resolve, resolve_layer, to_install
from .storage import RECORD, Progress, folders, forget_downloads, last_used, make_room, read, stored
from .trimming import trim

# What an environment is for, with the ending of its folder. Each also serves those after it.
# Only the first has whole binaries, and only the last goes without the GPU's libraries.
FULL, REHEARSAL, LEAN = "cuda", "rehearsal", "cpu"
SUFFIXES = {FULL: "", REHEARSAL: "-rehearsal", LEAN: "-cpu"}
UNPACKED_PER_BYTE = 2.4
# While it is trimmed, a binary is there twice.
TRIMMED_PER_BYTE = 0.4
USUAL_DOWNLOAD = 4e9
PROGRESS_SECONDS = 30
BYTECODE_DONORS = 3


@contextlib.contextmanager
def use(request: Request, say: Progress, device: str = "auto") -> Iterator[Environment]:
    system.require_fork()
    if request.python:
        yield inspect_interpreter(request.python)
        return
    folder = folder_for(request, device)
    with contextlib.ExitStack() as held:
        base = None
        if request.base:
            beneath = _folder(request.base, _purpose(folder))
            base = held.enter_context(_hold(request.base, beneath, None, say))
        yield held.enter_context(_hold(request, folder, base, say))


def folder_for(request: Request, device: str) -> Path:
    """Return where the environment lies. A fuller one that is already there serves too.

    `device` may also be `REHEARSAL`, which on a machine with a GPU takes the card's environment.
    """
    wanted = choose_device("auto" if device == REHEARSAL else device)
    if device == REHEARSAL and wanted == LEAN:
        wanted = REHEARSAL
    base = request.base or request
    return _folder(request, next(p for p in SUFFIXES if p == wanted or read(_folder(base, p))))


@contextlib.contextmanager
def _hold(
    request: Request, folder: Path, base: Environment | None, say: Progress
) -> Iterator[Environment]:
    with open(f"{folder}.use", "a") as in_use, contextlib.ExitStack() as held:
        system.lock_shared(in_use)
        with FileLock(f"{folder}.build"):
            environment = read(folder) or _build(request, folder, base, say)
            if is_folder(request.vllm) and not base:
                held.enter_context(mirrored(KNOWN[request.vllm], folder))
        os.utime(folder / RECORD, (time.time(),) * 2)
        if request.vllm in KNOWN:
            labelled = environment.packages | {"vllm": request.vllm}
            environment = dataclasses.replace(environment, packages=labelled)
        yield environment


def _purpose(folder: Path) -> str:
    return next(p for p, suffix in reversed(SUFFIXES.items()) if folder.name.endswith(suffix))


def _folder(request: Request, purpose: str) -> Path:
    if build := KNOWN.get(request.vllm):
        request = dataclasses.replace(request, vllm=build.environment_name)
    day = date.today() if request.resolve == "today" else None
    indexes = settings.configured().urls
    fields = dataclasses.astuple(request)
    key = digest(fields if request.extras else fields[:4], day, indexes)[:8]
    return cache.section("environments") / f"vllm-{request.vllm}-{key}{SUFFIXES[purpose]}"


def _build(request: Request, folder: Path, base: Environment | None, say: Progress) -> Environment:
    added = [f"transformers=={request.transformers}"] if request.transformers else []
    name = " with ".join([f"vLLM {request.vllm}", *added, *request.extras[:1]])
    release = release_of(request.vllm)
    python, is_lean = folder / "bin" / "python", _purpose(folder) == LEAN
    shutil.rmtree(folder, ignore_errors=True)
    try:
        say(f"{name}: resolving its environment")
        interpreter = base.python if base else python_request(release)
        _uv(name, "venv", "--no-project", "--python", interpreter, str(folder))
        if base:
            resolution = resolve_layer(request, release, python, base, is_lean)
        else:
            resolution = resolve(request, release, python, is_lean)
        if resolution.kind == "lowest":
            say(
                f"{name}: the index has no upload times, so this takes the oldest transformers allowed"
            )
        # Side by side, two installs would each download and keep their own copy of torch.
        with contextlib.nullcontext() if base else FileLock(folder.with_name("install.lock")):
            trimmed = _fill(name, request, folder, resolution, say)
        if base:
            _stack(folder, Path(base.python).parents[1])
            trimmed = [package for package in base.trimmed if package not in resolution.pins]
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if extras := uv.avoiding_unbuildable(request.extras, error):
            narrower = dataclasses.replace(request, extras=tuple(extras))
            with contextlib.suppress(Unsupported):  # The first error is then the cause.
                return _build(narrower, folder, base, say)
        raise
    environment = dataclasses.replace(
        inspect_interpreter(str(python)),
        resolution=resolution.kind,
        cutoff=resolution.cutoff,
        later=resolution.later,
        trimmed=trimmed,
    )
    write_atomically(folder / RECORD, json.dumps(dataclasses.asdict(environment)))
    return environment


def _fill(
    name: str, request: Request, folder: Path, resolution: Resolution, say: Progress
) -> list[str]:
    """Put the packages into a new environment, and return those that are trimmed."""
    trims = _purpose(folder) != FULL and not request.base
    borrowed = borrow(folder, resolution.pins) if trims else []
    pins = {package: pin for package, pin in resolution.pins.items() if package not in borrowed}
    rest = dataclasses.replace(resolution, pins=pins)
    per_byte = UNPACKED_PER_BYTE + TRIMMED_PER_BYTE * trims
    needed = _announce_and_check_disk(name, rest, per_byte, folder, say)
    if pins:
        with progress.showing(progress.writing(f"installing {name}", folder, needed)):
            _install(name, request, folder, rest, say)
    trimmed = sorted(borrowed + trim(folder, borrowed)) if trims else []
    # uv may have fetched a borrowed package too, to read its requirements.
    forget_downloads({(package, resolution.pins[package]) for package in trimmed})
    return trimmed


def _stack(layer: Path, base: Path) -> None:
    """Put the base's packages on the layer's path, behind its own."""
    (ours,), (theirs,) = (folder.glob(SITE_PACKAGES) for folder in (layer, base))
    (ours / "base.pth").write_text(f"import site; site.addsitedir({str(theirs)!a})\n")


def _announce_and_check_disk(
    name: str, resolution: Resolution, per_byte: float, folder: Path, say: Progress
) -> float:
    """Return the bytes that the install will take."""
    new = [package for package, _ in resolution.pins.items() - stored()]
    download = float(sum(resolution.sizes[package] for package in new))
    if "torch" in new and not resolution.sizes["torch"]:  # The index gives no sizes.
        download = USUAL_DOWNLOAD
    needed = download * per_byte
    make_room(needed, say)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise HarnessError(
            f"{name} needs about {needed / 1e9:.1f} GB in {cache.root()}, where {free / 1e9:.1f} GB "
            "is free; run `vllm-compat cache prune`, or point VLLM_COMPAT_CACHE at a larger disk."
        )
    say(
        f"{name}: installing {len(resolution.pins)} packages, up to {download / 1e9:.1f} GB to "
        f"download and {needed / 1e9:.1f} GB on disk ({free / 1e9:.0f} GB free)"
    )
    return needed


def _install(
    name: str, request: Request, folder: Path, resolution: Resolution, say: Progress
) -> None:
    donors = (
        [] if request.base else sorted(filter(read, folders()), key=last_used)[-BYTECODE_DONORS:]
    )
    python = str(folder / "bin" / "python")
    command = ["pip", "install", "--python", python, "--no-deps", "--only-binary", "vllm"]
    if request.vllm in KNOWN and not is_folder(request.vllm):
        command += ["--refresh-package", "vllm"]  # Its place may have held another wheel before.
    # NVIDIA's libraries are most of the download and have no Python, so they come while the rest compiles.
    pins: dict[bool, list[str]] = {False: [], True: []}
    for package, version in resolution.pins.items():
        pin = to_install(request.vllm) if package == "vllm" else f"{package}=={version}"
        pins[bool(CUDA_RUNTIME.fullmatch(package))].append(pin)
    started = time.monotonic()

    def wait_for(*tasks: concurrent.futures.Future[None]) -> None:
        while concurrent.futures.wait(tasks, PROGRESS_SECONDS).not_done:
            say(f"{name}: still installing ({time.monotonic() - started:.0f} s)")
        for task in tasks:
            task.result()

    def install(requirements: list[str]) -> None:
        if requirements:
            _uv(name, *command, *requirements)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        wait_for(pool.submit(install, pins[False]))
        wait_for(pool.submit(install, pins[True]), pool.submit(bytecode.prepare, folder, donors))
    say(f"{name}: installed in {time.monotonic() - started:.0f} s")


def _uv(name: str, *arguments: str) -> None:
    result = uv.run(*arguments, settings=settings.configured().uv_environment)
    if result.returncode:
        raise HarnessError(f"Cannot build the environment for {name}: {uv.complaint(result)}")
