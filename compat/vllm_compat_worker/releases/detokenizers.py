"""Turn a model's tokens into text one at a time, as the release's engine does."""

from __future__ import annotations

import types
from typing import Any

from .server_api import has_second_engine, part


def detokenize(tokenizer: Any, prompt: list[int], answer: list[int], sampling: Any) -> str:
    """Return the text that a client gets when the model writes `answer` after `prompt`."""
    if has_second_engine():
        request = types.SimpleNamespace(
            request_id="",
            prompt=None,
            prompt_embeds=None,
            prompt_token_ids=list(prompt),
            sampling_params=sampling,
        )
        kind = part("IncrementalDetokenizer", "v1.engine.detokenizer")
        detokenizer = kind.from_new_request(tokenizer, request)
        detokenizer.update(list(answer), False)
        return str(detokenizer.output_text)
    step = part("detokenize_incrementally", "transformers_utils.detokenizer")
    switches = sampling.skip_special_tokens, sampling.spaces_between_special_tokens
    ids, text, pieces, offsets = list(prompt), "", None, [0, 0]
    for token in answer:
        ids.append(token)
        new_pieces, new_text, *offsets = step(tokenizer, ids, pieces, *offsets, *switches)
        text, pieces = text + new_text, [*(pieces or ()), *new_pieces]
    return text
