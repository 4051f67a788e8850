"""Remove from a CPU environment the GPU binaries that nothing there loads."""

import json
from pathlib import Path

from packaging.utils import canonicalize_name

from vllm_compat.core import processes

# Run in the environment. It loads torch and vLLM's kernels as fully as this machine can, and lists
# by package the large binaries that are still not mapped.
LIST_UNLOADED = r"""
import contextlib, ctypes, importlib, importlib.metadata, json, os, re, torch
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
mapped = {line.split(None, 5)[-1].strip() for line in open("/proc/self/maps")}
binary = re.compile(r"(nvidia|triton/backends|vllm)/(.*\.(so|a|bc)[.\d]*|(.*/)?[^./]+)")
unloaded = {}
for package in importlib.metadata.distributions():
    for file in package.files or ():
        path = os.path.realpath(file.locate()) if binary.fullmatch(str(file)) else None
        if path and (file.size or 0) > 2e6 and path not in mapped:
            unloaded.setdefault(package.metadata["Name"], []).append(str(file.locate()))
print(json.dumps(unloaded))
"""


def remove_unloaded(python: Path) -> list[str]:
    """Return the packages that lost files. None does if torch cannot be imported."""
    listed = processes.run([python, "-I", "-c", LIST_UNLOADED], cwd="/")
    unloaded = {} if listed.returncode else json.loads(listed.stdout.splitlines()[-1])
    for paths in unloaded.values():
        for path in paths:
            Path(path).unlink(missing_ok=True)
    return sorted(map(canonicalize_name, unloaded))
