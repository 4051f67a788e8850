"""The engine options and prompts with which a model is tried."""

import random
from typing import Any

from vllm_compat.checks.script import Name
from vllm_compat.core.errors import Unsupported, Untested, nearest
from vllm_compat.inputs.models import Model
from vllm_compat.runtime.gpus import Gpu
from .folder import POSITION_KEYS, ModelFolder
from .gpu_memory import with_memory_share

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
    options: dict[str, Any] = {
        "dtype": _dtype(files, gpu),
        "enforce_eager": True,
        "max_num_seqs": len(PROMPT_LENGTHS),
    }
    if files.media and files.settings.get("is_encoder_decoder"):
        del options["max_num_seqs"]  # It bounds a batch, which one sound must fit.
    if "max_model_len" not in users:
        options.update(max_model_len=context_of(files), num_gpu_blocks_override=CACHE_BLOCKS)
    if files.no_reference and not files.model.real_weights:
        options["load_format"] = "dummy"
    options.update({**needed, **users})
    return with_memory_share(files, options, gpu) if gpu else options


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


def needed_options(files: ModelFolder, known: list[str]) -> dict[str, Any]:
    """Return the options without which the folder would not start anywhere.

    Raises `Unsupported` if the user gave an option that the release does not have.
    """
    for name in files.model.options.keys() - set(known):
        hint = f" (it has {match!r})" if (match := nearest(name, known)) else ""
        raise Unsupported(f"This release has no engine option {name!r}{hint}.")
    trust = {"trust_remote_code": True} if files.trust else {}
    return {**trust, **_in_place_of_files(files, known)}


def _in_place_of_files(files: ModelFolder, known: list[str]) -> dict[str, Any]:
    """Return options that say what a published checkpoint says in files that this model lacks."""
    model, options = files.model, dict[str, Any]()
    # Embedding models come with sentence-transformers' files.
    is_embedder = model.kind == "embed" and not files.settings.get("is_encoder_decoder")
    if model.folder is None and is_embedder and not model.options.keys() & TASK_OPTIONS:
        options.update({"runner": "pooling"} if "runner" in known else {"task": "embed"})
    if files.lacks_processor:
        text_only = {"language_model_only": True}
        no_media = {"limit_mm_per_prompt": dict.fromkeys(("image", "video", "audio"), 0)}
        options.update(text_only if text_only.keys() <= set(known) else no_media)
    return {name: value for name, value in options.items() if name in known}


def _dtype(files: ModelFolder, gpu: Gpu | None) -> str:
    if gpu is None:
        return "float32"
    # Models trained in bfloat16 can overflow float16, but cards before Ampere lack it.
    trained_in = files.config.get("dtype") or files.config.get("torch_dtype")
    if gpu.capability >= (8, 0):
        return "float16" if trained_in == "float16" and files.takes_float16 else "bfloat16"
    return "float16" if files.takes_float16 else "float32"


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
