"""What transformers computes for texts and pairs, which clients send in place of tokens."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from . import reference


def joins_pairs(folder: str, trust: bool) -> bool:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    # Without a separator, releases join a pair in ways of their own.
    return tokenizer.sep_token_id in tokenizer("a", "b")["input_ids"]


def outputs(folder: str, trust: bool, inputs: list[dict[str, Any]], states: bool) -> list[Any]:
    tokenizer = None
    if any("prompt" not in given for given in inputs):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    model = reference.loaded["model"]
    return [output_for(model, tokenizer, given, states).tolist() for given in inputs]


def output_for(model: Any, tokenizer: Any, given: dict[str, Any], states: bool) -> Any:
    if "prompt" in given:
        inputs = {"input_ids": torch.tensor([given["prompt"]])}
    else:
        inputs = dict(tokenizer(*given.get("pair") or [given["text"]], return_tensors="pt"))
        if "pair" not in given:
            inputs.pop("token_type_ids", None)
    with torch.no_grad():
        output = model.base_model(**inputs).last_hidden_state if states else model(**inputs).logits
    return output[0].float()
