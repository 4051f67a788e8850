"""Start an engine on a copy of a trial's folder, send it media, and ask transformers too."""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.models import WEIGHT_SUFFIXES
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import (
    LLM,
    Call,
    MediaAnswer,
    MediaExpectation,
    MediaRequest,
    Misfit,
)
from ..engine.gpu_memory import BLOCK_TOKENS, with_memory_share
from ..engine.model_folder import POSITION_KEYS, ModelFolder
from ..engine.options import CACHE_BLOCKS, SAMPLING
from ..engine.trial import Trial

MOST_ITEMS = 2
USUAL_RATE = 16_000
# For the answer and for what a chat route adds, beyond room for a miscounted prompt.
SPARE_TOKENS = 128


@dataclass
class Attempt:
    """One start of an engine for media. Its `*_call` methods serve the reproduction too."""

    trial: Trial  # With the copy as its folder.
    # The changes that were made to the copy, which may mend a fault.
    mends: list[Misfit]
    requests: list[MediaRequest] = field(default_factory=list)
    answers: list[MediaAnswer] = field(default_factory=list)
    crash: Crash | None = None
    # The requests at which it crashed. Empty if the engine did not start.
    failing: list[MediaRequest] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def batches(self) -> list[list[MediaRequest]]:
        """Each kind and route by itself, so that a crash shows which it was."""
        keys = dict.fromkeys((r["kind"], r["is_chat"]) for r in self.requests)
        return [[r for r in self.requests if (r["kind"], r["is_chat"]) == key] for key in keys]

    def mend_call(self) -> Call[None]:
        return protocol.mend_misfits(self.trial.subject.folder, self.mends)

    def reference_call(
        self, answers: list[MediaAnswer], dtype: str = "float32", is_causal: bool = False
    ) -> Call[list[MediaExpectation]]:
        """Without answers, it only shows whether transformers can run the prompts."""
        requests = self.requests[: len(answers)] if answers else self.requests
        terms, folder = self.trial.reference_terms(dtype), self.trial.subject.folder
        return protocol.media_log_probabilities(terms, folder, requests, answers, is_causal)

    def ask_reference(self, call: Call[Any]) -> Any:
        """Raises `Crash`."""
        with self.trial.reference_job() as job:
            return job.call(call)


def allowed_items(subject: ModelFolder) -> dict[str, int]:
    """By kind, how many items a prompt is to have at most. The user's options may allow fewer."""
    options = subject.model.options
    limits = options.get("limit_mm_per_prompt")
    most = {}
    for kind in subject.media:
        limit = limits.get(kind) if isinstance(limits, dict) else None
        limit = limit.get("count") if isinstance(limit, dict) else limit
        most[kind] = min(limit, MOST_ITEMS) if type(limit) is int else MOST_ITEMS
        if options.get("language_model_only"):
            most[kind] = 0
        elif subject.settings.get("is_encoder_decoder"):
            most[kind] = min(most[kind], 1)
    return most


@contextlib.contextmanager
def copy_of(trial: Trial, mends: list[Misfit]) -> Iterator[Attempt]:
    """An attempt that has yet to run, in a folder that goes afterwards."""
    subject = trial.subject
    with tempfile.TemporaryDirectory(dir=trial.worker.scratch) as scratch:
        folder = Path(scratch)
        shutil.copytree(subject.folder, folder, copy_function=_copy_or_link, dirs_exist_ok=True)
        copy = replace(trial, subject=replace(subject, folder=folder))
        attempt = Attempt(copy, mends)
        if attempt.mends:
            attempt.ask_reference(attempt.mend_call())
        yield attempt


def _copy_or_link(source: str, target: str) -> None:
    if Path(source).suffix in WEIGHT_SUFFIXES:
        Path(target).symlink_to(Path(source).resolve())
    else:
        shutil.copyfile(source, target)


def has_own_template(subject: ModelFolder) -> bool:
    model = subject.model
    named = ("tokenizer_config.json", "processor_config.json")
    in_config = any(model.optional_json(name).get("chat_template") for name in named)
    return subject.has_own_processor and (in_config or model.has("chat_template.*"))


def prepare(attempt: Attempt, job: Job, most: dict[str, int]) -> None:
    """Choose the requests, and options that leave room for them. Raises `Crash` or `Untested`."""
    subject = attempt.trial.subject
    with_template = has_own_template(subject)
    requests = job.call(protocol.media_requests(subject.folder, subject.trust, most, with_template))
    own_limit = subject.model.options.get("max_model_len")
    limits = [*subject.setting(*POSITION_KEYS), *([own_limit] if type(own_limit) is int else [])]
    limit = min((limit for limit in limits if limit > 0), default=math.inf)
    for request in requests:
        if request["length"] + 2 * SAMPLING["max_tokens"] <= limit or request["decoder_prompt"]:
            attempt.requests.append(request)
            continue
        words = f"{request['length']} tokens, and the context has {limit}"
        if request["count"] == 1:
            raise Untested(f"one {request['kind']} item takes {words}; raise max_model_len")
        attempt.notes.append(f"two {request['kind']} items were not sent: they take {words}")
    if with_template:  # vLLM reads sound files only with libraries that it does not require.
        images = [request for request in attempt.requests if request["kind"] == "image"]
        attempt.requests += [{**request, "is_chat": True} for request in images]
    needed = 2 * max(request["length"] for request in attempt.requests) + SPARE_TOKENS
    attempt.trial.options = _options(attempt, needed, int(min(needed, limit)))


def _options(attempt: Attempt, needed: int, context: int) -> dict[str, Any]:
    trial = attempt.trial
    subject, own = trial.subject, trial.subject.model.options
    counts = {request["kind"]: request["count"] for request in attempt.requests}
    limits = {**dict.fromkeys(("image", "video", "audio"), 0), **counts}
    options = {
        name: value for name, value in trial.options.items() if name != "language_model_only"
    }
    options["limit_mm_per_prompt"] = limits
    if "skip_mm_profiling" in trial.release["options"]:
        options.setdefault("skip_mm_profiling", True)  # It sends the largest items there can be.
    if "max_model_len" not in own and not subject.settings.get("is_encoder_decoder"):
        options["max_model_len"] = context
        if "num_gpu_blocks_override" not in own:
            options["num_gpu_blocks_override"] = max(
                CACHE_BLOCKS, (needed + SPARE_TOKENS) // BLOCK_TOKENS
            )
    return with_memory_share(subject, options, trial.gpu) if trial.gpu else options


def run(attempt: Attempt, most: dict[str, int]) -> None:
    """Record vLLM's answers or its crash. Raises `Crash` if the processor makes no prompts."""
    trial = attempt.trial
    with trial.worker.job(trial.settings.timeout) as job:
        prepare(attempt, job, most)
        send(attempt, job)
    if attempt.crash and _is_over_the_limit(attempt.crash) and max(most.values()) > 1:
        attempt.notes = [
            f"prompts had one item each, since the release takes no more ({attempt.crash})"
        ]
        attempt.requests, attempt.answers, attempt.failing, attempt.crash = [], [], [], None
        run(attempt, dict.fromkeys(most, 1))


def run_blindly(attempt: Attempt, kind: str) -> None:
    """Send one item to the trial's own engine, where no processor can make a prompt for it."""
    prompt = MediaRequest(
        kind=kind,
        count=1,
        rate=USUAL_RATE,
        text="?",
        decoder_prompt=[],
        length=1,
        is_templated=False,
        is_chat=False,
    )
    attempt.requests = [prompt]
    with attempt.trial.worker.job(attempt.trial.settings.timeout) as job:
        send(attempt, job)


def send(attempt: Attempt, job: Job) -> None:
    try:
        for call in attempt.trial.start_calls():
            job.call(call)
        for batch in attempt.batches:
            attempt.failing = batch
            attempt.answers += job.call(protocol.send_media(LLM, batch, SAMPLING))
    except Crash as crash:
        attempt.trial.hide_folder(crash)
        attempt.crash = crash


def _is_over_the_limit(crash: Crash) -> bool:
    conditions = [condition for frame in crash.frames[-1:] for condition in frame.conditions]
    return crash.is_refusal and any("limit" in condition for condition in conditions)


def as_words(misfit: Misfit) -> str:
    return f"set {'.'.join(misfit['keys'])} to {json.dumps(misfit['wanted'])} in {misfit['file']}"
