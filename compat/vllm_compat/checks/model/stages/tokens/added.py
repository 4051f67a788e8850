"""Tokens that were added for training, and that the served tokenizer no longer has."""

from collections.abc import Iterator

from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import assertion, literal
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import HANDLER, SavedTokenizer
from ...stage import Subject

LOST = "AssertionError: the served tokenizer lacks a token of the model"
# Embeddings are padded to a multiple of at least this, for speed.
SMALLEST_PADDING = 8


def faults(subject: Subject, saved: SavedTokenizer) -> Iterator[Fault[None]]:
    """Yield a fault if a file lists a token that is not served, or the config shows that one was lost."""
    model, listed = subject.model, saved["listed_only"]
    size, served = subject.server.call(protocol.served_vocabulary(HANDLER, list(listed)))
    rows = max(subject.full.files.setting("vocab_size"), default=size)
    if lost := {text: n for text, n in listed.items() if served[text] != n and n < rows}:
        yield _listed_and_lost(subject, lost, served)
        return
    stops = model.optional_json("generation_config.json").get("eos_token_id")
    stops = [*(stops if isinstance(stops, list) else [stops]), model.config.get("eos_token_id")]
    nameless = [n for n in stops if type(n) is int and size <= n < rows]
    is_resized = rows > size and rows % SMALLEST_PADDING
    if model.kind == "generate" and model.has_weights and (nameless or is_resized):
        stop = f", and the model ends its answers with id {nameless[0]}" if nameless else ""
        script = subject.server.script()
        counting = script.call(protocol.served_vocabulary(HANDLER, []))
        yield Fault(
            "tokens.differ",
            (model.source, "rows without tokens"),
            f"The embeddings have {rows} rows and the tokenizer {size} tokens{stop}. If tokens "
            "were added for training, the export lost them: prompts spell them out in pieces, and "
            "answers leave them out.",
            "warning",
            "checkpoint",
            "vocab_size",
            error=LOST,
            script=script.add(f"size, _ = {counting}", assertion(f"size >= {rows}", LOST)),
            advice="Copy the tokenizer files from the trainer's own output.",
        )


def _listed_and_lost(
    subject: Subject, lost: dict[str, int], served: dict[str, int | None]
) -> Fault[None]:
    text, script = min(lost, key=lambda text: lost[text]), subject.server.script()
    now = "spells it out in pieces" if served[text] is None else f"gives it id {served[text]}"
    others = f", like {len(lost) - 1} more," if len(lost) > 1 else ""
    asking = script.call(protocol.served_vocabulary(HANDLER, [text]))
    settings = subject.model.optional_json("tokenizer_config.json")
    entries = {str(n): {"content": token, "special": False} for token, n in lost.items()}
    settings["added_tokens_decoder"] = {**entries, **(settings.get("added_tokens_decoder") or {})}
    return Fault(
        "tokens.differ",
        (subject.server.author.source, "lost", text),
        f"The added token {text!r}{others} was saved with id {lost[text]}, and vLLM {now}. The "
        "model never sees the token that it was trained on.",
        layer="checkpoint",
        name=text,
        error=LOST,
        script=script.add(
            f"print(served := {asking}[1])",
            assertion(f"served == {literal({text: lost[text]})}", LOST),
        ),
        advice="Save the tokenizer again, from the one that the trainer had.",
        changes=[
            Change(
                "List the lost tokens under added_tokens_decoder in tokenizer_config.json.",
                files={"tokenizer_config.json": settings},
            )
        ],
    )
