"""The engine options, with the share of a card's memory, and the prompts that a model is tried with."""

import math
import random
import re
from typing import Any

from vllm_compat.checks.script import Name
from vllm_compat.core.errors import NoUsableGpu, Unsupported, Untested, nearest
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime import gpus
from vllm_compat.runtime.gpus import GIB, Gpu
from .folder import POSITION_KEYS, ModelFolder

CONTEXT = 64
# They straddle the smallest cache blocks, and make a batch of unequal lengths.
PROMPT_LENGTHS = (5, 14, 37)
# Ordinary tokens in most vocabularies, the generated one included.
PROMPT_TOKENS = range(110, 250)
SAMPLING = {
    "temperature": 0,
    "max_tokens": 4,
    "logprobs": 5,
    "ignore_eos": True,
    "detokenize": False,
}
TASK_OPTIONS = {"task", "runner", "convert"}
CACHE_BLOCKS = 128
OVERHEAD_BYTES = 4 * GIB
GRAPH_BYTES = 3 * GIB
MAX_SHARE = 0.98
# Without `max_num_seqs`, vLLM samples this many sequences at once as it measures its memory.
DEFAULT_SEQUENCES = 1024
# Sampling keeps about ten float32 copies of the logits.
BYTES_PER_LOGIT = 40
BLOCK_TOKENS = 16


def engine_options(files: ModelFolder, gpu: Gpu | None, known: list[str]) -> dict[str, Any]:
    """Return the user's options, over ours that keep an engine small and its results exact."""
    users, needed = files.model.options, needed_options(files, known)
    if any(name.endswith("_parallel_size") and size != 1 for name, size in users.items()):
        raise Untested(
            "Parallel engines need several GPUs, and a cell gets at most one; try --for-gpu."
        )
    if gpu is None and users.get("enforce_eager") is False:
        raise Untested(
            "Compiled and graph-captured engines need a GPU; leave out enforce_eager, or try --for-gpu."
        )
    options: dict[str, Any] = {"dtype": _dtype(files, gpu), "max_num_seqs": len(PROMPT_LENGTHS)}
    if files.media and files.settings.get("is_encoder_decoder"):
        del options["max_num_seqs"]  # It bounds a batch, which one sound must fit.
    if "max_model_len" not in users:
        options["max_model_len"] = context_of(files)
    if gpu is None:  # On a GPU these would skip compilation, graphs and the sizing of the cache.
        options["enforce_eager"] = True
        options.update(
            {} if "max_model_len" in users else {"num_gpu_blocks_override": CACHE_BLOCKS}
        )
    if gpu is None and _is_latent_hybrid(files):  # Only the CPU refuses the cache for these.
        options["enable_prefix_caching"] = False
    if files.no_reference and not files.model.real_weights:
        options["load_format"] = "dummy"
    options.update({**needed, **users})
    return with_memory_share(files, options, gpu) if gpu else options


def _is_latent_hybrid(files: ModelFolder) -> bool:
    text = {**files.settings, **(files.settings.get("text_config") or {})}
    is_recurrent = any(
        text[key] for key in text if re.search("linear_|short_conv|layer_group", key)
    )
    return bool(text.get("kv_lora_rank")) and is_recurrent


def at_own_length(files: ModelFolder, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` without the limits by which we keep an engine small."""
    ours = {"max_model_len", "max_num_seqs", "num_gpu_blocks_override"} - {*files.model.options}
    return {name: value for name, value in options.items() if name not in ours}


def portable(options: dict[str, Any], model: Model, gpu: Gpu | None) -> dict[str, Any]:
    """Return the options for a script: it chooses the dtype and memory share again for its card."""
    if gpu is None:
        return options
    needed = int(options["gpu_memory_utilization"] * gpu.memory)
    chosen = {
        "dtype": Name(f"dtype_here({options['dtype']!r})"),
        "gpu_memory_utilization": Name(f"share_here({needed:_})"),
    }
    return {**options, **{name: code for name, code in chosen.items() if name not in model.options}}


def needed_options(
    files: ModelFolder, known: list[str], with_media: bool = False
) -> dict[str, Any]:
    """Return the options without which the folder would not start anywhere.

    Raises `Unsupported` if the user gave an option that the release does not have.
    """
    for name in files.model.options.keys() - set(known):
        hint = f" (it has {match!r})" if (match := nearest(name, known)) else ""
        raise Unsupported(f"This release has no engine option {name!r}{hint}.")
    trust = {"trust_remote_code": True} if files.trust else {}
    return {**trust, **_in_place_of_files(files, known, with_media)}


def _in_place_of_files(files: ModelFolder, known: list[str], with_media: bool) -> dict[str, Any]:
    """Return options that say what a published checkpoint says in files that this model lacks."""
    model, options = files.model, dict[str, Any]()
    # Embedding models come with sentence-transformers' files.
    is_embedder = model.kind == "embed" and not files.settings.get("is_encoder_decoder")
    if model.folder is None and is_embedder and not model.options.keys() & TASK_OPTIONS:
        options.update({"runner": "pooling"} if "runner" in known else {"task": "embed"})
    if files.lacks_processor and not with_media:
        text_only = {"language_model_only": True}
        no_media = {"limit_mm_per_prompt": dict.fromkeys(("image", "video", "audio"), 0)}
        options.update(text_only if text_only.keys() <= set(known) else no_media)
    return {name: value for name, value in options.items() if name in known}


def _dtype(files: ModelFolder, gpu: Gpu | None) -> str:
    if gpu is None:
        return "float32"
    # Cards before Ampere lack bfloat16, and their users must ask for float16.
    dtype = files.served_dtype or "bfloat16"
    return "float16" if dtype == "bfloat16" and gpu.capability < (8, 0) else dtype


def context_of(files: ModelFolder) -> int:
    sentence_limit = files.model.optional_json("sentence_bert_config.json").get("max_seq_length")
    limits = [
        *files.setting(*POSITION_KEYS),
        sentence_limit,
        files.model.options.get("max_model_len"),
    ]
    return min([CONTEXT, *(limit for limit in limits if type(limit) is int and limit > 0)])


def prompts_for(files: ModelFolder, seed: int = 0) -> list[list[int]]:
    # The first engine only approximates a window as it decodes, so these stay inside it.
    span = min([context_of(files), *filter(None, files.setting("sliding_window"))])
    room = max(span - SAMPLING["max_tokens"] - 3, 1)
    return random_prompts(files, [min(length, room) for length in PROMPT_LENGTHS], seed)


def random_prompts(files: ModelFolder, lengths: list[int], seed: int) -> list[list[int]]:
    vocabulary = min(files.setting("vocab_size"), default=PROMPT_TOKENS.stop)
    special = {
        v for key, v in files.settings.items() if key.endswith("_token_id") and type(v) is int
    }
    tokens = sorted({token % vocabulary for token in PROMPT_TOKENS} - special)
    generator = random.Random(seed)
    return [generator.choices(tokens, k=length) for length in lengths]


def with_memory_share(files: ModelFolder, options: dict[str, Any], gpu: Gpu) -> dict[str, Any]:
    """Add `gpu_memory_utilization`, unless the user set it. Raises if the card cannot spare it."""
    asked = files.model.options.get("gpu_memory_utilization")
    needed = max(
        needed_bytes(files, options), asked * gpu.memory if isinstance(asked, float) else 0
    )
    if needed > (free := min(gpus.free_memory(gpu), gpu.memory * MAX_SHARE)):
        sizes = f"{needed / GIB:.1f} GiB, and the {gpu} can spare {free / GIB:.1f} GiB"
        raise NoUsableGpu(f"This cell needs {sizes}.")
    share = asked or min(math.ceil((needed + files.used_by_others) / gpu.memory * 100) / 100, 1.0)
    return {**options, "gpu_memory_utilization": share}


def needed_bytes(files: ModelFolder, options: dict[str, Any]) -> float:
    """Return a generous estimate for the folder as it is laid out, shrunk or not."""
    config = {**files.settings, **files.config}
    config.update(files.settings.get("text_config") or {})
    config.update(files.config.get("text_config") or {})

    def size(*names: str) -> int:
        return next((config[name] for name in names if type(config.get(name)) is int), 0)

    width = 4 if options["dtype"] in ("float32", "float") else 2
    weights = files.parameters * width
    if files.model.real_weights and not weights:  # transformers could not count them.
        stored = Weights(files.model).tensors.values()
        weights = sum(tensor.tensor.size for tensor in stored) * width // 2
    tokens, sequences = options.get("max_model_len"), options.get("max_num_seqs")
    if type(tokens) is not int or tokens < 1:
        tokens = size(*POSITION_KEYS)
    hidden = size("hidden_size", "n_embd", "d_model")
    heads = size("num_attention_heads", "n_head") or 1
    kv_width = (size("num_key_value_heads") or heads) * (size("head_dim") or hidden // heads)
    cached = max(tokens, (options.get("num_gpu_blocks_override") or CACHE_BLOCKS) * BLOCK_TOKENS)
    cache = cached * size("num_hidden_layers", "n_layer") * 2 * kv_width * width
    forward = tokens * (3 * (size("intermediate_size") or 4 * hidden) + 4 * hidden) * width
    logits = (sequences if type(sequences) is int else DEFAULT_SEQUENCES) * size("vocab_size")
    graphs = 0 if options.get("enforce_eager") else GRAPH_BYTES
    return float(
        1.1 * weights + cache + forward + logits * BYTES_PER_LOGIT + graphs + OVERHEAD_BYTES
    )
