"""Tokens that the tokenizer can produce, and that the embedding table has no row for."""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_compat.core.crash import Crash
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from .model_folder import ModelFolder

# A tokenizer adds these to ordinary text by itself.
ALWAYS_SENT = ("bos_token", "eos_token", "cls_token", "sep_token")


@dataclass
class StrayTokens:
    rows: int
    count: int
    # The one that was sent, which is the likeliest to be met.
    number: int
    text: str
    # False where each has a role, such as padding, that no prompt needs.
    is_needed: bool
    crash: Crash | None = None


def find_stray_tokens(
    job: Job, subject: ModelFolder, send: Callable[[list[int]], object]
) -> StrayTokens | None:
    """Find tokens past the embeddings, and send one to the engine, which may not survive it."""
    sizes = subject.setting("vocab_size")
    if not (sizes and subject.model.has_tokenizer):
        return None
    try:
        found = job.call(protocol.tokens_past(protocol.LLM, max(sizes)))
    except Crash as crash:
        subject.notes.append(f"its tokens were not held against its embeddings ({crash})")
        return None
    if not found["tokens"]:
        return None
    always = {found["roles"].get(role) for role in ALWAYS_SENT}
    used = [(n, text) for n, text in found["tokens"] if text in always or text in found["template"]]
    plain = [(n, text) for n, text in found["tokens"] if text not in found["roles"].values()]
    number, text = (used or plain or found["tokens"])[0]
    stray = StrayTokens(max(sizes), len(found["tokens"]), number, text, bool(used or plain))
    try:
        send([number])
    except Crash as crash:
        stray.crash = crash
    return stray
