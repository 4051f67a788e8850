"""Tell whether the model's tokenizer keeps a parser from seeing a marker."""

import contextlib
from dataclasses import replace
from pathlib import Path

from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat_worker.serving.differences import reply_differences
from . import markers
from .faults import Exchange, ReplyFault
from .trial import Trial

UNMARK = (
    'Set "special": false on the format\'s markers in tokenizer.json and tokenizer_config.json, '
    'or send "skip_special_tokens": false with each request.'
)
RESTORE = "Serve the tokenizer that the model was trained with, if that has these markers."


def explained(trial: Trial, fault: ReplyFault) -> ReplyFault:
    """Return an error as the tokenizer's, if the turn comes back once its part is taken away."""
    laid_out, exchange = trial.subject.model_folder, fault.evidence
    if laid_out is None or not fault.is_error:
        return fault
    if marker := _dropped_as_special(trial, exchange, laid_out.folder):
        why = f"marks {marker} as special, so it is dropped before the parser sees it"
        advice = UNMARK
    else:
        seen = markers.tokens_in((trial.writer.prompt_end(None) or "") + exchange.written["text"])
        missing = [m for m in seen if not trial.subject.server.is_one_token(laid_out.folder, m)]
        if not (missing and _works_with_generated(trial)):
            return fault
        why = f"has no token for {', '.join(missing)}, and with one the parser works"
        marker, advice = missing[0], RESTORE
    message = f"{fault.message} The tokenizer {why}."
    return replace(fault, message=message, layer="checkpoint", name=marker, advice=advice)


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
