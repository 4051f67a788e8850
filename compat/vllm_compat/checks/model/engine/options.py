"""The engine options and prompts with which a subject is tried."""

import random
from typing import Any

from vllm_compat.core.errors import Unsupported, Untested, nearest
from vllm_compat.runtime.gpus import Gpu
from .gpu_memory import with_memory_share
from .model_folder import POSITION_KEYS, ModelFolder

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


def engine_options(subject: ModelFolder, gpu: Gpu | None, known: list[str]) -> dict[str, Any]:
    own, needed = subject.model.options, needed_options(subject, known)
    if any(name.endswith("_parallel_size") and size != 1 for name, size in own.items()):
        raise Untested(
            "Parallel engines need several GPUs, and a cell gets at most one; try --for-gpu."
        )
    if gpu is None and own.get("enforce_eager") is False:
        raise Untested(
            "Compiled and graph-captured engines need a GPU; leave out enforce_eager, or try --for-gpu."
        )
    options: dict[str, Any] = {
        "dtype": _dtype(subject, gpu),
        "enforce_eager": True,
        "max_num_seqs": len(PROMPT_LENGTHS),
    }
    if subject.media and subject.settings.get("is_encoder_decoder"):
        del options["max_num_seqs"]  # It bounds a batch, which one sound must fit.
    if "max_model_len" not in own:
        options.update(max_model_len=context_of(subject), num_gpu_blocks_override=CACHE_BLOCKS)
    if subject.no_reference and not subject.model.real_weights:
        options["load_format"] = "dummy"
    options.update({**needed, **own})
    return with_memory_share(subject, options, gpu) if gpu else options


def at_own_length(subject: ModelFolder, options: dict[str, Any]) -> dict[str, Any]:
    """`options` without the limits by which we keep an engine small."""
    ours = {"max_model_len", "max_num_seqs", "num_gpu_blocks_override"} - {*subject.model.options}
    return {name: value for name, value in options.items() if name not in ours}


def needed_options(subject: ModelFolder, known: list[str]) -> dict[str, Any]:
    """The options without which the folder would not start anywhere. Checks the user's too."""
    for name in subject.model.options.keys() - set(known):
        hint = f" (it has {match!r})" if (match := nearest(name, known)) else ""
        raise Unsupported(f"This release has no engine option {name!r}{hint}.")
    trust = {"trust_remote_code": True} if subject.trust else {}
    return {**trust, **_in_place_of_files(subject, known)}


def _in_place_of_files(subject: ModelFolder, known: list[str]) -> dict[str, Any]:
    """Options that say what a published checkpoint says in files that this model lacks."""
    model, options = subject.model, dict[str, Any]()
    # Embedding models come with sentence-transformers' files.
    is_embedder = model.kind == "embed" and not subject.settings.get("is_encoder_decoder")
    if model.folder is None and is_embedder and not model.options.keys() & TASK_OPTIONS:
        options.update({"runner": "pooling"} if "runner" in known else {"task": "embed"})
    if subject.lacks_processor:
        text_only = {"language_model_only": True}
        no_media = {"limit_mm_per_prompt": dict.fromkeys(("image", "video", "audio"), 0)}
        options.update(text_only if text_only.keys() <= set(known) else no_media)
    return {name: value for name, value in options.items() if name in known}


def _dtype(subject: ModelFolder, gpu: Gpu | None) -> str:
    if gpu is None:
        return "float32"
    # Models trained in bfloat16 can overflow float16, but cards before Ampere lack it.
    trained_in = subject.config.get("dtype") or subject.config.get("torch_dtype")
    if gpu.capability >= (8, 0):
        return "float16" if trained_in == "float16" and subject.takes_float16 else "bfloat16"
    return "float16" if subject.takes_float16 else "float32"


def context_of(subject: ModelFolder) -> int:
    sentence_limit = subject.model.optional_json("sentence_bert_config.json").get("max_seq_length")
    limits = [
        *subject.setting(*POSITION_KEYS),
        sentence_limit,
        subject.model.options.get("max_model_len"),
    ]
    return min([CONTEXT, *(limit for limit in limits if type(limit) is int and limit > 0)])


def prompts_for(subject: ModelFolder, seed: int = 0) -> list[list[int]]:
    # The first engine only approximates a window as it decodes, so these stay inside it.
    span = min([context_of(subject), *filter(None, subject.setting("sliding_window"))])
    room = max(span - SAMPLING["max_tokens"] - 3, 1)
    return random_prompts(subject, [min(length, room) for length in PROMPT_LENGTHS], seed)


def random_prompts(subject: ModelFolder, lengths: list[int], seed: int) -> list[list[int]]:
    vocabulary = min(subject.setting("vocab_size"), default=PROMPT_TOKENS.stop)
    special = {
        v for key, v in subject.settings.items() if key.endswith("_token_id") and type(v) is int
    }
    tokens = sorted({token % vocabulary for token in PROMPT_TOKENS} - special)
    generator = random.Random(seed)
    return [generator.choices(tokens, k=length) for length in lengths]
