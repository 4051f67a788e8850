"""Fill the folder that vLLM loads for a model: with a miniature, or the real weights."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import psutil

from vllm_compat.checks.attempt import Attempt, ask
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, Untested
from vllm_compat.inputs import adapters
from vllm_compat.inputs.file_kinds import MODULE_FILES
from vllm_compat.inputs.models import ADAPTER_CONFIG, WEIGHT_SUFFIXES, Model
from vllm_compat.inputs.sentence_models import further_modules, module_weights
from vllm_compat.inputs.weights import Weights, shapes_in
from vllm_compat.runtime.workers import Job, Worker
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import Call
from vllm_compat_worker.sizes.keys import EXPERTS, first_size
from ..answers import Gap
from . import reference, tensor_names
from .defaults import default_config
from .folder import (
    PROCESSOR_FILES,
    ModelFolder,
)

# The weights, and a second copy while they are converted.
BYTES_PER_PARAMETER = 8


def lay_out(job: Job, model: Model, folder: Path, trust: bool, size: str) -> ModelFolder:
    """Write everything but the weights. The user's own files are never written to.

    `size` is "tiny" (with few tokens too), "small", "wide" (the model's own widths), "deep"
    (its own layers) or "full".
    """
    files = ModelFolder(model, folder, trust, adapter=model.adapter)
    files.is_for_gpu = job.worker.device == "cuda"
    for name, path in model.small_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    config = model.config if model.folder else default_config(job, model)
    if config.get(protocol.STAND_IN_CONFIG):
        files.notes.append("transformers has no config for it, so a made-up one stood in")
    if files.has_generated_tokenizer:
        if model.folder:
            files.notes.append("it has no tokenizer, so a generated one was used")
        job.call(protocol.generate_tokenizer(folder, with_template=model.folder is None))
    files.full_config = config
    write_config(job, files, size)
    if files.is_for_gpu:
        files.served_dtype = job.call(protocol.served_dtype(folder, trust))
    real, shrunk = _head_size(files.settings), _head_size({**files.settings, **files.config})
    if real and real != shrunk:
        reason = (
            f"The miniature has a head size of {shrunk} in place of {real}, which the CPU lacks "
            "and a GPU may refuse; try --for-gpu."
        )
        files.gaps.append(Gap(reason, name="gpu-start"))
    return files


def _head_size(config: dict[str, Any]) -> int | None:
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if "kv_lora_rank" in config or not (type(width) is type(heads) is int and heads):
        return None
    return int(config.get("head_dim") or width // heads)


def write_config(job: Job, files: ModelFolder, size: str) -> None:
    written = job.call(files.config_call(size))
    files.config, files.settings = written["config"], written["defaults"]
    files.config_error = files.no_reference = None
    if written["unreadable"]:
        files.config_error = Crash.from_json(written["unreadable"])
        files.no_reference = f"transformers cannot read the config ({files.config_error})"


def build(laid_out: ModelFolder, worker: Worker, size: str, seconds: float) -> ModelFolder:
    """Add the weights and any adapter, with the best libraries that can. Raises `Crash`."""
    model = laid_out.model
    trouble: Crash | str | None = None
    if laid_out.media and not laid_out.has_own_processor:
        add_processor(laid_out, worker, seconds)
    for builder in reference.candidates(worker, model):
        notes, gaps = list(laid_out.notes), list(laid_out.gaps)
        files = dataclasses.replace(laid_out, overlay=builder.overlay, notes=notes, gaps=gaps)
        with builder.job(seconds) as job, Attempt() as attempt:
            write_config(job, files, size)
            add_weights(job, files)
            _add_adapter(job, files)
        if attempt.crash and builder is worker:
            raise attempt.crash
        trouble = attempt.crash or files.no_reference
        if builder is worker or not trouble:
            files.config_error = files.config_error or laid_out.config_error
            _record_older_reference(files, worker)
            return files
    raise Untested(f"PEFT cannot make a miniature of the adapter ({trouble}); try --real-weights.")


def add_processor(files: ModelFolder, worker: Worker, seconds: float) -> None:
    """Generate a processor with the release's transformers. Some releases open one even for text."""
    if files.no_reference:
        files.no_processor = files.no_reference
        return
    call = protocol.generate_processor(files.folder, files.trust, files.has_generated_tokenizer)
    with worker.job(seconds) as job, Attempt() as attempt:
        files.make(job, call)
    if attempt.crash:
        files.no_processor = str(attempt.crash)
    elif not files.model.has(PROCESSOR_FILES):
        files.notes.append(
            "it has no processor, so one was made from transformers' defaults and fitted to the "
            "config"
        )


def _record_older_reference(files: ModelFolder, worker: Worker) -> None:
    writer = reference.newer_writer(files.model, worker.environment)
    if writer and not files.overlay_pin("transformers") and not files.no_reference:
        reason = (
            f"transformers {writer}, which saved it, could not be run beside this release, "
            "so the release's own transformers gives the right answers."
        )
        files.gaps.append(Gap(reason, name="config-keys"))


def _add_adapter(job: Job, files: ModelFolder) -> None:
    adapter = files.model.own_adapter
    if adapter is None or files.no_reference:
        return
    # With PEFT at hand, transformers would load a stray adapter in place of the model.
    (files.folder / ADAPTER_CONFIG).unlink(missing_ok=True)
    files.adapter = files.folder / "adapter"
    if files.model.real_weights:
        files.adapter.mkdir(exist_ok=True)
        (files.adapter / ADAPTER_CONFIG).write_text(json.dumps(adapter.config))
        _link_weights(adapter, files.adapter)
        return
    design, model_class = adapters.design_of(adapter), str(files.model_class)
    files.make(job, protocol.add_adapter(files.folder, model_class, files.trust, design))


def add_weights(job: Job, files: ModelFolder) -> None:
    """Link the real weights or draw random ones, or else record why transformers has none."""
    model = files.model
    if model.real_weights:
        _link_weights(model, files.folder)
    elif model.kind == "embed":
        _add_module_weights(job, files)
    if files.no_reference:
        return
    files.model_class = model_class = job.call(protocol.find_class(files.config, files.trust))
    if model_class is None:
        files.no_reference = f"this transformers has no {model.architecture}"
        return
    count = protocol.count_parameters(files.folder, model_class, files.trust)
    if isinstance(parameters := ask(job, count), Crash):
        files.config_error = _full_size_error(job, files, count)
        if files.config_error:
            files.no_reference = f"transformers cannot build the model ({files.config_error})"
            return
        parameters = _shrink_less(job, files, count, parameters)
    files.parameters = parameters
    needed, available = files.parameters * BYTES_PER_PARAMETER, psutil.virtual_memory().available
    if needed > available:
        sizes = f"{needed / 1e9:.0f} GB of memory, and {available / 1e9:.0f} GB is free"
        advice = "leave out --real-weights" if model.real_weights else "free some"
        raise Untested(
            f"Comparing this model in float32 needs {sizes}; {advice}, or use a larger machine."
        )
    weights = Weights(model) if model.has_weights else None
    files.is_untied = bool(
        weights and files.ties_embeddings and tensor_names.separate_head(weights)
    )
    if not model.real_weights:
        files.make(
            job, protocol.add_weights(files.folder, model_class, files.trust, files.is_untied)
        )
        if files.media:
            _adopt_wrappers(job, files, weights)
        if weights and weights.tensors and not model.is_unquantized:
            _adopt_tensor_names(job, files, weights)
        if files.has_experts and (files.is_for_gpu or _asks_for_half(model)):
            small = {**files.settings, **files.config, **(files.config.get("text_config") or {})}
            files.make(job, protocol.make_experts_alike(files.folder, first_size(small, EXPERTS)))
            files.has_alike_experts = True


def _asks_for_half(model: Model) -> bool:
    return model.options.get("dtype", "float32") not in ("float32", "float")


def _add_module_weights(job: Job, files: ModelFolder) -> None:
    """Give sentence-transformers' further modules their own weights if those are at hand, or else random ones."""
    at_hand = module_weights(files.model)
    for name, path in at_hand.items():
        (files.folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, files.folder / name)
    for dense in (module for module in further_modules(files.model) if module.kind == "Dense"):
        has_weights = any(name.startswith(f"{dense.path}/") for name in at_hand)
        if f"{dense.path}/config.json" in files.model.small_files and not has_weights:
            files.make(job, protocol.draw_dense_weights(files.folder, dense.path))


def _adopt_wrappers(job: Job, files: ModelFolder, weights: Weights | None) -> None:
    built = shapes_in(files.folder / "model.safetensors")
    if weights and weights.tensors and not files.model.is_unquantized:
        renamed = tensor_names.as_in_checkpoint(built, weights.shapes)
    else:
        tower = files.settings.get("vision_config") or {}
        renamed = tensor_names.as_published(built, tower.get("model_type"))
    if renamed:
        changes = {"renamed": renamed, "dropped": [], "added": {}}
        files.make(job, protocol.rename_tensors(files.folder, changes))


def _adopt_tensor_names(job: Job, files: ModelFolder, weights: Weights) -> None:
    changes = tensor_names.differences(
        shapes_in(files.folder / "model.safetensors"), weights.shapes
    )
    if changes is None:
        files.notes.append(
            "its tensor names could not be carried over, so only real weights test them"
        )
    elif any(changes.values()):
        files.tensor_changes = changes
        files.make(job, protocol.rename_tensors(files.folder, changes))


def _full_size_error(job: Job, files: ModelFolder, count: Call[int]) -> Crash | None:
    """Return what stops transformers at the model's own sizes. Only that is the checkpoint's error."""
    path = files.folder / "config.json"
    path.write_text(json.dumps(files.settings))
    with Attempt() as attempt:
        job.call(count)
    path.write_text(json.dumps(files.config))
    return attempt.crash


def _shrink_less(job: Job, files: ModelFolder, count: Call[int], small_error: Crash) -> int:
    """Write a larger miniature that transformers can build, and return its number of parameters.

    Sizes can be tied to each other in ways that we do not know.
    """
    for size in ("deep", "wide"):
        written = job.call(files.config_call(size))
        if not isinstance(parameters := ask(job, count), Crash):
            files.config = written["config"]
            return parameters
    raise HarnessError(f"No miniature of {files.model.architecture} could be made ({small_error}).")


def _link_weights(model: Model, folder: Path) -> None:
    source = model.folder_with_weights()
    for path in (*source.iterdir(), *source.glob(MODULE_FILES)):
        if path.suffix in WEIGHT_SUFFIXES or path.name.endswith(".index.json"):
            link = folder / path.relative_to(source)
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(path)
