"""What transformers computes for the same tokens."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers

from .miniature import trust_options
from .plain import forward, load_reference

# More than rounding explains.
MAX_LEAK = 0.01
loaded: dict[str, Any] = {}


def load(
    folder: str,
    model_class: str,
    dtype: str,
    trust: bool,
    untied: bool = False,
    adapter: str | None = None,
) -> dict[str, Any]:
    options = {"torch_dtype": getattr(torch, dtype), **trust_options(model_class, trust)}
    loaded["model"], report = load_reference(Path(folder), model_class, untied, adapter, **options)
    loaded["test_causality"] = dtype == "float32"
    return {kind: sorted(report[f"{kind}_keys"]) for kind in ("missing", "unexpected")}


def log_probabilities(prompt: list[int], tokens: list[int], asked: list[list[int]]) -> list[Any]:
    """For each generated token, the log-probabilities of the `asked` candidates at its step."""
    steps = forward(loaded["model"], prompt + tokens[:-1], "logits")[len(prompt) - 1 :]
    if loaded.pop("test_causality", False):
        alone = forward(loaded["model"], prompt, "logits")[-1]
        if (alone - steps[0]).abs().max() > MAX_LEAK:
            raise ValueError("its prompt sees later tokens, so one pass cannot score them")
    return [step.log_softmax(-1)[candidates].tolist() for step, candidates in zip(steps, asked)]


def logits(prompt: list[int]) -> Any:
    return forward(loaded["model"], prompt, "logits").tolist()


def hidden_states(prompt: list[int]) -> Any:
    return forward(loaded["model"].base_model, prompt, "last_hidden_state").tolist()


def load_tokenizer(folder: str, trust: bool) -> None:
    transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
