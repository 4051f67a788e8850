"""What transformers computes for the same inputs."""

from __future__ import annotations

import functools
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import protocol
from ..positions import spread
from ..protocol import Generation, Json, Reference, Tokens, implements
from .classes import load_config, renamed_config

# More than rounding explains.
MAX_LEAK = 0.01


def trust_options(model_class: str, trust: bool) -> dict[str, bool]:
    return {"trust_remote_code": True} if trust and model_class.startswith("Auto") else {}


def untie(config: Any) -> Any:
    for part in (config, getattr(config, "text_config", config)):
        part.tie_word_embeddings = False
    return config


def forward(model: Any, tokens: Tokens, output: str, answered: int = 0) -> Any:
    """The last `answered` of the tokens are the model's answer to the others."""
    image = inspect.signature(model.forward).parameters.get("pixel_values")
    if image and image.default is image.empty and hasattr(model, "language_model"):
        model = model.language_model  # The whole takes no text without an image.
    batch = {"input_ids": torch.tensor([tokens])}
    if getattr(model.config, "prefix_lm", False):  # Within its prompt, attention goes both ways.
        batch["token_type_ids"] = torch.tensor([[1] * (len(tokens) - answered) + [0] * answered])
    with torch.no_grad():
        try:
            result = model(**batch)
        except RuntimeError:  # Some caches have a dtype of their own, and one pass needs none.
            result = model(**batch, use_cache=False)
    return getattr(result, output)[0].float()


@functools.lru_cache(maxsize=1)
def load_reference(
    folder: Path, model_class: str, dtype: str, trust: bool, untied: bool, adapter: Path | None
) -> tuple[Any, Json]:
    """Return the model, and transformers' report on its tensors."""
    options: Json = {**trust_options(model_class, trust)}
    if untied:
        options["config"] = untie(load_config(folder, trust))
    elif renamed := renamed_config(folder):
        options["config"] = renamed
    # The fused implementations leave out soft caps and sinks.
    options.update(attn_implementation="eager", torch_dtype=getattr(torch, dtype))
    loader = getattr(transformers, model_class)
    model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    if any(map(_mixes_groups_up, model.modules())):
        raise NotImplementedError("without a GPU it mixes up the groups of a state-space layer")
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, str(adapter)).get_base_model()
    return model.eval(), report


def _mixes_groups_up(layer: Any) -> bool:
    """The plain Mamba-2 of some versions deals groups out to heads in turn, not in runs."""
    forward = getattr(type(layer), "torch_forward", None)
    if forward is None or getattr(layer, "n_groups", 1) == 1:
        return False
    return "B.repeat(" in inspect.getsource(forward)


@implements(protocol.loading_report)
def loading_report(reference: Reference) -> dict[str, list[str]]:
    """The names of the tensors that transformers finds "missing" and "unexpected"."""
    _, report = load_reference(**reference)
    return {kind: sorted(report[f"{kind}_keys"]) for kind in ("missing", "unexpected")}


@implements(protocol.log_probabilities)
def log_probabilities(
    reference: Reference, prompts: list[Tokens], answers: list[Generation]
) -> list[Any]:
    """For each step of each answer, the log-probabilities of the same candidates."""
    model, _ = load_reference(**reference)
    if getattr(getattr(model.config, "text_config", None), "cross_attention_layers", None):
        raise NotImplementedError(
            "vLLM runs it as an encoder-decoder, and adds a token to its prompt"
        )
    results: list[Any] = []
    for prompt, answer in zip(prompts, answers):
        said = answer["tokens"][:-1]
        steps = forward(model, prompt + said, "logits", len(said))[len(prompt) - 1 :]
        if not results and reference["dtype"] == "float32":
            if (forward(model, prompt, "logits")[-1] - steps[0]).abs().max() > MAX_LEAK:
                raise NotImplementedError(
                    "its prompt sees later tokens, so one pass cannot score them"
                )
        asked = zip(steps, answer["candidates"])
        results.append([step.log_softmax(-1)[candidates].tolist() for step, candidates in asked])
    return results


@implements(protocol.long_log_probabilities)
def long_log_probabilities(
    reference: Reference, prompts: list[Tokens], answers: list[Generation], stride: int
) -> list[Any]:
    """As `log_probabilities`, for tokens that are spread over many positions."""
    with spread(load_reference(**reference)[0], stride) as seen:
        expected = log_probabilities(reference, prompts, answers)
    if stride > 1 and not seen.calls:
        raise NotImplementedError("it has no rotary layer that takes positions")
    return expected


@implements(protocol.model_outputs)
def model_outputs(
    reference: Reference, folder: Path, inputs: list[Json], states: bool
) -> list[Any]:
    """Hidden states, or else logits, for each "prompt", "text" or "pair".

    `folder` has the tokenizer.
    """
    model, _ = load_reference(**reference)
    outputs = []
    for given in inputs:
        if "prompt" in given:
            batch = {"input_ids": torch.tensor([given["prompt"]])}
        else:
            tokenizer = _tokenizer(folder, reference["trust"])
            batch = dict(tokenizer(*given.get("pair") or [given["text"]], return_tensors="pt"))
            if "pair" not in given:
                batch.pop("token_type_ids", None)
        with torch.no_grad():
            output = (
                model.base_model(**batch).last_hidden_state if states else model(**batch).logits
            )
        outputs.append(output[0].float().tolist())
    return outputs


@implements(protocol.joins_pairs)
def joins_pairs(folder: Path, trust: bool) -> bool:
    """Without a separator, releases join a pair of texts in ways of their own."""
    tokenizer = _tokenizer(folder, trust)
    return tokenizer.sep_token_id in tokenizer("a", "b")["input_ids"]


@functools.cache
def _tokenizer(folder: Path, trust: bool) -> Any:
    return transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust)
