"""How a model was trained: as the user says, or as the files that its trainer left say."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vllm_compat.core.errors import UsageError, choose
from vllm_compat.core.files import decode, read_text
from vllm_compat.runtime.index import selection

LLAMAFACTORY, SWIFT, TRL = TRAINERS = "llamafactory", "ms-swift", "trl"
OTHER_SPELLINGS = {"llama-factory": LLAMAFACTORY, "swift": SWIFT}
NOBODY = "none"
SPEC = re.compile(r"\s*([\w-]+)\s*(?:==\s*([^:]+?))?\s*(?::\s*(.+?)\s*)?")
# A trainer's own settings that shape a prompt. No other is passed on, since some name code to run.
SETTINGS = {
    LLAMAFACTORY: ("default_system", "tool_format", "enable_thinking", "preserve_thinking"),
    SWIFT: (
        *("model_type", "system", "agent_template", "template_backend"),
        *("response_prefix", "enable_thinking", "preserve_thinking", "add_non_thinking_prefix"),
    ),
}
# The modules that training_args.bin names, and the tags of a generated model card.
MARKS = {
    LLAMAFACTORY: (b"llamafactory.hparams", "llama-factory"),
    SWIFT: (b"swift.trainers", "ms-swift"),
    TRL: (b"trl.trainer", "trl"),
}
MAX_RECORD_BYTES = 2**20


@dataclass(frozen=True)
class Training:
    # One of `TRAINERS`, or `NOBODY` to say that the files are not to be believed.
    trainer: str
    version: str | None = None
    # The trainer's name for it. For TRL, which has no names, the path of a Jinja file.
    template: str | None = None
    # For TRL, that file's text.
    text: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    is_stated: bool = False

    def __str__(self) -> str:
        return self.trainer + (f" with the template {self.template}" if self.template else "")


def find_training(source: str, relative_to: Path) -> Training:
    """Read TRAINER[==VERSION][:TEMPLATE]."""
    if not (parts := SPEC.fullmatch(source)):
        raise UsageError(f"{source!r} must have the form TRAINER[==VERSION][:TEMPLATE].")
    name, version, template = parts[1].lower().replace("_", "-"), parts[2], parts[3]
    trainer = choose("trainer", OTHER_SPELLINGS.get(name, name), (*TRAINERS, NOBODY))
    version = selection.select(trainer, [version])[-1] if version and trainer != NOBODY else None
    path = relative_to / os.path.expanduser(template or "")
    text = read_text(path, "template") if template and trainer == TRL else None
    return Training(trainer, version, template, text, is_stated=True)


def recorded_in(folder: Path, names: list[str]) -> Training | None:
    """Return what a trainer's output folder says. `names` are its files, downloaded or not.

    Training on plain text has no prompt, and counts as none.
    """
    arguments = _mapping(folder / "args.json")
    if arguments.keys() & {"swift_version", "template_backend"}:
        is_chat = arguments.get("use_chat_template") is not False
        return _with_settings(SWIFT, arguments, arguments.get("swift_version")) if is_chat else None
    # Only LLaMA-Factory's web interface saves its settings, but people copy theirs along.
    places = [folder, *[folder.parent] * folder.name.startswith("checkpoint-")]
    for path in (path for place in places for path in sorted(place.glob("*.y*ml"))):
        if {"stage", "model_name_or_path", "template"} <= (arguments := _mapping(path)).keys():
            is_chat = arguments["stage"] != "pt"
            return _with_settings(LLAMAFACTORY, arguments, None) if is_chat else None
    # It is a pickle, and so is searched and never loaded.
    pickled, card = _start_of(folder / "training_args.bin"), _text(folder / "README.md")
    tags = re.findall(r"(?m)^- (\S+?)\s*$", card.partition("\n---")[0])
    for trainer, (module, tag) in MARKS.items():
        if module in pickled or {tag, "generated_from_trainer"} <= {*tags}:
            version = re.search(r"(?m)^- TRL: (\S+)", card) if trainer == TRL else None
            return Training(trainer, version[1] if version else None)
    return Training(LLAMAFACTORY) if "trainer_log.jsonl" in names else None


def _with_settings(trainer: str, arguments: dict[str, Any], version: object) -> Training:
    given = {name: arguments.get(name) for name in (*SETTINGS[trainer], "template")}
    settings = {name: value for name, value in given.items() if isinstance(value, str | bool)}
    template = str(settings.pop("template", "")) or None
    return Training(trainer, str(version) if version else None, template, settings=settings)


def _mapping(path: Path) -> dict[str, Any]:
    """Return a YAML or JSON file's keys. One that has none is no trainer's."""
    try:
        value = (json.loads if path.suffix == ".json" else yaml.safe_load)(_text(path))
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _text(path: Path) -> str:
    return decode(_start_of(path), "replace")


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with open(path, "rb") as file:
        return file.read(MAX_RECORD_BYTES)
