"""What sentence-transformers computes for a model."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

import torch

from .. import protocol
from ..protocol import Json, SentenceModel, implements
from .libraries import keep_apart


@implements(protocol.draw_dense_weights)
def draw_dense_weights(folder: Path, path: str) -> None:
    """Give the Dense module in this folder beneath the model's random weights."""
    from safetensors.torch import save_file

    config = json.loads((folder / path / "config.json").read_bytes())
    torch.manual_seed(0)
    layer = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    tensors = {f"linear.{name}": tensor for name, tensor in layer.state_dict().items()}
    save_file(tensors, folder / path / "model.safetensors")


@implements(protocol.describe_sentence_model)
def describe_sentence_model(folder: Path, trust: bool, scores_pairs: bool) -> SentenceModel:
    model = _load(folder, trust, scores_pairs, "float32")
    activation = type(getattr(model, "activation_fn", None))
    pooling = [m for m in model.modules() if type(m).__name__ == "Pooling"]
    return {
        "max_length": getattr(model, "max_seq_length", None),
        "prompts": {name: text for name, text in getattr(model, "prompts", {}).items() if text},
        "default_prompt": getattr(model, "default_prompt_name", None),
        "pools_prompt": all(getattr(module, "include_prompt", True) for module in pooling),
        "dimensions": getattr(model, "truncate_dim", None),
        "similarity": str(getattr(model, "similarity_fn_name", None) or "cosine"),
        "activation": f"{activation.__module__}.{activation.__name__}",
    }


@implements(protocol.encode_sentences)
def encode_sentences(
    folder: Path, trust: bool, dtype: str, texts: list[str], prompt: str, dimensions: int | None
) -> list[Json]:
    """Each answer has its "prompt" ids and its "values". Only the given prompt and size count."""
    model = _load(folder, trust, False, dtype)
    saved, model.truncate_dim = model.truncate_dim, dimensions
    vectors = model.encode(texts, prompt=prompt, convert_to_tensor=True).float().tolist()
    model.truncate_dim = saved
    ids = (model.tokenize([prompt + text])["input_ids"][0].tolist() for text in texts)
    return [{"prompt": some, "values": vector} for some, vector in zip(ids, vectors)]


@implements(protocol.score_sentences)
def score_sentences(folder: Path, trust: bool, dtype: str, pairs: list[list[str]]) -> list[Json]:
    scores = _load(folder, trust, True, dtype).predict(pairs, convert_to_tensor=True)
    return [{"values": [score]} for score in scores.float().tolist()]


@functools.lru_cache(maxsize=1)
def _load(folder: Path, trust: bool, scores_pairs: bool, dtype: str) -> Any:
    keep_apart()
    import sentence_transformers as library

    kind = library.CrossEncoder if scores_pairs else library.SentenceTransformer
    # The fused implementations leave out soft caps and sinks.
    options = {"torch_dtype": getattr(torch, dtype), "attn_implementation": "eager"}
    return kind(str(folder), device="cpu", trust_remote_code=trust, model_kwargs=options)
