"""Tell a model's files apart by kind, for a folder and a hub repository alike."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# In the order in which loaders prefer them.
WEIGHT_FORMATS = (".safetensors", ".bin", ".pt")
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<suffix>\.\w+)")
# What a trainer leaves beside the weights.
TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)\b")
# A format's version may follow the suffix, as in Mistral's `tokenizer.model.v3`.
VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.model.v*", "*.tiktoken")
VOCABULARIES_AND_MERGES = (*VOCABULARIES, "*.spm", "*.tokenizer", "*.bpe", "*.codes", "merges.*")
TOKENIZER_SETTINGS = ("tokeniz*", "*_tokens*.json", "*vocab*", "chat_template.jinja")
SETTINGS_AND_CODE = ("*.json", "*.txt", "*.jinja", "*.py")
# These may say how the model was trained. No release reads them, and they may hold its author's keys.
TRAINING_RECORDS = ("README.md", "args.json", "trainer_state.json", "*.yaml", "*.yml")
# The folders of sentence-transformers' modules, such as `2_Dense`.
MODULE_FILES = "[0-9]_*/*"
FURTHER_TEMPLATES = "additional_chat_templates/*"
OTHER_FORMATS = ("onnx/*", "openvino/*", "original/*", "coreml/*", "runs/*", "checkpoint-*")


def is_small(path: str) -> bool:
    """Return whether this is a settings, template, tokenizer or code file, or a trainer's record."""
    name = path.rpartition("/")[2]
    is_left_out = name.endswith(WEIGHT_SUFFIXES) or matches(path, OTHER_FORMATS)
    is_record = "/" not in path and matches(name, TRAINING_RECORDS)
    is_read = matches(name, (*SETTINGS_AND_CODE, *VOCABULARIES_AND_MERGES))
    return (is_read or is_record) and not is_left_out


def belongs_to_tokenizer(path: str) -> bool:
    return matches(path, (*VOCABULARIES_AND_MERGES, *TOKENIZER_SETTINGS, FURTHER_TEMPLATES))


def of_first_format(paths: Iterable[str]) -> list[str]:
    """Return the top-level weight files of the first format there is. No loader tries a second."""
    names = sorted(name for name in paths if "/" not in name and not name.startswith("."))
    return next(filter(None, ([n for n in names if n.endswith(end)] for end in WEIGHT_FORMATS)), [])


def weights_to_fetch(paths: list[str]) -> list[str]:
    """Return the weight files that a release reads, among those of a repository."""
    names = [name for name in of_first_format(paths) if not TRAINING_STATE.match(name)]
    # Mistral publishes the same weights a second time under this name.
    names = [name for name in names if not name.startswith("consolidated")] or names
    return names + [p for p in paths if fnmatchcase(p, MODULE_FILES) and p.endswith(WEIGHT_FORMATS)]


def has_every_shard(paths: list[str]) -> bool:
    """Return whether there are weights, and as many shards as their names say."""
    names = weights_to_fetch(paths)
    shards = list(filter(None, map(SHARD.fullmatch, names)))
    return bool(names) and all(int(shard["count"]) <= len(shards) for shard in shards)


def matches(path: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)
