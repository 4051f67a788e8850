"""Make, open and mend the files that say how images and sounds are prepared."""

from __future__ import annotations

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import transformers

from .. import protocol
from ..media import generating, settings
from ..protocol import Json, Misfit, implements
from ..sizes import towers

SCALING = ("image_mean", "image_std", "do_normalize", "do_rescale")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
PART_FILES = {"video_processor": "video_preprocessor_config.json"}


@implements(protocol.generate_processor)
def generate_processor(folder: Path, trust: bool, with_tokenizer: bool) -> None:
    """Add transformers' default processor, fitted to the config, unless the folder has one.

    If it fails, nothing is added.
    """
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        for path in folder.iterdir():
            if path.is_file() and path.suffix != ".safetensors":
                shutil.copyfile(path, draft / path.name)
        kind = generating.processor_class_for(draft, trust)
        config = settings.flat_config(draft, trust)
        parts = generating.default_parts(kind, draft, config)
        if with_tokenizer:
            processor = generating.write_tokenizer(kind, parts, draft, config)
        else:
            processor = generating.assemble(kind, parts, draft, config, trust)
        processor.save_pretrained(draft / "saved")
        made = [p for p in draft.iterdir() if with_tokenizer and p.name in TOKENIZER_FILES]
        if not any(folder.glob("*processor_config.json")):
            made += draft.glob("saved/*processor_config.json")
        for path in made:
            shutil.copyfile(path, folder / path.name)


@implements(protocol.join_towers)
def join_towers(config: Json) -> Json:
    return towers.joined(config)


def load_processor(folder: Path, trust: bool) -> Any:
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust)
    if not isinstance(processor, transformers.ProcessorMixin):  # It fell back on one of the parts.
        processor = generating.processor_class_for(folder, trust).from_pretrained(folder)
    return processor


@implements(protocol.open_processor)
def open_processor(folder: Path, trust: bool) -> None:
    load_processor(folder, trust)


@implements(protocol.find_misfits)
def find_misfits(folder: Path, trust: bool) -> list[Misfit]:
    """The processor's settings that are not what the config calls for."""
    processor, config = load_processor(folder, trust), settings.flat_config(folder, trust)
    joint = _read_settings(folder / "processor_config.json")
    places: list[tuple[Any, str, list[str], Json]] = [
        (processor, "processor_config.json", [], settings.for_processor(type(processor), config))
    ]
    for name in settings.part_names(type(processor)):
        if name in generating.AUTO_CLASSES:
            part, file = getattr(processor, name), PART_FILES.get(name, "preprocessor_config.json")
            if name in joint:
                places.append(
                    (part, "processor_config.json", [name], settings.for_part(part, config))
                )
            elif (folder / file).exists():
                places.append((part, file, [], settings.for_part(part, config)))
    return [
        {"file": file, "keys": [*within, key], "found": found, "wanted": value}
        for owner, file, within, wanted in places
        for key, value in wanted.items()
        if (found := settings.setting_of(owner, key)) != value
    ]


@implements(protocol.unstated_scaling)
def unstated_scaling(folder: Path, trust: bool) -> list[Misfit]:
    """How pixels are scaled, where the files leave that to transformers' defaults."""
    part = getattr(load_processor(folder, trust), "image_processor", None)
    file, within = "processor_config.json", ["image_processor"]
    stated = _read_settings(folder / file).get("image_processor")
    if stated is None:
        file, within = "preprocessor_config.json", []
        stated = _read_settings(folder / file)
    return [
        {"file": file, "keys": [*within, key], "found": None, "wanted": getattr(part, key)}
        for key in SCALING
        if key not in stated and getattr(part, key, None) is not None
    ]


@implements(protocol.mend_misfits)
def mend_misfits(folder: Path, misfits: list[Misfit]) -> None:
    for misfit in misfits:
        path = folder / misfit["file"]
        whole = inner = _read_settings(path)
        for key in misfit["keys"][:-1]:
            inner = inner.setdefault(key, {})
        inner[misfit["keys"][-1]] = misfit["wanted"]
        path.unlink(missing_ok=True)  # It may be a link to the user's own file.
        path.write_text(json.dumps(whole, indent=1))


def _read_settings(path: Path) -> Json:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
