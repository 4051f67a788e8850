"""Make a processor from transformers' defaults, and a tokenizer that has the config's ids."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import json
import re
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from ..protocol import Json
from . import settings

AUTO_CLASSES = {
    "image_processor": "AutoImageProcessor",
    "video_processor": "AutoVideoProcessor",
    "feature_extractor": "AutoFeatureExtractor",
    "audio_processor": "AutoFeatureExtractor",
}
FEW_TILES = {"max_patches": 2}
END = "<|end|>"
ORDINARY_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
# Some models join the line breaks around an image, as their own vocabularies do.
LINE_BREAKS = ["\n" * count for count in range(1, 5)]
QUOTED_TOKEN = re.compile(r"""["'](<[^\s<>{}"']+>|\[[A-Z_]+\])["']""")
NAMED_TOKEN = re.compile(r"tokenizer\.(\w+_token)(?:_id)?\b")


def processor_class_for(folder: Path, trust: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    if type(config) not in transformers.PROCESSOR_MAPPING:
        raise NotImplementedError(f"transformers has no processor for {config.model_type}")
    return transformers.PROCESSOR_MAPPING[type(config)]


def default_parts(processor_class: Any, folder: Path, config: Json) -> Json:
    """Everything but the tokenizer."""
    parts = {}
    for name in settings.part_names(processor_class):
        if name in AUTO_CLASSES:
            part = _default_part(processor_class, name, folder)
            fewer = {key: size for key, size in FEW_TILES.items() if hasattr(part, key)}
            parts[name] = type(part)(**fewer, **settings.for_part(part, config))
    if "num_image_tokens" in config and "image_processor" in parts:
        parts["image_processor"].image_seq_length = config["num_image_tokens"]
    return parts


def _default_part(processor_class: Any, name: str, folder: Path) -> Any:
    stated = _stated_classes(processor_class, name)
    if stated and not stated[0].startswith("Auto"):
        return getattr(transformers, stated[0])()
    empty = folder / "preprocessor_config.json"
    empty.write_text("{}")  # With this, the class goes by the model's type.
    try:
        return getattr(transformers, AUTO_CLASSES[name]).from_pretrained(folder)
    except ValueError:
        if related := _part_of_a_relative(processor_class, name, folder):
            return related
        if name == "image_processor":
            return transformers.CLIPImageProcessor()
        if name == "video_processor":
            raise
        return transformers.WhisperFeatureExtractor()
    finally:
        empty.unlink()


def _part_of_a_relative(processor_class: Any, name: str, folder: Path) -> Any:
    """transformers may list a part for only one of the types that share a processor."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES as processors

    for kind in [kind for kind in processors if processors[kind] == processor_class.__name__]:
        with contextlib.suppress(Exception):
            config = transformers.AutoConfig.for_model(kind)
            return getattr(transformers, AUTO_CLASSES[name]).from_pretrained(folder, config=config)
    return None


def _stated_classes(processor_class: Any, name: str) -> list[str]:
    stated = getattr(processor_class, f"{name}_class", None) or ()
    return [stated] if isinstance(stated, str) else [one for one in stated if one]


def assemble(processor_class: Any, parts: Json, folder: Path, config: Json, trust: bool) -> Any:
    stated = [name for name in _stated_classes(processor_class, "tokenizer") if "Auto" not in name]
    loader = getattr(transformers, stated[-1]) if stated else transformers.AutoTokenizer
    tokenizer = loader.from_pretrained(folder, trust_remote_code=trust)
    names = [name for name in settings.part_names(processor_class) if "tokenizer" in name]
    wanted = settings.for_processor(processor_class, config)
    return processor_class(**parts, **dict.fromkeys(names, tokenizer), **wanted)


def write_tokenizer(processor_class: Any, parts: Json, folder: Path, config: Json) -> Any:
    """Return a processor that has it. A first one shows how it spells the config's tokens."""
    ids = {
        role: number
        for role, number in settings.token_ids(config).items()
        if role not in ORDINARY_ROLES
    }
    source = inspect.getsource(inspect.getmodule(processor_class) or processor_class)
    quoted = list(dict.fromkeys(QUOTED_TOKEN.findall(source)))
    # A processor has its own spelling of the tokens that it first looks for.
    roles = {
        role: _spelling(role)
        for role in NAMED_TOKEN.findall(source)
        if role not in ORDINARY_ROLES and not role.startswith("add_")
        if not re.search(rf'attr\(\s*tokenizer,\s*"{role}(_id)?"', source)
    }
    _save(folder, processor_class, roles, {}, quoted)
    first = assemble(processor_class, parts, folder, config, False)
    spelt: dict[str, int] = {}
    for role in sorted(ids, key=lambda role: role not in roles):
        text = roles.get(role) or getattr(first, role, None)
        if role == "image_token":  # The config's is the one that stands for each patch.
            text = getattr(first, "img_patch_token", text)
        if text is None:
            text = roles[role] = _spelling(role)
        if ids[role] not in spelt.values():
            spelt.setdefault(str(text), ids[role])
    _save(folder, processor_class, roles, spelt, quoted)
    return assemble(processor_class, parts, folder, config, False)


def _spelling(role: str) -> str:
    """Without bars, since some processors take it for a regular expression."""
    return f"<{role.removesuffix('_token')}>"


def _save(
    folder: Path,
    processor_class: Any,
    roles: dict[str, str],
    fixed: dict[str, int],
    more: list[str],
) -> None:
    """One token a byte, then the special ones. Those in `fixed` get just those ids."""
    special = list(dict.fromkeys([END, *fixed, *roles.values(), *more]))
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    free = [
        word for word in dict.fromkeys([END, *letters, *LINE_BREAKS, *special]) if word not in fixed
    ]
    unused = (number for number in itertools.count() if number not in fixed.values())
    # The ids in between stay empty: a vocabulary of full size takes seconds at every load.
    vocabulary = {**dict(zip(free, unused)), **fixed}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in LINE_BREAKS])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    path = folder / "tokenizer_config.json"
    changes: Json = {
        "extra_special_tokens": roles,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    for name in _stated_classes(processor_class, "tokenizer")[-1:]:
        if not (name.endswith("Fast") or "Auto" in name):  # It reads only the older files.
            tokenizer.model.save(str(folder))
        with contextlib.suppress(AttributeError):  # Older processors take no other class.
            changes["tokenizer_class"] = getattr(
                transformers, f"{name.removesuffix('Fast')}Fast"
            ).__name__
    path.write_text(json.dumps({**json.loads(path.read_bytes()), **changes}))
