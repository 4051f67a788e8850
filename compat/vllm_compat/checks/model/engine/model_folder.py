"""Prepare the folder that vLLM loads for a model: a miniature, or the real weights."""

import contextlib
import dataclasses
import json
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, Unsupported, Untested
from vllm_compat.inputs import adapters
from vllm_compat.inputs.models import ADAPTER_CONFIG, WEIGHT_SUFFIXES, Model
from vllm_compat.inputs.weights import Weights, shapes_in
from vllm_compat.runtime.environments.overlay import Overlay
from vllm_compat.runtime.workers import Job, Worker
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import Call
from . import reference_workers, wrappers
from .tensor_names import differences, own_head

# The weights, and a second copy while they are converted.
BYTES_PER_PARAMETER = 8
ODDLY_SAVED = (
    "save {} as UTF-8 without a byte order mark, or transformers will misread it; "
    "the verdict is for the file saved so"
)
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
    # On a GPU a miniature keeps its head size, and the release is asked whether float16 will do.
    is_for_gpu: bool = False
    takes_float16: bool = True
    # Why a model that came without a processor could not be given one.
    no_processor: str | None = None
    # The folder of the adapter that requests carry.
    adapter: Path | None = None
    # The libraries that built it and know its answers, where the environment lacks them.
    overlay: Overlay | None = None
    notes: list[str] = field(default_factory=list)
    # The calls that made its weights and its adapter, which a reproduction repeats.
    calls: list[Call[None]] = field(default_factory=list)

    def make(self, job: Job, call: Call[None]) -> None:
        job.call(call)
        self.calls = [*self.calls, call]

    def config_call(self, size: str) -> Call[protocol.WrittenConfig]:
        return protocol.write_config(
            self.folder, self.full_config, size, self.trust, self.is_for_gpu
        )

    def setting(self, *names: str) -> list[int]:
        configs = (self.settings, self.settings.get("text_config") or {}, self.config)
        return [c[name] for c in configs for name in names if type(c.get(name)) is int]

    def overlay_pin(self, package: str) -> str | None:
        """The version of `package` that built the model, if it is not the environment's."""
        pins = self.overlay.pins if self.overlay else ()
        return next((p.partition("==")[2] for p in pins if p.startswith(f"{package}==")), None)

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


def lay_out(job: Job, model: Model, folder: Path, trust: bool, size: str) -> ModelFolder:
    """Write everything but the weights. The user's own files are never written to.

    `size` is "tiny" (with few tokens too), "small", "wide" (the model's own widths), "deep"
    (its own layers) or "full".
    """
    subject = ModelFolder(model, folder, trust, adapter=model.adapter)
    subject.is_for_gpu = job.worker.device == "cuda"
    for name, path in model.small_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    subject.notes += map(ODDLY_SAVED.format, model.oddly_saved)
    config = model.config
    if model.folder is None:
        default = job.call(protocol.default_config(model.architecture, config))
        if default is None:
            raise _unknown_architecture(job, model)
        if "vision_config" in default and "vision_config" not in config:
            default = job.call(protocol.join_towers(default))
        config = default
    if subject.has_generated_tokenizer:
        if model.folder:
            subject.notes.append("it has no tokenizer, so a generated one was used")
        job.call(protocol.generate_tokenizer(folder, with_template=model.folder is None))
    subject.full_config = config
    write_config(job, subject, size)
    if subject.is_for_gpu:
        subject.takes_float16 = job.call(protocol.takes_float16(folder, trust))
    elif (own := _head_size(subject.settings)) and own != (
        new := _head_size({**subject.settings, **subject.config})
    ):
        subject.notes.append(
            f"the miniature has a head size of {new} in place of {own}, which the CPU lacks and "
            "a GPU may refuse; try --for-gpu"
        )
    return subject


def _head_size(config: dict[str, Any]) -> int | None:
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if "kv_lora_rank" in config or not (type(width) is type(heads) is int and heads):
        return None
    return int(config.get("head_dim") or width // heads)


def write_config(job: Job, subject: ModelFolder, size: str) -> None:
    written = job.call(subject.config_call(size))
    subject.config, subject.settings = written["config"], written["defaults"]
    subject.config_error = subject.no_reference = None
    if written["unreadable"]:
        subject.config_error = Crash.from_json(written["unreadable"])
        subject.no_reference = f"transformers cannot read the config ({subject.config_error})"


def build(laid_out: ModelFolder, worker: Worker, size: str, seconds: float) -> ModelFolder:
    """Add the weights and any adapter, with the best libraries that can. Raises `Crash`."""
    model, trouble = laid_out.model, None
    if laid_out.media and not laid_out.has_own_processor:
        _add_processor(laid_out, worker, seconds)
    for builder in reference_workers.candidates(worker, model):
        subject = dataclasses.replace(laid_out, notes=list(laid_out.notes), overlay=builder.overlay)
        with builder.job(seconds) as job:
            try:
                write_config(job, subject, size)
                add_weights(job, subject)
                _add_adapter(job, subject)
            except Crash as crash:
                if builder is worker:
                    raise
                trouble = str(crash)
                continue
        if builder is worker or not subject.no_reference:
            subject.config_error = subject.config_error or laid_out.config_error
            _note_libraries(subject, worker)
            return subject
        trouble = subject.no_reference
    raise Untested(
        f"The adapter loads, but PEFT cannot make a miniature of it ({trouble}); "
        "try --real-weights."
    )


def _add_processor(subject: ModelFolder, worker: Worker, seconds: float) -> None:
    """Some releases open it even for text. It is the release's transformers that must read it."""
    if subject.no_reference:
        subject.no_processor = subject.no_reference
        return
    call = protocol.generate_processor(
        subject.folder, subject.trust, subject.has_generated_tokenizer
    )
    with worker.job(seconds) as job:
        try:
            subject.make(job, call)
        except Crash as crash:
            subject.no_processor = str(crash)
            return
    if not subject.model.has(PROCESSOR_FILES):
        subject.notes.append(
            "it has no processor, so one was made from transformers' defaults and fitted to the "
            "config"
        )


def _note_libraries(subject: ModelFolder, worker: Worker) -> None:
    writer = reference_workers.newer_writer(subject.model, worker.environment)
    if writer and not subject.overlay_pin("transformers") and not subject.no_reference:
        subject.notes.append(
            f"transformers {writer}, which saved it, could not be run beside this release, "
            "so the release's own transformers gives the right answers"
        )


def _add_adapter(job: Job, subject: ModelFolder) -> None:
    adapter = subject.model.own_adapter
    if adapter is None or subject.no_reference:
        return
    # With PEFT at hand, transformers would load a stray adapter in place of the model.
    (subject.folder / ADAPTER_CONFIG).unlink(missing_ok=True)
    subject.adapter = subject.folder / "adapter"
    if subject.model.real_weights:
        subject.adapter.mkdir(exist_ok=True)
        (subject.adapter / ADAPTER_CONFIG).write_text(json.dumps(adapter.config))
        _link_weights(adapter, subject.adapter)
        return
    design, model_class = adapters.design_of(adapter), str(subject.model_class)
    subject.make(job, protocol.add_adapter(subject.folder, model_class, subject.trust, design))


def add_weights(job: Job, subject: ModelFolder) -> None:
    model = subject.model
    if model.real_weights:
        _link_weights(model, subject.folder)
    if subject.no_reference:
        return
    subject.model_class = model_class = job.call(protocol.find_class(subject.config, subject.trust))
    if model_class is None:
        subject.no_reference = f"this transformers has no {model.architecture}"
        return
    count = protocol.count_parameters(subject.folder, model_class, subject.trust)
    try:
        subject.parameters = job.call(count)
    except Crash as crash:
        subject.config_error = _full_size_error(job, subject, count)
        if subject.config_error:
            subject.no_reference = f"transformers cannot build the model ({subject.config_error})"
            return
        _shrink_less(job, subject, count, crash)
    needed, available = subject.parameters * BYTES_PER_PARAMETER, psutil.virtual_memory().available
    if needed > available:
        sizes = f"{needed / 1e9:.0f} GB of memory, and {available / 1e9:.0f} GB is free"
        advice = "leave out --real-weights" if model.real_weights else "free some"
        raise Untested(
            f"Comparing this model in float32 needs {sizes}; {advice}, or use a larger machine."
        )
    weights = Weights(model) if model.has_weights else None
    subject.is_untied = bool(weights and subject.ties_embeddings and own_head(weights))
    if not model.real_weights:
        subject.make(
            job, protocol.add_weights(subject.folder, model_class, subject.trust, subject.is_untied)
        )
        if subject.media:
            _adopt_wrappers(job, subject, weights)
        if weights and weights.tensors and not model.is_unquantized:
            _adopt_tensor_names(job, subject, weights)


def _adopt_wrappers(job: Job, subject: ModelFolder, weights: Weights | None) -> None:
    built = shapes_in(subject.folder / "model.safetensors")
    if weights and weights.tensors and not subject.model.is_unquantized:
        renamed = wrappers.as_in_checkpoint(built, weights.shapes)
    else:
        tower = subject.settings.get("vision_config") or {}
        renamed = wrappers.as_published(built, tower.get("model_type"))
    if renamed:
        changes = {"renamed": renamed, "dropped": [], "added": {}}
        subject.make(job, protocol.rename_tensors(subject.folder, changes))


def _adopt_tensor_names(job: Job, subject: ModelFolder, weights: Weights) -> None:
    changes = differences(shapes_in(subject.folder / "model.safetensors"), weights.shapes)
    if changes is None:
        subject.notes.append(
            "its tensor names could not be carried over, so only real weights test them"
        )
    elif any(changes.values()):
        subject.tensor_changes = changes
        subject.make(job, protocol.rename_tensors(subject.folder, changes))


def untrusted_code(subject: ModelFolder, crash: Crash | None) -> Untested | None:
    """Return why there is no verdict, if the model needs its own code and that may not run."""
    in_tokenizer = crash is not None and crash.involves_tokenizer
    own_tokenizer = in_tokenizer and "auto_map" in subject.model.optional_json(
        "tokenizer_config.json"
    )
    own_model = subject.no_reference and "auto_map" in subject.config
    if not subject.trust and (own_model or own_tokenizer):
        return Untested("The model brings its own code, which runs only with --trust-remote-code.")
    return None


def _full_size_error(job: Job, subject: ModelFolder, count: Call[int]) -> Crash | None:
    """The error is the checkpoint's only if its own config gives one too."""
    path = subject.folder / "config.json"
    path.write_text(json.dumps(subject.settings))
    try:
        job.call(count)
    except Crash as crash:
        return crash
    finally:
        path.write_text(json.dumps(subject.config))
    return None


def _shrink_less(job: Job, subject: ModelFolder, count: Call[int], small_error: Crash) -> None:
    """Sizes can be tied to each other in ways that we do not know."""
    for size in ("deep", "wide"):
        written = job.call(subject.config_call(size))
        with contextlib.suppress(Crash):
            subject.parameters = job.call(count)
            subject.config = written["config"]
            return
    raise HarnessError(
        f"No miniature of {subject.model.architecture} could be made ({small_error})."
    )


def _link_weights(model: Model, folder: Path) -> None:
    for path in model.folder_with_weights().iterdir():
        if path.suffix in WEIGHT_SUFFIXES or path.name.endswith(".index.json"):
            (folder / path.name).unlink(missing_ok=True)
            (folder / path.name).symlink_to(path)


def _unknown_architecture(job: Job, model: Model) -> Exception:
    transformers = f"transformers {job.worker.environment.packages['transformers']}"
    if model.architecture in job.call(protocol.describe_release())["architectures"]:
        return Untested(
            f"{transformers} has no default config for {model.architecture}; name a checkpoint."
        )
    return Unsupported(f"Neither this release nor its {transformers} has {model.architecture}.")
