"""Tell whether the model's tokenizer keeps a parser from seeing a marker."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat_worker.serving.differences import reply_differences
from . import markers
from .faults import Exchange
from .trial import Trial


@dataclass(frozen=True)
class TokenizerFault:
    marker: str
    sentence: str
    advice: str


def explain(trial: Trial, exchange: Exchange) -> TokenizerFault | None:
    """Return the tokenizer's part in a fault, if the same turn comes back once that is taken away."""
    if (laid_out := trial.subject.model_folder) is None:
        return None
    if marker := _dropped_as_special(trial, exchange, laid_out.folder):
        return TokenizerFault(
            marker,
            f"The tokenizer marks {marker} as special, so it is dropped before the parser sees it.",
            'Set "special": false on the format\'s markers in tokenizer.json and '
            'tokenizer_config.json, or send "skip_special_tokens": false with each request.',
        )
    seen = markers.tokens_in((trial.writer.prompt_end(None) or "") + exchange.written["text"])
    missing = [m for m in seen if not trial.subject.server.is_one_token(laid_out.folder, m)]
    if missing and _works_with_generated(trial):
        return TokenizerFault(
            missing[0],
            f"The tokenizer has no token for {', '.join(missing)}, and with one the parser works.",
            "Serve the tokenizer that the model was trained with, if that has these markers.",
        )
    return None


def _dropped_as_special(trial: Trial, exchange: Exchange, folder: Path) -> str | None:
    reply, written = exchange.reply, exchange.written
    if isinstance(reply, Crash) or not reply["skips_special_tokens"]:
        return None
    request = {**exchange.request, "skip_special_tokens": False}
    again = trial.send(request, written, exchange.chunk)
    if isinstance(again, Crash):
        return None
    if reply_differences(request, written, again).keys() & {exchange.aspect, "error"}:
        return None
    got = reply["content"] + reply["reasoning"]
    absent = (marker for marker in markers.tokens_in(written["text"]) if marker not in got)
    return next((m for m in absent if trial.subject.server.is_one_token(folder, m)), None)


def _works_with_generated(trial: Trial) -> bool:
    tokenizer = trial.subject.generated(trial.parsers.tool is not None)[0]
    with contextlib.suppress(Untested):
        return Trial(trial.subject, trial.parsers, tokenizer).error is None
    return False
