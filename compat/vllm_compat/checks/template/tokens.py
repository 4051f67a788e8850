"""Faults that show only with the model's tokenizer."""

import re
from collections.abc import Iterator

from vllm_compat.inputs.models import Model
from .examples import by_capability
from .faults import Rendering, TemplateFault, fault_of
from .renderer import Renderer

TURN_MARKER = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|<(?:start|end)_of_\w+>")


def token_faults(renderer: Renderer, template: str | None) -> Iterator[TemplateFault]:
    """Yield a doubled BOS, an unknown marker and a missing stop. Raises `Crash`."""
    examples = by_capability(renderer.via)
    request, finished = examples["multi-turn"], examples["no-generation-prompt"]
    rendering, last_turn = (renderer.render(r, template) for r in (request, finished))
    text, bos = rendering["text"], renderer.tokenizer["bos"]
    if bos is not None and rendering["first_ids"][:2] == [bos, bos]:
        yield fault_of(
            "template.doubled-bos", Rendering(request, "the beginning-of-sequence token")
        )
    for marker in dict.fromkeys(TURN_MARKER.findall(text)):
        if marker not in renderer.tokenizer["added"] and len(renderer.tokenize(marker)) > 1:
            yield fault_of("template.unknown-marker", Rendering(request, marker, marker))
            break
    _, answer, question = (message["content"] for message in request["messages"])
    # Some templates end the latest answer with another token than earlier ones.
    ending = (
        text.partition(answer)[2].partition(question)[0] + last_turn["text"].partition(answer)[2]
    )
    ids = renderer.tokenize(ending)
    names = {index: token for token, index in renderer.tokenizer["added"].items()}
    special = [names[index] for index in ids if names.get(index, "").strip()]
    stops = {renderer.tokenizer["eos"], *configured_stops(renderer.subject.model)}
    if special and not stops.intersection(ids):
        yield fault_of("template.no-stop", Rendering(request, special[0], special[0]))


def configured_stops(model: Model) -> list[int]:
    """Return the ids on which generation stops, besides the tokenizer's EOS."""
    # vLLM reads config.json's only where there is no generation config.
    configured = (model.optional_json("generation_config.json") or model.config).get("eos_token_id")
    listed = configured if isinstance(configured, list) else [configured]
    return [index for index in listed if isinstance(index, int)]
