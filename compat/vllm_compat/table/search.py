"""Find in the table what a user's words stand for: a name, or a model's architecture."""

import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_compat.core.errors import HarnessError, UsageError, nearest
from vllm_compat.core.files import missing_path, read_json_object
from vllm_compat.inputs import hub_caches
from . import families
from .records import ARCHITECTURE, FLAG, KINDS, REPLY_FIELD, REQUEST_FIELD, Table

MAX_NAME = 1000
# The name in a line of a script, a YAML file, a request or a Python call. The site gets it too.
WORD = r"""^(?:(?:export|ENV|-e|-)\s+|arch:|[\s"'`${])*([\w-]*)"""
# A model's name or hub id, also as the address of its page.
MODEL = r"^(?:https://(?:huggingface|hf)\.co/|hf://)?(\w[\w.-]*(?:/[\w.-]+| [\w. -]+)?)/?$"


@dataclass(frozen=True)
class Match:
    kind: str
    name: str
    model: str | None = None  # The folder, hub id or name that has this architecture.
    adapter: str | None = None
    # Where the model's config was not read: the known model that gave the architecture.
    example: str | None = None
    is_guess: bool = False
    why_unread: str = ""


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
    text, known = text.strip(), every(table)
    if not text:
        raise UsageError("There is nothing to look up: the name or the input is empty.")
    if pasted := re.search(r'"architectures"\s*:\s*\[(.*?)\]', text, re.DOTALL):
        config = {"architectures": re.findall(r'"(\w+)"', pasted[1])}
        return [_of_config(table, known, config, None)]
    if len(text) > MAX_NAME:
        raise UsageError(f"A name has at most {MAX_NAME} characters, and a config 'architectures'.")
    if os.path.exists(Path(os.path.expanduser(text), "config.json")):
        return [_of_model(table, known, text)]
    return _of_words(table, known, text)


def _of_words(table: Table, known: list[Match], text: str) -> list[Match]:
    """Take the text for a name in the table, else for a path, else for the name of a model."""
    word, model = re.findall(WORD, text)[0], "".join(re.findall(MODEL, text))
    is_path = text.startswith((".", "/", "~")) or "/" in re.split(r"[\s=]", text)[0]
    named = [] if is_path or re.match(r"[\w-]+\.\d", text) else _named(known, word)
    # A word in another case than a parser's, as Qwen3 is, may also be a family of models.
    if named and (model != word or any(m.name == word or "parser" not in m.kind for m in named)):
        return named
    if (os.path.exists(os.path.expanduser(text)) and not named) or (is_path and not model):
        return [_of_model(table, known, text)]
    if "/" in model:
        return _of_hub_id(table, known, model)
    names = [match.name for match in known]
    is_slip = model == word and not named and nearest(word, names, cutoff=0.9)
    if found := [] if is_slip else [*by_name(table, model), *named]:
        return found
    hint = nearest(word, names, cutoff=0.75)
    raise UsageError(
        f"No model, architecture, server flag, variable, parser or field is called {text!r} in vLLM "
        f"up to {table.releases[-1]}, as recorded on {table.date}"
        + (f"; did you mean {hint!r}?" if hint else ".")
    )


def _named(known: list[Match], word: str) -> list[Match]:
    exact = [match for match in known if match.name == word]
    if any(match.kind not in (REQUEST_FIELD, REPLY_FIELD) for match in exact):
        return exact  # A field may share its name with a flag, as `seed` does.
    flag = "--" + word.lstrip("-").replace("_", "-").lower()
    near = [match for match in known if match.name.lower() in (word.lower(), flag)]
    # A short flag may run into its value, as in `-O3`.
    return near or [match for match in known if match == Match(FLAG, word.rstrip("0123456789"))]


def by_name(table: Table, model: str) -> list[Match]:
    """Return the architectures under which vLLM lists the model, or else a guess."""
    examples = families.examples(table)
    same = [e for e in examples if "/" in e and model.lower() in (e.lower(), families.bare_name(e))]
    found: dict[str, Match] = {}
    for example in same or families.most_like(model, examples):
        for name in examples[example]:
            found.setdefault(name, Match(ARCHITECTURE, name, model, None, example, not same))
    return [found[name] for name in sorted(found)]


def _of_hub_id(table: Table, known: list[Match], model: str) -> list[Match]:
    """The model's own config goes first. The hub is asked for it only in place of a guess."""
    named = by_name(table, model)
    if len(named) == 1 and not (named[0].is_guess or hub_caches.config_file(model)):
        return named
    try:
        _config_of(model)
    except (UsageError, HarnessError) as error:
        if not named:
            raise
        return [replace(match, why_unread=str(error)) for match in named]
    return [_of_model(table, known, model)]


def _of_model(table: Table, known: list[Match], source: str) -> Match:
    path, adapter = _config_of(source), None
    config = read_json_object(path, "config")
    if not path.with_name("config.json").exists() and config.get("base_model_name_or_path"):
        adapter, source = source, str(config["base_model_name_or_path"])
        config = read_json_object(_config_of(source), "config")
    elif os.path.isfile(os.path.expanduser(source)):
        source = str(path.parent)
    match = _of_config(table, known, config, source)
    return replace(match, model=os.path.expanduser(source), adapter=adapter)


def _of_config(
    table: Table, known: list[Match], config: dict[str, Any], source: str | None
) -> Match:
    named = config.get("architectures")
    if not (isinstance(named, list) and named and all(isinstance(name, str) for name in named)):
        raise UsageError(f"The config{f' of {source!r}' * bool(source)} names no 'architectures'.")
    if found := [Match(ARCHITECTURE, name) for name in named if Match(ARCHITECTURE, name) in known]:
        return found[0]
    raise UsageError(
        f"No vLLM up to {table.releases[-1]} registers {named[0]!r}, as recorded on {table.date}. "
        "Its transformers backend may run it all the same; check with: "
        + shlex.join(["vllm-compat", "run", "--model", source or "FOLDER"])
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
