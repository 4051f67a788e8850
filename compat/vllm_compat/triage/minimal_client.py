"""Restate a failing use of vLLM as a client of a few lines, for the signature check to read.

Only identifiers get from the report into it, and only names that vLLM's source defines are
called. This serves where the caller is the reporter's own script, or is not published.
"""

import keyword
import re
from dataclasses import dataclass

from . import sources
from .matching import CARRIERS
from .reading.frames import Frame
from .reading.misfits import Misfit, misfit_of
from .reading.tracebacks import Failure

HEADER = "# The use of vLLM that fails in the report.\n"
CALLED = re.compile(r"\b([A-Z]\w*)\(", re.ASCII)
# A decorator, or a constructor, may hand its keywords on.
MAX_FORWARDING = 3
FIRST_ENGINE = re.compile(r"vllm/(?:engine|worker)/")


@dataclass(frozen=True)
class MinimalClient:
    source: str
    is_exact: bool  # It is surely vLLM's, and not a namesake in another library.
    needs_first_engine: bool = False


def for_failure(failure: Failure, release: str) -> MinimalClient | None:
    """Return the client, or None where the failure is no misfit in a use of vLLM."""
    misfit = misfit_of(failure.error)
    if misfit is None or not all(map(_is_name, [*misfit.owner.split("."), misfit.name])):
        return None
    frames = [frame for frame in failure.frames if frame.package not in CARRIERS]
    outside = [i for i, frame in enumerate(frames) if frame.package != "vllm"]
    inside = frames[outside[-1] + 1 :] if outside else frames
    if inside and not _only_pass_on(inside, misfit):
        return None  # vLLM's own use of itself.
    owner, name = misfit.owner, misfit.name
    if misfit.is_in_vllm and misfit.kind in ("import", "module", "attribute"):
        lines = {
            "import": f"from {owner} import {name}",
            "module": f"import {owner}",
            "attribute": f"import {owner}\n\n{owner}.{name}",
        }
        is_about_part = misfit.kind != "module" or "." in owner
        return MinimalClient(f"{HEADER}{lines[misfit.kind]}\n", True) if is_about_part else None
    code = frames[outside[-1]].code if outside else failure.code
    return _for_class(misfit, code, release, is_forwarded=bool(inside))


def _is_name(word: str) -> bool:
    return not word or (word.isidentifier() and not keyword.iskeyword(word))


def _only_pass_on(frames: list[Frame], misfit: Misfit) -> bool:
    if misfit.kind == "keyword":
        is_spelt = any(misfit.name in frame.code for frame in frames)
        pass_on = all(frame.function.strip("_") == "init" or "**" in frame.code for frame in frames)
        return len(frames) <= MAX_FORWARDING and pass_on and not is_spelt
    return all(frame.function == "__getattr__" for frame in frames)


def _for_class(misfit: Misfit, code: str, release: str, is_forwarded: bool) -> MinimalClient | None:
    cls, _, method = misfit.owner.partition(".")
    is_constructor = (method or cls).strip("_") in ("init", "")
    called = []
    if misfit.kind == "keyword" and is_constructor:
        called = CALLED.findall(code)[-1:]
        cls = (called if called and (is_forwarded or not method) else [cls])[0]
        # Without the line, the error's form still tells msgspec's class from a dataclass.
        cls = {"": "SamplingParams", "init": "EngineArgs"}.get(cls.strip("_"), cls)
    if not cls or "." in method or not (module := _module_of(cls, release)):
        return None
    if misfit.kind == "keyword" and is_constructor:
        use = f"\n\ndef use(more):\n    {cls}({misfit.name}=None, **more)"
    elif misfit.kind == "keyword" and method:
        use = f"\n\ndef use(given: {cls}, more):\n    given.{method}({misfit.name}=None, **more)"
    elif misfit.kind == "field":
        use = f"\n\ndef use(given: {cls}):\n    return given.{misfit.name}"
    elif misfit.kind == "attribute":
        use = f"\n{cls}.{misfit.name}"
    else:
        return None
    # An error that names no owner is msgspec's, so a match shows that the class is of that kind.
    is_exact = is_forwarded or bool(called and not misfit.owner) or f"vllm.{cls}" in code
    # Code that was written for the first engine asks the second for what only the first has.
    having = (
        sources.files_with("vllm", release, f"self.{misfit.name} =")
        if misfit.kind == "field"
        else ()
    )
    is_first_engines = module.startswith("vllm.v1.") and any(map(FIRST_ENGINE.match, having))
    source = f"{HEADER}from {module} import {cls}\n{use}\n"
    return MinimalClient(source, is_exact or is_first_engines, is_first_engines)


def _module_of(cls: str, release: str) -> str | None:
    is_public = f'"{cls}"' in sources.text("vllm", release, "vllm/__init__.py")
    files = sources.files_defining("vllm", release, cls)
    # Where both engines have the class, the second is the default.
    second = [file for file in files if file.startswith("vllm/v1/")]
    is_default = 'VLLM_USE_V1", "1"' in sources.text("vllm", release, "vllm/envs.py")
    if files[1:] and second and is_default:
        files = second
    elif is_public:
        return "vllm"
    if len(files) != 1:
        return None
    return files[0].removesuffix(".py").removesuffix("/__init__").replace("/", ".")
