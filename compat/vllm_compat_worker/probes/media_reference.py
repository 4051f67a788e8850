"""What transformers' own processor and model make of images and sounds."""

from __future__ import annotations

import collections
import contextlib
import inspect
import math
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import protocol
from ..comparing import largest_gap
from ..media import settings
from ..media.samples import QUESTION, conversation, sample_items
from ..protocol import (
    Json,
    MediaAnswer,
    MediaExpectation,
    MediaRequest,
    Reference,
    Tokens,
    implements,
)
from .processors import load_processor
from .reference import MAX_LEAK, load_reference

MEDIA_INPUTS = {"image": "pixel|image|patches", "audio": "input_features|input_values|audio"}
# The roles of the tokens that templates put around a placeholder.
MARKERS = {
    "image": [("vision_start", "vision_end"), ("image_start", "image_end")],
    "audio": [("audio_start", "audio_end"), ("audio_bos", "audio_eos")],
}
# These mark the tokens that attend to each other in both directions, or else those that have
# positions on several axes.
TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")
DECODER_TOKENS = [110, 120, 130]


class MissingPlaceholder(ValueError):
    """The processor and the config disagree about the token that stands for an item."""


@implements(protocol.media_taken)
def media_taken(model_class: str, kinds: list[str]) -> list[str]:
    """Those of `kinds` that the class takes, as far as its signature says."""
    forward = getattr(getattr(transformers, model_class), "forward", None)
    names = list(inspect.signature(forward).parameters) if forward else []
    if "input_ids" not in names and "decoder_input_ids" not in names:
        return kinds
    return [kind for kind in kinds if re.search(MEDIA_INPUTS[kind], " ".join(names))]


@implements(protocol.media_requests)
def media_requests(
    folder: Path, trust: bool, most: dict[str, int], with_template: bool
) -> list[MediaRequest]:
    """For each kind, a prompt with one item and so on up to `most`."""
    processor, config = load_processor(folder, trust), settings.flat_config(folder, trust)
    requests = []
    for kind, count in ((k, n + 1) for k in most for n in range(most[k])):
        request = MediaRequest(
            kind=kind,
            count=count,
            rate=_sampling_rate(processor),
            text="",
            decoder_prompt=[],
            length=config.get("max_source_positions", 0),
            is_templated=False,
            is_chat=False,
        )
        if config.get("is_encoder_decoder") and kind == "audio":
            request["decoder_prompt"] = [config["decoder_start_token_id"], *DECODER_TOKENS]
        else:
            rendered = _rendered(processor, request) if with_template else None
            request["text"] = rendered or _plain_text(processor, config, request)
            request["is_templated"] = rendered is not None
            request["length"] = _processed(processor, request)["input_ids"].shape[1]
        requests.append(request)
    return requests


def _sampling_rate(processor: Any) -> int:
    parts = (getattr(processor, name, None) for name in ("feature_extractor", "audio_processor"))
    return next((part.sampling_rate for part in parts if hasattr(part, "sampling_rate")), 0)  # type: ignore[union-attr]


def _placeholder(processor: Any, kind: str) -> str:
    return str(getattr(processor, f"{kind}_token", None) or "")


def _rendered(processor: Any, request: MediaRequest) -> str | None:
    """The model's own template, if it has one that knows this kind of media."""
    kind = request["kind"]
    messages = conversation([{"type": kind, kind: "sample"}] * request["count"])
    for owner in (processor, processor.tokenizer):
        with contextlib.suppress(Exception):
            text = owner.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            if _placeholder(processor, kind) in text:
                return str(text)
    return None


def _plain_text(processor: Any, config: Json, request: MediaRequest) -> str:
    one, ids = _placeholder(processor, request["kind"]), settings.token_ids(config)
    bare: MediaRequest = {**request, "count": 1, "text": one + QUESTION}
    with contextlib.suppress(Exception):  # Some put the placeholders in by themselves.
        without: MediaRequest = {**bare, "text": QUESTION}
        if _repeated(processor, _processed(processor, without), without) is not None:
            return QUESTION
    made = []
    with contextlib.suppress(ValueError):  # Some processors insist on the markers.
        made = _processed(processor, bare)["input_ids"][0].tolist()
    for roles in MARKERS[request["kind"]]:
        numbers = [ids[f"{role}_token"] for role in roles if f"{role}_token" in ids]
        if len(numbers) == len(roles) and numbers[0] not in made:
            start, end = processor.tokenizer.convert_ids_to_tokens(numbers)
            one = f"{start}{one}{end}"
            break
    return "See" + "and".join([one] * request["count"]) + QUESTION


def _processed(processor: Any, request: MediaRequest) -> Json:
    items = sample_items(request["kind"], request["count"], request["rate"])
    if request["kind"] == "image":
        given = {"text": [request["text"]], "return_tensors": "pt"}
        # vLLM prepares each image by itself, and some processors do so only for a flat list.
        with contextlib.suppress(ValueError):
            return dict(processor(images=items, **given))
        return dict(processor(images=[items], **given))
    sound = {"sampling_rate": request["rate"], "return_tensors": "pt"}
    if request["decoder_prompt"]:
        return dict(processor.feature_extractor(items, **sound))
    name = "audio" if "audio" in inspect.signature(processor.__call__).parameters else "audios"
    return dict(processor(text=[request["text"]], **{name: items}, **sound))


@implements(protocol.placeholder_ids)
def placeholder_ids(folder: Path, trust: bool, requests: list[MediaRequest]) -> dict[str, int]:
    """By kind, the id that the processor repeats in an item's place."""
    processor = load_processor(folder, trust)
    found = {r["kind"]: _repeated(processor, _processed(processor, r), r) for r in requests}
    return {kind: number for kind, number in found.items() if number is not None}


def _repeated(processor: Any, inputs: Json, request: MediaRequest) -> int | None:
    if "input_ids" not in inputs:
        return None
    counts = collections.Counter(inputs["input_ids"][0].tolist())
    counts.subtract(processor.tokenizer.encode(request["text"]))
    number, added = counts.most_common(1)[0]
    return int(number) if added > 1 else None


@implements(protocol.unstated_sections)
def unstated_sections(reference: Reference) -> list[int] | None:
    """How transformers splits its rotation among an image's axes, if the config does not say."""
    if "mrope_section" in (reference["folder"] / "config.json").read_text():
        return None
    model, _ = load_reference(**reference)
    sections = (getattr(module, "mrope_section", None) for module in model.modules())
    return next((list(found) for found in sections if found), None)


@implements(protocol.media_log_probabilities)
def media_log_probabilities(
    reference: Reference,
    folder: Path,
    requests: list[MediaRequest],
    answers: list[MediaAnswer],
    is_causal: bool,
) -> list[MediaExpectation]:
    """What transformers has for each request. Without `answers` it only runs the prompts.

    `folder` has the processor. With `is_causal`, the tokens of an image see only earlier ones.
    """
    model, _ = load_reference(**reference)
    processor = load_processor(folder, reference["trust"])
    ids = settings.token_ids(settings.flat_config(reference["folder"], reference["trust"]))
    has_axes = any(hasattr(module, "get_rope_index") for module in model.modules())
    results: list[MediaExpectation] = []
    for index, request in enumerate(requests):
        inputs = _processed(processor, request)
        processed = request["decoder_prompt"] or inputs["input_ids"][0].tolist()
        repeated, named = _repeated(processor, inputs, request), ids.get(f"{request['kind']}_token")
        is_marked = any(inputs[name].any() for name in TYPE_INPUTS if name in inputs)
        sees_ahead = is_marked and not has_axes
        if is_causal:
            inputs.update({name: inputs[name] * 0 for name in TYPE_INPUTS if name in inputs})
        answer = answers[index] if answers else None
        prompt = answer["prompt"] if answer else processed
        counts = processed.count(repeated), prompt.count(repeated)  # type: ignore[arg-type]
        if answer and counts[0] == counts[1]:
            values = _scores(model, inputs, processed, answer, {repeated, *ids.values()})
            gap = largest_gap(answer["generation"]["values"][: len(values)], values)
        else:
            _media_logits(model, inputs, processed, processed)
            values, gap = [], math.inf
        if repeated is not None and named is not None and named not in processed:  # It was ignored.
            raise MissingPlaceholder(
                f"the prompt lacks the config's {request['kind']} token, {named}"
            )
        results.append(
            {
                "prompt": processed,
                "placeholders": list(counts),
                "sees_ahead": sees_ahead,
                "values": values,
                "gap": gap,
            }
        )
    return results


def _scores(
    model: Any, inputs: Json, processed: Tokens, answer: MediaAnswer, special: set[int | None]
) -> list[list[float]]:
    prompt, generation = answer["prompt"], answer["generation"]
    later = generation["tokens"][:-1]
    # A placeholder that random weights generate would be taken for part of an image.
    later = later[: next((n for n, token in enumerate(later) if token in special), len(later))]
    steps = _media_logits(model, inputs, processed, prompt + later, len(later) + 1)
    if later and any(name in inputs for name in TYPE_INPUTS):
        if (_media_logits(model, inputs, processed, prompt)[0] - steps[0]).abs().max() > MAX_LEAK:
            raise NotImplementedError("its prompt sees later tokens, so one pass cannot score them")
    asked = zip(steps, generation["candidates"])
    return [step.log_softmax(-1)[candidates].tolist() for step, candidates in asked]


def _media_logits(
    model: Any, inputs: Json, processed: Tokens, tokens: Tokens, last: int = 1
) -> Any:
    """Run `tokens` in place of the `processed` ones, with what the processor says of each."""
    given = {
        name: value.to(model.dtype)
        if torch.is_tensor(value) and value.is_floating_point()
        else value
        for name, value in inputs.items()
        if name != "labels"
    }
    if "input_ids" in given:
        places = {token: n for n, token in enumerate(processed)}
        like = [
            n if processed[n : n + 1] == [t] else places.get(t, -1) for n, t in enumerate(tokens)
        ]
        for name, value in given.items():
            is_by_token = torch.is_tensor(value) and value.shape[:2] == (1, len(processed))
            if is_by_token and not value.is_floating_point():
                given[name] = value[:, like]
    given["input_ids" if "input_ids" in given else "decoder_input_ids"] = torch.tensor([tokens])
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        given["logits_to_keep"] = last
    with torch.no_grad():
        return model(**given).logits[0, -last:].float()
