"""Write a reproduction from the calls that a check made.

Users' text enters a script only as literals and comments. What a script needs of the worker's code
is packed at its end, so that it runs the same functions as the check did.
"""

from __future__ import annotations

import json
import pprint
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_compat.core.crash import Crash
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.inputs.models import Model
from vllm_compat.runtime.environments.environment import NEVER_INSTALL, Environment
from vllm_compat.runtime.index.builds.build import requirement
from vllm_compat_worker.protocol import Call, Card, Kept
from . import packing
from .worker_source import Tools, definitions_of, free_names, of_probe

LIBRARIES = ("tokenizers", "transformers", "vllm")
TOOLS = "check_tools"
LINE = 110
MAX_SHOWN_FILE = 4000


class Name(str):
    """Source code that `literal` and `repr` write as it is."""

    __repr__ = str.__str__


@dataclass
class Script:
    pins: list[str]  # The lines of its PEP 723 block.
    body: str = ""
    # Files that it needs beside it, by name: the user's tokenizer or code, when they matter.
    copies: dict[str, Path] = field(default_factory=dict)
    # Those that it carries within itself, and finds under `PACKED`.
    texts: dict[str, str] = field(default_factory=dict)
    # Those that the user is to keep, such as a fix's template. They are written beside it.
    products: dict[str, str] = field(default_factory=dict)
    # Whether it starts vLLM through a client, which must then be the one to import it.
    starts_vllm: bool = False
    # Whether it has all the definitions that it uses, and not only those that it shows.
    stands_alone: bool = False
    # What the script calls the folders that the check used.
    places: dict[Path, str] = field(default_factory=dict)
    # The card that it describes to vLLM, in place of using the machine's own device.
    card: Card | None = None
    _shown: dict[str, str] = field(default_factory=dict)

    @classmethod
    def in_environment(cls, environment: Environment) -> Script:
        return cls(pins_of(environment))

    def add(self, *lines: str, ending_in: Crash | None = None) -> Script:
        """Append code. With `ending_in`, it ends with that error whatever has wrapped it."""
        code = "".join(f"{line}\n" for line in lines if line)
        if ending_in and ending_in.seconds:
            code = f"faulthandler.dump_traceback_later({ending_in.seconds:g}, exit=True)\n{code}"
        elif ending_in and ending_in.wrapped:
            code = f"with showing_root_cause():\n{indent(code)}"
        self.body += code
        return self

    def call(self, call: Call[Any], *, show: bool = False, via: str = "", **names: str) -> str:
        """Return the source of a call that the check made.

        `names` are variables to pass in place of the recorded arguments. With `show`, the script
        has the probe's own source. `via` is a function that makes the call in another process.
        """
        if show:
            self._shown[call.function] = of_probe(call)
        words, is_positional = [call.function] if via else [], True
        for name, value in call.arguments.items():
            text = names.get(name) or literal(self.named(value))
            is_positional = is_positional and text == name
            words.append(text if is_positional else f"{name}={text}")
        source = _filled(f"{via or call.function}(", words, ")")
        return f"{call.keeps.name} = {source}" if call.keeps else source

    def edits(self, contents: dict[str, Any]) -> str:
        """Return code for the new contents of files, by name. Long ones are packed."""
        shown = dict(contents)
        for name, content in contents.items():
            text = content if isinstance(content, str) else json.dumps(content, indent=2)
            if len(text) > MAX_SHOWN_FILE:
                self.texts[f"changed/{name}"] = text
                shown[name] = Name(f"(PACKED / {f'changed/{name}'!r}).read_text('utf-8')")
        return literal(shown)

    def named(self, value: Any) -> Any:
        """Return `value` with the script's names for folders and kept objects."""
        if isinstance(value, dict):
            return {key: self.named(item) for key, item in value.items()}
        if isinstance(value, Kept):
            return Name(value.name)
        return Name(self.places[value]) if isinstance(value, Path) else value

    def attach(self, finding: Finding, outcome: Outcome) -> None:
        title = f"{finding.code}: {finding.message}"
        finding.repro = self.write(f"repro/{finding.id}", "repro", title, outcome)

    def write(self, folder: str, name: str, title: str, outcome: Outcome) -> str:
        """Add the script, and all that it needs, to the outcome's files. Return its path."""
        code = "\n".join([*self._shown.values(), self.body])
        if self.stands_alone:
            code = "".join(definitions_of(free_names(code)).values()) + code
        free = free_names(code)
        tools = Tools(free, self.starts_vllm or "vllm" in free, self.card)
        carried = {path: text.encode("utf-8", "replace") for path, text in self.texts.items()}
        if tools.source:
            carried[f"{TOOLS}.py"] = tools.source.encode()
            carried.update({path: file.read_bytes() for path, file in tools.files.items()})
        opening = "BESIDE = Path(__file__).parent" * ("BESIDE" in free)
        opening += packing.UNPACKING * bool(carried)
        free |= free_names(opening)
        imports = []
        if standard := sorted(free & sys.stdlib_module_names):
            imports.append(f"import {', '.join(standard)}")
        imports += ["from pathlib import Path"] * ("Path" in free) + [opening] * bool(opening)
        if tools.names:
            imports.append(_filled(f"from {TOOLS} import (", tools.names, ")"))
        elif tools.source:
            imports.append(f"import {TOOLS}")
        if libraries := [module for module in LIBRARIES if module in free]:
            imports.append(f"import {', '.join(libraries)}")
        # The bar keeps any wrapped line from reading as a PEP 723 fence.
        comment = textwrap.wrap("".join(c if c.isprintable() else " " for c in title), LINE)
        header = ["/// script", *self.pins, "///", "", *(f"| {line}" for line in comment)]
        lines = [*(f"# {line}".rstrip() for line in header), *imports, "", code]
        outcome.files[f"{folder}/{name}.py"] = "\n".join(lines) + packing.packed(carried)
        outcome.files.update({f"{folder}/{path}": text for path, text in self.products.items()})
        for path, file in self.copies.items():
            outcome.copies[f"{folder}/{path}"] = str(file)
        return f"{folder}/{name}.py"


def indent(code: str) -> str:
    return textwrap.indent(code, "    ")


def assertion(condition: str, error: str) -> str:
    """Return an `assert` that ends the script with the line `error` if `condition` is false."""
    return f"assert {condition}, {error.removeprefix('AssertionError: ')!r}"


def pins_of(environment: Environment) -> list[str]:
    packages = environment.packages
    names = dict.fromkeys([*environment.pins, *environment.later])
    requirements = [requirement(packages["vllm"])] if "vllm" in names else []
    requirements += [f"{n}=={packages[n].partition('+')[0]}" for n in names if n != "vllm"]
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
    """Return Python source for plain data, filled to the line rather than one item a line."""
    if isinstance(value, Name):
        return value
    if isinstance(value, float) and repr(value) in ("inf", "-inf", "nan"):
        return f'float("{value}")'
    if isinstance(value, dict):
        return _filled("{", [f"{key!r}: {literal(item)}" for key, item in value.items()], "}")
    if isinstance(value, list):
        return _filled("[", [literal(item) for item in value], "]")
    if isinstance(value, str) and len(value) > 100 * MAX_SHOWN_FILE:  # Wrapping it takes seconds.
        return repr(value)
    text = pprint.pformat(value, width=LINE)
    return text.replace("\n", "\n   ")


def _filled(opening: str, items: list[str], closing: str) -> str:
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) > LINE:
            lines.append("")
        lines[-1] += f"{item}, "
    return opening + "\n    ".join(line.rstrip() for line in lines).rstrip(",") + closing


def folder_code(model: Model, with_weights: bool) -> str:
    """Return a Python expression for the model's folder, which downloads a model of the hub."""
    if model.on_hub and model.snapshot:
        return f"from_hub({model.source!r}, {literal(model.snapshot.files(with_weights))})"
    return f"Path({str(model.folder)!r})"
