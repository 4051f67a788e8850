"""Find in the table what a user's word stands for: a name, or a model's architecture."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from vllm_compat.core.errors import UsageError, nearest
from vllm_compat.core.files import missing_path, read_json_object
from .records import ARCHITECTURE, FLAG, KINDS, REPLY_FIELD, REQUEST_FIELD, Table

MAX_NAME = 1000


@dataclass(frozen=True)
class Match:
    kind: str
    name: str
    model: str | None = None  # The folder or hub id that has this architecture.
    adapter: str | None = None
    is_negated: bool = False  # Whether the flag was asked for as `--no-...`.


def every(table: Table) -> list[Match]:
    """Return every name in the table, with the converted classifiers, which no registry has."""
    ran = {name for run in table.runs.values() for name in run.verdicts}
    names = {**table.names, ARCHITECTURE: ran | table.names[ARCHITECTURE].keys()}
    return [
        Match(kind, name)
        for kind in KINDS
        for name in sorted(names[kind], key=lambda name: (name.lower(), name))
    ]


def find(table: Table, text: str) -> list[Match]:
    if len(text) > MAX_NAME:
        raise UsageError(f"A name has at most {MAX_NAME} characters.")
    text, known = text.strip(), every(table)
    path = Path(os.path.expanduser(text))
    is_there = bool(text) and os.path.exists(path)
    word = (text.split("=")[0].split() or [""])[0].removeprefix("arch:").lstrip("$")
    is_model = os.path.exists(path / "config.json") or ("/" in word and not word.startswith("-"))
    if not is_model and (found := _named(known, word)):
        return found
    if is_model or is_there:
        return [_of_model(table, known, text)]
    hint = nearest(word, [match.name for match in known], cutoff=0.75)
    raise UsageError(
        f"No architecture, server flag, variable, parser or field is called {text!r} in vLLM up to "
        f"{table.releases[-1]}, as recorded on {table.date}"
        + (f"; did you mean {hint!r}?" if hint else ".")
    )


def _named(known: list[Match], word: str) -> list[Match]:
    exact = [match for match in known if match.name == word]
    if any(match.kind not in (REQUEST_FIELD, REPLY_FIELD) for match in exact):
        return exact  # A field may share its name with a flag, as `seed` does.
    # `--speculative-config.model` is a key of its flag.
    flag = "--" + word.lstrip("-").partition(".")[0].replace("_", "-").lower()
    if near := [match for match in known if match.name.lower() in (word.lower(), flag)]:
        return near
    switch = Match(FLAG, flag.replace("--no-", "--", 1))
    return [Match(FLAG, switch.name, is_negated=True)] if switch in known else []


def _of_model(table: Table, known: list[Match], source: str) -> Match:
    path, adapter = _config_of(source), None
    config = read_json_object(path, "config")
    if not path.with_name("config.json").exists() and config.get("base_model_name_or_path"):
        adapter, source = source, str(config["base_model_name_or_path"])
        config = read_json_object(_config_of(source), "config")
    elif os.path.isfile(os.path.expanduser(source)):
        source = str(path.parent)
    named = config.get("architectures")
    if not (isinstance(named, list) and named and all(isinstance(name, str) for name in named)):
        raise UsageError(f"The config of {source!r} names no 'architectures'.")
    if name := next((name for name in named if Match(ARCHITECTURE, name) in known), None):
        return Match(ARCHITECTURE, name, os.path.expanduser(source), adapter)
    raise UsageError(
        f"No vLLM up to {table.releases[-1]} registers {named[0]!r}, as recorded on {table.date}. "
        "Its transformers backend may run it all the same; check with: "
        + shlex.join(["vllm-compat", "run", "--model", source])
    )


def _config_of(source: str) -> Path:
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return path
    if os.path.isdir(path):
        model, adapter = path / "config.json", path / "adapter_config.json"
        return adapter if adapter.exists() and not model.exists() else model
    if source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise missing_path("model folder", path)
    from vllm_compat.inputs import hub  # Its client is slow to import.

    return hub.config_file(source)
