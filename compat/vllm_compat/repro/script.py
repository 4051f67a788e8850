"""The parts that every reproduction shares. Users' text enters only as literals and comments."""

from __future__ import annotations

import ast
import functools
import json
import pprint
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import cache
from ..crash import Crash
from ..environments.environment import ABANDONED, NEVER_INSTALL, Environment
from ..results import Finding, Outcome
from ..workers import SETTINGS

STAND_INS = "cpu_standins"
STAND_IN_MODULES = ("hooks", "layers", "attention", "install")
STANDARD_MODULES = (
    "functools",
    "inspect",
    "json",
    "os",
    "runpy",
    "shutil",
    "sys",
    "tempfile",
    "traceback",
    "types",
)
LIBRARIES = ("huggingface_hub", "tokenizers", "torch", "transformers", "vllm")
WITHOUT_GPU = f"""\
if not torch.cuda.is_available():
    import {STAND_INS}  # Beside this file: lets the official wheel run on a CPU.
"""
EMPTY_ABANDONED = f"""\
sys.modules["{ABANDONED}.airports"] = types.SimpleNamespace(AIRPORT_LIST=[])  # No longer installable.
"""
END_WITH_ROOT_CAUSE = """\
except Exception as error:
    traceback.print_exc()
    while cause := error.__cause__ or (not str(error) and error.__context__):
        error = cause
    sys.exit("".join(traceback.format_exception_only(type(error), error)).strip())
"""


@dataclass
class Script:
    pins: list[str]  # The lines of its PEP 723 block.
    body: str
    wants_abandoned: bool = False
    # Files that it needs beside it, by name: the user's tokenizer or code, when they matter.
    copies: dict[str, Path] = field(default_factory=dict)
    # Whether it starts vLLM through a client, which must then be the one to import it.
    starts_vllm: bool = False

    @classmethod
    def in_environment(cls, environment: Environment, *parts: str) -> Script:
        body = "\n".join(part for part in parts if part)
        return cls(pins_of(environment), body, environment.wants_abandoned)

    def attach(self, finding: Finding, outcome: Outcome) -> None:
        title = f"{finding.code}: {finding.message}"
        finding.repro = self.write(f"repro/{finding.id}/repro.py", title, outcome)

    def write(self, path: str, title: str, outcome: Outcome) -> str:
        folder = path.rpartition("/")[0]
        outcome.files[path] = self.text(title)
        if self._uses("vllm") or self.starts_vllm:
            outcome.files[f"{folder}/{STAND_INS}.py"] = stand_ins_file()
        outcome.copies.update({f"{folder}/{name}": str(file) for name, file in self.copies.items()})
        return path

    def text(self, title: str) -> str:
        libraries = [name for name in LIBRARIES if self._uses(name)]
        setup = f"os.environ.update({literal(SETTINGS)})\n" if libraries or self.starts_vllm else ""
        if "vllm" in libraries or self.starts_vllm:
            setup += EMPTY_ABANDONED if self.wants_abandoned else ""
            setup += f"import torch\n{WITHOUT_GPU}"
            libraries = [name for name in libraries if name != "torch"]
        setup += f"import {', '.join(libraries)}\n" if libraries else ""
        standard = [name for name in STANDARD_MODULES if self._uses(name) or f"{name}." in setup]
        imports = f"import {', '.join(standard)}\n" if standard else ""
        imports += "from pathlib import Path\n" if self._uses("Path") else ""
        # The bar keeps any wrapped line from reading as a PEP 723 fence.
        comment = textwrap.wrap("".join(c if c.isprintable() else " " for c in title), 96)
        header = ["/// script", *self.pins, "///", "", *(f"| {line}" for line in comment)]
        return (
            "".join(f"# {line}".rstrip() + "\n" for line in header)
            + f"{imports}{setup}\n{self.body}"
        )

    def _uses(self, name: str) -> bool:
        return name in self._names

    @functools.cached_property
    def _names(self) -> set[str]:
        return {node.id for node in ast.walk(ast.parse(self.body)) if isinstance(node, ast.Name)}


def pins_of(environment: Environment) -> list[str]:
    packages = environment.packages
    names = dict.fromkeys([*environment.pins, *environment.later])
    requirements = [f"{name}=={packages[name].partition('+')[0]}" for name in names]
    requirements += [f"setuptools=={packages['setuptools']}"] if "setuptools" in packages else []
    minor = environment.python_version.rpartition(".")[0]
    lines = [f'requires-python = "=={minor}.*"', f"dependencies = {json.dumps(requirements)}"]
    lines += ["[tool.uv]", f"override-dependencies = {json.dumps([NEVER_INSTALL])}"]
    if environment.cutoff:
        lines.append(f'exclude-newer = "{environment.cutoff}"')
        if environment.later:
            exempt = ", ".join(f"{json.dumps(name)} = false" for name in environment.later)
            lines.append(f"exclude-newer-package = {{ {exempt} }}")
    return lines


def literal(value: Any) -> str:
    """Python source for plain data, filled to the line rather than one item a line."""
    if isinstance(value, float) and repr(value) in ("inf", "-inf", "nan"):
        return f'float("{value}")'
    if isinstance(value, dict):
        return _filled("{", [f"{key!r}: {literal(item)}" for key, item in value.items()], "}")
    if isinstance(value, list):
        return _filled("[", [literal(item) for item in value], "]")
    text = pprint.pformat(value, width=96)
    return text.replace("\n", "\n   ")


def _filled(opening: str, items: list[str], closing: str) -> str:
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) > 90:
            lines.append("")
        lines[-1] += f"{item}, "
    return opening + "\n    ".join(line.rstrip() for line in lines).rstrip(",") + closing


def ending_in(crash: Crash | None, code: str) -> str:
    """Make the script end as the finding says, whatever wrapped or swallowed the error."""
    if crash and crash.ending == "timeout":
        seconds = re.findall(r"[\d.]+", crash.message)[0]
        return (
            f"import faulthandler\nfaulthandler.dump_traceback_later({seconds}, exit=True)\n{code}"
        )
    if crash and crash.wrapped:
        return f"try:\n{textwrap.indent(code, '    ')}{END_WITH_ROOT_CAUSE}"
    return code


@functools.cache
def worker_function(module: str, name: str) -> str:
    """The worker's own source for a step, so that the script does exactly what the check did."""
    source = (cache.worker_folder() / f"{module}.py").read_text(encoding="utf-8")
    node = next(
        n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef) and n.name == name
    )
    body = source.splitlines()[node.body[0].lineno - 1 : node.end_lineno]
    body = [
        re.sub(r": Any\b| -> [\w.]+(?=:$)", "", line) if "def " in line else line for line in body
    ]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return "\n".join([f"def {name}({ast.unparse(node.args)}):", *body, ""])


def worker_module(module: str) -> str:
    source = (cache.worker_folder() / f"{module}.py").read_text(encoding="utf-8")
    return source.partition("from __future__ import annotations\n")[2].lstrip()


@functools.cache
def stand_ins_file() -> str:
    sources = [
        (cache.worker_folder() / "standins" / f"{name}.py").read_text(encoding="utf-8")
        for name in STAND_IN_MODULES
    ]
    own_imports = re.compile(r"^from (__future__|\.\w+) import (\([^)]*\)|.*)\n", re.MULTILINE)
    return (
        '"""Plain PyTorch for compiled kernels, so an official vLLM wheel runs without a GPU."""\n\n'
        "from __future__ import annotations\n\n"
        + "\n\n".join(own_imports.sub("", source) for source in sources)
        + "\n\ninstall()\n"
    )
