"""Send images and sounds to a real engine."""

from __future__ import annotations

from typing import Any

import vllm

from .. import protocol
from ..media.samples import as_url_part, conversation, sample_items
from ..protocol import Json, MediaAnswer, MediaRequest, implements
from .engine import as_generations


@implements(protocol.send_media)
def send_media(llm: Any, requests: list[MediaRequest], sampling: Json) -> list[MediaAnswer]:
    """As one batch. They are all prompts, or all conversations for the chat route."""
    params = vllm.SamplingParams(**sampling)
    if requests[0]["is_chat"]:
        outputs = llm.chat(list(map(_as_conversation, requests)), params, use_tqdm=False)
    else:
        outputs = llm.generate(list(map(_as_prompt, requests)), params, use_tqdm=False)
    return [
        {"prompt": list(output.prompt_token_ids), "generation": generation}
        for output, generation in zip(outputs, as_generations(outputs))
    ]


def _as_conversation(request: MediaRequest) -> list[Json]:
    images = sample_items(request["kind"], request["count"], request["rate"])
    return conversation(list(map(as_url_part, images)))


def _as_prompt(request: MediaRequest) -> Json:
    items = sample_items(request["kind"], request["count"], request["rate"])
    # A sound that names its rate is resampled, with a library that vLLM does not require.
    prompt = {"prompt": request["text"], "multi_modal_data": {request["kind"]: items}}
    if request["decoder_prompt"]:
        decoder = {"prompt_token_ids": request["decoder_prompt"]}
        return {"encoder_prompt": prompt, "decoder_prompt": decoder}
    return prompt
