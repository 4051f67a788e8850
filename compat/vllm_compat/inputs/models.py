"""A model as the user named it, with what its small files say."""

from __future__ import annotations

import dataclasses
import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_compat.core import cache
from vllm_compat.core.errors import UsageError
from vllm_compat.core.files import (
    content_stamp,
    digest,
    is_plain_utf8,
    read_json_object,
    read_text,
    write_atomically,
)
from . import drafts, file_kinds, relatives
from .exporters import Exporter
from .file_kinds import VOCABULARIES
from .file_kinds import WEIGHT_SUFFIXES as WEIGHT_SUFFIXES
from .hub import Snapshot
from .repairs import Repair
from .trainers import NOBODY, Training, recorded_in

ARCH_PREFIX = "arch:"
MAY_BE_ABRIDGED = "This copy of the config may be abridged; check the published checkpoint."
ADAPTER_CONFIG = "adapter_config.json"
# Those in a folder beneath count too: whoever has them there meant them to be served.
WEIGHT_FILES = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.distcp"),
    *("*/*.safetensors", "*/*model*.bin", "*/*model_states.pt", "*/*.distcp"),
)
EDITED_SUFFIXES = (".json", ".jinja")
# In the order in which transformers prefers them.
TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")
# For rendering templates where the model's own config is absent or of no use.
PLAIN_CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
QUANTIZATION_OPTIONS = (*QUANTIZATION_KEYS, "load_format", "kv_cache_dtype", "calculate_kv_scales")
KIND_BY_SUFFIX = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "token-scores",
    "RewardModel": "token-scores",
    "ForRetrieval": "embed",
    "ForCausalLM": "generate",
    "ForConditionalGeneration": "generate",
    "LMHeadModel": "generate",
    "ForMaskedLM": "embed",
    "Model": "embed",
}


@dataclass(frozen=True, eq=False)
class Model:
    source: str
    name: str
    folder: Path | None  # None for `arch:`.
    on_hub: bool = False
    real_weights: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    only_template: bool = False  # Use nothing of its folder but the template.
    is_adapter: bool = False  # Then `config` is the adapter's.
    # The `PoolingParams` that the user's own requests carry.
    requests: tuple[dict[str, Any], ...] = ()
    # How the user says that it was trained.
    trained_with: Training | None = None
    # A variant has a LoRA adapter with these settings: "merged" in, or sent as an "adapter".
    exporter: Exporter | None = None
    variant: str | None = None
    lora: dict[str, Any] = field(default_factory=dict)
    # Once the export has run: the adapter to send, and the model that gives the right answers.
    adapter: Path | None = None
    reference: Path | None = None
    # The user's own LoRA adapter, which every request carries.
    own_adapter: Model | None = None
    # The draft model that its options name for speculative decoding.
    draft: Model | None = None
    # The options that only a rehearsal is given, besides those that are plainly about cards.
    card_options: frozenset[str] = frozenset()
    # Makes it stand for the repaired copy that a fix would write.
    repair: Repair | None = None
    # Whether it stands for a quantized model as that was before it was quantized.
    is_unquantized: bool = False
    # Whether it stands for a copy in which the `oddly_saved` files are plain UTF-8.
    is_resaved: bool = False
    # What a fix adds: new contents for some of its small files, and environment variables.
    edited_files: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    # The commits that the files are from, while it is `on_hub`.
    snapshot: Snapshot | None = None

    @property
    def original(self) -> Model:
        """The model that a variant is made from."""
        return dataclasses.replace(self, name=self.source, exporter=None, variant=None, options={})

    def with_adapter(self, adapter: Model) -> Model:
        name = f"{self.name} with adapter {adapter.source}"
        options = {"enable_lora": True, **self.options}
        adapter = dataclasses.replace(adapter, real_weights=self.real_weights)
        return dataclasses.replace(self, name=name, own_adapter=adapter, options=options)

    @property
    def sends_adapter(self) -> bool:
        return self.variant == "adapter" or self.own_adapter is not None

    @property
    def has_described_adapter(self) -> bool:
        """Whether its adapter is only a config, as an `arch:` model is only a class."""
        adapter = self.own_adapter
        return bool(adapter and self.folder is None and adapter.file_names() == [ADAPTER_CONFIG])

    @property
    def dispensable_options(self) -> list[str]:
        """The options that a fix may leave out. Others say what is served, or on how many cards."""
        needed = ("revision", "_parallel_size", *(["enable_lora"] if self.sends_adapter else []))
        return [name for name in self.options if not name.endswith(needed)]

    def with_config(self, changes: dict[str, Any]) -> Model:
        return dataclasses.replace(self, overrides=merged(self.overrides, changes))

    @property
    def is_bare_adapter(self) -> bool:
        return self.has(ADAPTER_CONFIG) and not self.has("config.json")

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """`config.json` with the overrides. For `arch:`, the environment adds the defaults."""
        if self.folder is None:
            config = {"architectures": [self.source.removeprefix(ARCH_PREFIX)]}
        elif self.only_template or not self.has(self.config_name):
            return PLAIN_CONFIG
        else:
            config = read_json_object(self.folder / self.config_name, "model config")
        config = merged(config, _with_label_names(self.overrides))
        return _without_quantization(config) if self.is_unquantized else config

    @property
    def config_name(self) -> str:
        return ADAPTER_CONFIG if self.is_adapter else "config.json"

    @property
    def architecture(self) -> str:
        return str(self.config["architectures"][0])

    @functools.cached_property
    def kind(self) -> str:
        """What the user expects back: `generate`, `embed`, `classify` or `token-scores`."""
        asked = {str(self.options.get(name)) for name in ("task", "convert", "runner")}
        natural = next(
            (kind for end, kind in KIND_BY_SUFFIX.items() if self.architecture.endswith(end)),
            "generate",
        )
        natural = relatives.of(self.architecture).kind or natural
        if "generate" in asked:
            return "generate"
        if asked & {"embed", "embedding"}:
            return "embed"
        if natural == "generate" and asked & {"classify", "score"}:
            return "classify"
        if natural == "generate" and (asked & {"pooling", "reward"} or self.has("modules.json")):
            return "embed"
        # Some chat models call their class `...Model`, and map it to the causal auto class.
        is_causal = "AutoModelForCausalLM" in (self.config.get("auto_map") or {})
        return (
            "generate"
            if natural == "embed" and is_causal and not self.has("modules.json")
            else natural
        )

    def has(self, *patterns: str) -> bool:
        folder = self.folder
        return folder is not None and any(any(folder.glob(pattern)) for pattern in patterns)

    @property
    def has_weights(self) -> bool:
        is_there = self.on_hub or self.has(*WEIGHT_FILES)
        return is_there and not self.only_template

    def folder_with_weights(self) -> Path:
        """Return the folder that has the real weights, after downloading those of a hub model."""
        assert self.folder is not None
        return self.snapshot.folder(True) if self.on_hub and self.snapshot else self.folder

    def file_names(self) -> list[str]:
        """Return its top-level files and the GGUF files one folder down, downloaded or not."""
        if self.folder is None:
            return []
        if self.on_hub and self.snapshot:
            return [n for n in self.snapshot.file_names() if "/" not in n or n.endswith(".gguf")]
        paths = [*self.folder.iterdir(), *self.folder.glob("*/*.gguf")]
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    @property
    def has_tokenizer(self) -> bool:
        return self.has(*VOCABULARIES) and not self.only_template

    @property
    def is_lone_config(self) -> bool:
        """Whether it is a config without the rest of a checkpoint. Such copies are often abridged."""
        return self.folder is not None and not (self.has_weights or self.has_tokenizer)

    @property
    def has_own_code(self) -> bool:
        names = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
        return any(
            "auto_map" in config for config in (self.config, *map(self.optional_json, names))
        )

    @property
    def is_quantized(self) -> bool:
        configs = (self.config, self.config.get("text_config") or {}, self.options)
        named = any(config.get(key) for config in configs for key in QUANTIZATION_KEYS)
        return not self.is_unquantized and (named or self.has(*QUANTIZATION_FILES))

    @property
    def speculates(self) -> bool:
        return drafts.without_speculation(self.options) != self.options

    @property
    def unquantized(self) -> Model:
        """The same model without its quantization, of which only a miniature can be made."""
        if not self.is_quantized:
            return self
        options = {k: v for k, v in self.options.items() if k not in QUANTIZATION_OPTIONS}
        return dataclasses.replace(self, options=options, real_weights=False, is_unquantized=True)

    def optional_json(self, name: str) -> dict[str, Any]:
        if name in self.edited_files:
            return dict(self.edited_files[name])
        is_there = self.folder is not None and (self.folder / name).is_file()
        return (
            read_json_object(self.folder / name, "model file") if self.folder and is_there else {}
        )

    @functools.cached_property
    def recorded_training(self) -> Training | None:
        """How it was trained, if the trainer left files that say so."""
        return recorded_in(self.folder, self.file_names()) if self.folder else None

    @property
    def training(self) -> Training | None:
        """How a chat model was trained: what the user stated, with what the files add to that."""
        stated, found = self.trained_with, (self.own_adapter or self).recorded_training
        if self.kind != "generate" or (stated and stated.trainer == NOBODY):
            return None
        if not (stated and found and stated.trainer == found.trainer):
            return stated or found
        return dataclasses.replace(found, **{k: v for k, v in vars(stated).items() if v})

    @property
    def as_saved(self) -> Model:
        """The model without a fix's edits to its small files. This is what its author had."""
        return dataclasses.replace(self, edited_files={}) if self.edited_files else self

    @functools.cached_property
    def small_files(self) -> dict[str, Path]:
        """The config, tokenizer and pooling files, by path within the model."""
        files = {**self._files_as_saved, **{n: self._rewritten_copy(n) for n in self.rewritten}}
        left_out = QUANTIZATION_FILES if self.is_unquantized else ()
        return {name: path for name, path in files.items() if name not in left_out}

    @property
    def rewritten(self) -> list[str]:
        """The small files that we use in another form than the one in which they were saved."""
        return list(dict.fromkeys([*self.oddly_saved, *self.edited_files]))

    def _rewritten_copy(self, name: str) -> Path:
        if (content := self.edited_files.get(name)) is None:
            content = read_text(self._files_as_saved[name], "model file")
        text = content if isinstance(content, str) else json.dumps(content, indent=2)
        copy = cache.section("sources") / f"plain-{digest(text)}"
        write_atomically(copy, text)
        return copy

    @functools.cached_property
    def oddly_saved(self) -> list[str]:
        """The settings and template files that have a byte order mark or are not in UTF-8."""
        return [
            name
            for name, path in self._files_as_saved.items()
            if path.suffix in EDITED_SUFFIXES and not any(map(path.match, VOCABULARIES))
            if not is_plain_utf8(path)
        ]

    @functools.cached_property
    def _files_as_saved(self) -> dict[str, Path]:
        if self.folder is None:
            return {}
        patterns = TEMPLATE_FILES if self.only_template else ("*", file_kinds.MODULE_FILES)
        return {
            str(path.relative_to(self.folder)): path
            for pattern in (*patterns, file_kinds.FURTHER_TEMPLATES)
            for path in sorted(self.folder.glob(pattern))
            if file_kinds.is_small(path.name) and path.is_file()
            if not path.name.startswith("._")  # What macOS leaves beside each file that it copies.
            if not path.name.endswith(".index.json")
            and not file_kinds.matches(path.name, file_kinds.TRAINING_RECORDS)
        }

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of everything about the model that could change a verdict."""
        files = dict(self._files_as_saved)
        if self.folder is not None and not self.on_hub:
            for pattern in (*WEIGHT_FILES, "*.index.json"):
                found = self.folder.glob(pattern)
                files.update({str(path.relative_to(self.folder)): path for path in found})
        stamps = {name: content_stamp(path) for name, path in files.items()}
        return digest(
            self.source,
            self.name,
            self.real_weights,
            self.only_template,
            self.options,
            self.overrides,
            (self.requests, self.trained_with, self.recorded_training),
            (self.exporter, self.variant, self.lora),
            self.own_adapter and self.own_adapter.fingerprint,
            self.draft and self.draft.fingerprint,
            (self.repair, self.is_unquantized, self.is_resaved, self.edited_files, self.variables),
            (self.snapshot, stamps),
        )


# Stands in for the model when a template comes without one.
PLAIN_MODEL = Model("arch:LlamaForCausalLM", "a plain model", None)


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in QUANTIZATION_KEYS
    }


def _with_label_names(overrides: dict[str, Any]) -> dict[str, Any]:
    """Replace `num_labels` by that many names, since transformers counts labels by their names."""
    count = overrides.get("num_labels")
    if count is None or "id2label" in overrides:
        return overrides
    if type(count) is not int or not 0 < count <= 100_000:
        raise UsageError(f"num_labels must be a positive whole number, not {count!r}.")
    rest = {key: value for key, value in overrides.items() if key != "num_labels"}
    return {**rest, **label_names(count)}


def label_names(count: int) -> dict[str, Any]:
    names = {str(index): f"LABEL_{index}" for index in range(count)}
    return {"id2label": names, "label2id": {name: int(i) for i, name in names.items()}}


def merged(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    result = dict(config)
    for key, value in overrides.items():
        nests = (
            key.endswith("_config")
            and isinstance(value, dict)
            and isinstance(config.get(key), dict)
        )
        result[key] = merged(config[key], value) if nests else value
    return result
