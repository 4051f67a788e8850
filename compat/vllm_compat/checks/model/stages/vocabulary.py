"""Every token that the tokenizer can produce has a row in the embedding table."""

from collections.abc import Iterator

from vllm_compat.checks import blame
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import assertion
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from ..answers import Answer, Gap, Held
from ..miniature.scripts import starting, with_model
from ..miniature.trial import StrayToken, Trial
from ..stage import Stage, Subject

NO_EMBEDDING = "AssertionError: vLLM accepts a token that has no embedding"
ADVICE = (
    "Use the tokenizer that the model was trained with, or call "
    "resize_token_embeddings(len(tokenizer)) and train the new rows."
)


def run(subject: Subject) -> Iterator[Answer]:
    trial = subject.trial
    if not trial.files.setting("vocab_size"):
        raise Untested("The config has no vocab_size to hold the tokens against.")
    if isinstance(stray := trial.stray, Crash):
        raise Untested(f"Its tokens were not held against its embeddings ({stray}).")
    if stray and (trial.files.no_reference or not stray.is_sent):
        yield Gap(f"The token {stray.text!r} may be past the embeddings, and could not be tried.")
        return
    # If transformers takes it, the model has further rows, or another table, for it.
    if stray and trial.reference_crash([stray.number]):
        yield _fault(trial, stray)
    elif stray and stray.crash:  # It may stand for an image, and be refused without one.
        yield Gap(f"vLLM does not take the token {stray.text!r} by itself ({stray.crash}).")
    yield Held()


def _fault(trial: Trial, stray: StrayToken) -> Fault[None]:
    rows, crash = max(trial.files.setting("vocab_size")), stray.crash
    others = f", like {stray.count - 1} more," if stray.count > 1 else ""
    message = (
        f"The tokenizer's {stray.text!r} has id {stray.number}, which{others} is past the "
        f"{rows} rows of the embeddings; tokens were probably added without resizing them."
    )
    if crash:
        blame.rule_out_own_trouble(crash)
        message += " A prompt that holds it fails."
    else:
        message += " vLLM accepts it, and answers from a row that was never trained."
    script = with_model(trial, with_tokenizer=True)
    script.add(
        *starting(script, trial),
        f"number = llm.get_tokenizer().convert_tokens_to_ids({stray.text!r})",
        script.call(trial.ask_call([]), show=True, prompts="[[number]]"),
        assertion(f"number < {rows}", NO_EMBEDDING),
        ending_in=crash,
    )
    return Fault(
        "load.crash" if crash else "load.wrong-result",
        crash.cause if crash else ("stray token", stray.text, stray.number, rows),
        message,
        "error" if stray.is_needed else "warning",
        "checkpoint",
        "vocab_size",
        crash,
        error=None if crash else NO_EMBEDDING,
        script=script,
        advice=ADVICE,
    )


STAGE = Stage(
    "vocabulary",
    run,
    applies=lambda subject: subject.is_direct("load") and subject.model.has_tokenizer,
    needs=("engine-run", "arithmetic"),
    is_required=False,
)
