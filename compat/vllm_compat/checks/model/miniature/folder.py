"""A model as it is laid out for vLLM, and what its files say about it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.models import Model
from vllm_compat.runtime.environments.overlay import Overlay
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import Call
from vllm_compat_worker.sizes.keys import EXPERTS
from ..answers import Gap

POSITION_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "model_max_length",
)
MEDIA_CONFIG = re.compile(r"(vision|audio|thinker|encoder|vlm|vq)\w*_config")
# The keys by which a config shows that its model takes each kind of media.
MEDIA_KEYS = {
    "image": re.compile(r"(vision|visual|vlm|vq)\w*_config|img_processor|image_token_(id|index)"),
    "audio": re.compile(r"(audio|speech|sound)\w*_config|audio_processor|num_mel_bins"),
}
PROCESSOR_FILES = "*processor_config.json"


@dataclass
class ModelFolder:
    """A model as it is laid out for vLLM, and what was learnt in doing so."""

    model: Model
    folder: Path
    trust: bool
    config: dict[str, Any] = field(default_factory=dict)
    full_config: dict[str, Any] = field(default_factory=dict)
    # The full-size config as transformers reads it, with its defaults.
    settings: dict[str, Any] = field(default_factory=dict)
    model_class: str | None = None
    parameters: int = 0
    # Why transformers cannot give the right answer for it.
    no_reference: str | None = None
    config_error: Crash | None = None
    # How the checkpoint's tensors differ from those that its config calls for.
    tensor_changes: dict[str, Any] | None = None
    # Whether the checkpoint has a head of its own, although its config ties it to the embeddings.
    is_untied: bool = False
    # On a GPU a miniature keeps the sizes that choose kernels, and the release names its dtype.
    is_for_gpu: bool = False
    served_dtype: str | None = None
    # What other processes hold of the card, where the release counts that against its own share.
    used_by_others: int = 0
    has_alike_experts: bool = False
    # Why a model that came without a processor could not be given one.
    no_processor: str | None = None
    # The folder of the adapter that requests carry.
    adapter: Path | None = None
    # The libraries that built it and know its answers, where the environment lacks them.
    overlay: Overlay | None = None
    notes: list[str] = field(default_factory=list)
    # The ways in which it stands less well for the real model than a miniature should.
    gaps: list[Gap] = field(default_factory=list)
    # The calls that made its weights and its adapter, which a reproduction repeats.
    calls: list[Call[None]] = field(default_factory=list)

    def make(self, job: Job, call: Call[None]) -> None:
        """Call a probe that writes into the folder, and record the call for reproductions."""
        job.call(call)
        self.calls = [*self.calls, call]

    def config_call(self, size: str) -> Call[protocol.WrittenConfig]:
        return protocol.write_config(
            self.folder, self.full_config, size, self.trust, self.is_for_gpu
        )

    def setting(self, *names: str) -> list[int]:
        """Return every whole number that the config has under one of `names`."""
        configs = (self.settings, self.settings.get("text_config") or {}, self.config)
        return [c[name] for c in configs for name in names if type(c.get(name)) is int]

    def overlay_pin(self, package: str) -> str | None:
        """Return the version of `package` that built the model, if it is not the environment's."""
        pins = self.overlay.pins if self.overlay else ()
        return next((p.partition("==")[2] for p in pins if p.startswith(f"{package}==")), None)

    @property
    def has_faulty_config(self) -> bool:
        """Whether transformers fails on the config, other than by not knowing its type."""
        error = self.config_error
        return error is not None and not error.frames[-1].module.endswith("configuration_auto")

    @property
    def is_unknown(self) -> bool:
        """Whether transformers merely lacks the model."""
        return bool(self.no_reference) and not (self.model_class or self.has_faulty_config)

    @property
    def has_experts(self) -> bool:
        return max(self.setting(*EXPERTS), default=0) > 1

    @property
    def ties_embeddings(self) -> bool:
        configs = (self.settings, self.settings.get("text_config") or {})
        return any(config.get("tie_word_embeddings") for config in configs)

    @property
    def has_generated_tokenizer(self) -> bool:
        # Weights without a tokenizer are a fault to keep; a lone config is a question about it.
        return not (self.model.has_tokenizer or self.model.has_weights)

    @property
    def media(self) -> list[str]:
        """What its config says that it takes besides text: "image", "audio" or both."""
        config = {**self.settings, **self.config}
        config.update(config.get("thinker_config") or {})
        keys = [key for key, value in config.items() if value]
        if config.get("vision_config", {}) is None:  # Its token is all that is left of a tower.
            keys = [key for key in keys if not key.startswith("image_token")]
        kinds = [kind for kind, key in MEDIA_KEYS.items() if any(map(key.fullmatch, keys))]
        # An encoder that has no more telling name is for what the config has a token for.
        is_heard = not kinds and any(key.startswith("audio_token_") for key in keys)
        return ["audio"] if is_heard else kinds

    @property
    def has_own_processor(self) -> bool:
        """Whether all that prepares its media is the user's. With weights, what is lacking is too."""
        model = self.model
        return model.has_weights or (model.has(PROCESSOR_FILES) and model.has_tokenizer)

    @property
    def lacks_processor(self) -> bool:
        """Whether it takes images or sound, and its own files do not say how to prepare them.

        Its text is then tried with those switched off, unless it has no other input.
        """
        if self.has_own_processor or (self.media and self.settings.get("is_encoder_decoder")):
            return False
        return any(map(MEDIA_CONFIG.fullmatch, {*self.config, *self.settings}))


def untrusted_code(files: ModelFolder, crash: Crash | None) -> Untested | None:
    """Return why there is no verdict, if the model needs its own code and that may not run."""
    in_tokenizer = crash is not None and crash.involves_tokenizer
    has_tokenizer_code = "auto_map" in files.model.optional_json("tokenizer_config.json")
    needs_model_code = files.no_reference and "auto_map" in files.config
    if not files.trust and (needs_model_code or (in_tokenizer and has_tokenizer_code)):
        return Untested("The model brings its own code, which runs only with --trust-remote-code.")
    return None
