"""Take out of an environment's binaries what is never loaded on a machine without a GPU."""

import contextlib
import importlib.metadata
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from packaging.utils import canonicalize_name

from vllm_compat.core import processes
from .environment import SITE_PACKAGES
from .lean import GPU_ONLY

# Smaller files and sections are left as they are.
MIN_BYTES = 2e6
# A package that changes can no longer be shared through uv's store, so it must be worth that.
MIN_SAVING = 1e7
# The sections that only a card would run.
GPU_CODE = (".nv_fatbin", "__nv_relfatbin", ".cask_resource")
GPU_BINARY = re.compile(r"(nvidia|triton/backends)/(.*\.(so|a|bc)[.\d]*|(.*/)?[^./]+)")
# Run in the environment. It loads torch and vLLM's kernels as fully as this machine can.
PRINT_MAPPED = """
import contextlib, ctypes, importlib, importlib.metadata, torch
for name in ("torchvision", "torchaudio", "torchcodec", "triton.language"):
    with contextlib.suppress(Exception):
        importlib.import_module(name)
# cuDNN ends the process if it lacks the part that knows its version.
with contextlib.suppress(Exception):
    torch.backends.cudnn.version()
with contextlib.suppress(Exception):
    torch.__config__.show()
for file in importlib.metadata.files("vllm") or ():
    if file.suffix == ".so":
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(file.locate()))
print(open("/proc/self/maps").read())
"""


def trim(environment: Path, done: Collection[str]) -> list[str]:
    """Trim all packages but those `done`, and return the ones that changed.

    None does if torch cannot be imported.
    """
    maps = processes.run([environment / "bin/python", "-I", "-c", PRINT_MAPPED], cwd="/")
    if maps.returncode:
        return []
    mapped, changed = set(re.findall(r"/.*", maps.stdout)), set()
    for name, package in packages_in(environment).items():
        large = (f for f in package.files or () if (f.size or 0) > MIN_BYTES)
        for file in () if name in done else large:
            path = Path(str(file.locate()))
            # A rehearsal loads the GPU libraries that torch does not.
            is_optional = GPU_BINARY.fullmatch(str(file)) and not GPU_ONLY.fullmatch(name)
            if is_optional and os.path.realpath(path) not in mapped:
                path.unlink(missing_ok=True)
                changed.add(name)
            elif _make_sparse(path):
                changed.add(name)
    return sorted(changed)


def packages_in(environment: Path) -> dict[str, importlib.metadata.Distribution]:
    """Return what is installed in an environment's own folder, by name."""
    folders = list(map(str, environment.glob(SITE_PACKAGES)))
    found = importlib.metadata.distributions(path=folders)
    return {canonicalize_name(package.name): package for package in found}


def _make_sparse(path: Path) -> bool:
    """Replace a binary by a sparse copy, if that saves enough. Its other links stay whole."""
    holes = sorted(_idle_sections(path))
    if sum(end - start for start, end in holes) < MIN_SAVING:
        return False
    copy, size = path.with_name(f"{path.name}.sparse"), path.stat().st_size
    with path.open("rb") as whole, copy.open("wb") as sparse:
        for start, end in [*holes, (size, size)]:
            sparse.write(whole.read(max(start - whole.tell(), 0)))
            sparse.seek(whole.seek(end))
        sparse.truncate(size)
    shutil.copymode(path, copy)
    copy.replace(path)
    return True


def _idle_sections(path: Path) -> Iterator[tuple[int, int]]:
    """Yield the bounds of a binary's GPU code, and of what no loader maps, such as debug symbols."""
    with contextlib.suppress(ELFError, FileNotFoundError), path.open("rb") as file:
        binary = ELFFile(file)
        for section in binary.iter_sections() if binary["e_type"] == "ET_DYN" else ():
            is_idle = section.name in GPU_CODE or not section["sh_flags"] & SH_FLAGS.SHF_ALLOC
            if is_idle and section["sh_size"] > MIN_BYTES:
                yield section["sh_offset"], section["sh_offset"] + section["sh_size"]
