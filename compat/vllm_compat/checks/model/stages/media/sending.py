"""Start an engine on a copy of a trial's folder, and send it generated images or sounds."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_compat.checks.attempt import Attempt
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.models import WEIGHT_SUFFIXES
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import largest_gap
from vllm_compat_worker.protocol import (
    LLM,
    Call,
    MediaAnswer,
    MediaExpectation,
    MediaRequest,
    Misfit,
)
from ...miniature.folder import POSITION_KEYS, ModelFolder
from ...miniature.options import BLOCK_TOKENS, CACHE_BLOCKS, SAMPLING, with_memory_share
from ...miniature.trial import Trial

MOST_ITEMS = 2
USUAL_RATE = 16_000
# For the answer and for what a chat route adds, beyond room for a miscounted prompt.
SPARE_TOKENS = 128


class NoRoom(Untested):
    """Not even one item fits the model's context."""


@dataclass
class MediaRun:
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
    # Why some prompts were not sent.
    left_out: list[str] = field(default_factory=list)

    @property
    def batches(self) -> list[list[MediaRequest]]:
        """Each kind and route by itself, so that a crash shows which it was."""
        keys = dict.fromkeys((r["kind"], r["is_chat"]) for r in self.requests)
        return [[r for r in self.requests if (r["kind"], r["is_chat"]) == key] for key in keys]

    def mend_call(self) -> Call[None]:
        return protocol.mend_misfits(self.trial.files.folder, self.mends)

    def reference_call(
        self, answers: list[MediaAnswer], dtype: str = "float32", is_causal: bool = False
    ) -> Call[list[MediaExpectation]]:
        """Return the call for the right answers. Without vLLM's, it only shows whether transformers can run the prompts."""
        requests = self.requests[: len(answers)] if answers else self.requests
        terms, folder = self.trial.reference_terms(dtype), self.trial.files.folder
        return protocol.media_log_probabilities(terms, folder, requests, answers, is_causal)

    def ask_reference(self, call: Call[Any]) -> Any:
        """Call a probe with the libraries that give the right answers. Raises `Crash`."""
        with self.trial.reference_job() as job:
            return job.call(call)


def allowed_items(files: ModelFolder) -> dict[str, int]:
    """Return, by kind, the most items to put into a prompt. The user's options may allow fewer."""
    options = files.model.options
    limits = options.get("limit_mm_per_prompt")
    most = {}
    for kind in files.media:
        limit = limits.get(kind) if isinstance(limits, dict) else None
        limit = limit.get("count") if isinstance(limit, dict) else limit
        most[kind] = min(limit, MOST_ITEMS) if type(limit) is int else MOST_ITEMS
        if options.get("language_model_only"):
            most[kind] = 0
        elif files.settings.get("is_encoder_decoder"):
            most[kind] = min(most[kind], 1)
    return most


@contextlib.contextmanager
def copy_of(trial: Trial, mends: list[Misfit]) -> Iterator[MediaRun]:
    """Yield a run that is yet to be sent, in a mended copy of the folder that goes afterwards."""
    files = trial.files
    with tempfile.TemporaryDirectory(dir=trial.workspace.worker.scratch) as scratch:
        folder = Path(scratch)
        shutil.copytree(files.folder, folder, copy_function=_copy_or_link, dirs_exist_ok=True)
        sent = MediaRun(replace(trial, files=replace(files, folder=folder)), mends)
        if sent.mends:
            sent.ask_reference(sent.mend_call())
        yield sent


def _copy_or_link(source: str, target: str) -> None:
    if Path(source).suffix in WEIGHT_SUFFIXES:
        Path(target).symlink_to(Path(source).resolve())
    else:
        shutil.copyfile(source, target)


def has_own_template(files: ModelFolder) -> bool:
    model = files.model
    named = ("tokenizer_config.json", "processor_config.json")
    in_config = any(model.optional_json(name).get("chat_template") for name in named)
    return files.has_own_processor and (in_config or model.has("chat_template.*"))


def prepare(sent: MediaRun, job: Job, most: dict[str, int]) -> None:
    """Choose the requests, and options that leave room for them. Raises `Crash` or `NoRoom`."""
    files = sent.trial.files
    with_template = has_own_template(files)
    requests = job.call(protocol.media_requests(files.folder, files.trust, most, with_template))
    users_limit = files.model.options.get("max_model_len")
    limits = [*files.setting(*POSITION_KEYS), *([users_limit] if type(users_limit) is int else [])]
    limit = min((limit for limit in limits if limit > 0), default=math.inf)
    for request in requests:
        if request["length"] + 2 * SAMPLING["max_tokens"] <= limit or request["decoder_prompt"]:
            sent.requests.append(request)
            continue
        words = f"{request['length']} tokens, and the context has {limit}"
        if request["count"] == 1:
            raise NoRoom(f"one {request['kind']} item takes {words}; raise max_model_len")
        sent.left_out.append(f"Two {request['kind']} items were not sent: they take {words}.")
    if with_template:  # vLLM reads sound files only with libraries that it does not require.
        images = [request for request in sent.requests if request["kind"] == "image"]
        sent.requests += [{**request, "is_chat": True} for request in images]
    needed = 2 * max(request["length"] for request in sent.requests) + SPARE_TOKENS
    sent.trial.options = _options(sent, needed, int(min(needed, limit)))


def _options(sent: MediaRun, needed: int, context: int) -> dict[str, Any]:
    trial, gpu = sent.trial, sent.trial.workspace.gpu
    files, users = trial.files, trial.files.model.options
    counts = {request["kind"]: request["count"] for request in sent.requests}
    limits = {**dict.fromkeys(("image", "video", "audio"), 0), **counts}
    options = {**trial.options, "limit_mm_per_prompt": limits}
    options.pop("language_model_only", None)
    if "skip_mm_profiling" in trial.release["options"]:
        options.setdefault("skip_mm_profiling", True)  # It sends the largest items there can be.
    if "max_model_len" not in users and not files.settings.get("is_encoder_decoder"):
        options["max_model_len"] = context
        if "num_gpu_blocks_override" in options.keys() - users.keys():
            options["num_gpu_blocks_override"] = max(
                CACHE_BLOCKS, (needed + SPARE_TOKENS) // BLOCK_TOKENS
            )
    return with_memory_share(files, options, gpu) if gpu else options


def run(sent: MediaRun, most: dict[str, int]) -> None:
    """Record vLLM's answers or its crash. Raises `Crash` if the processor makes no prompts."""
    trial = sent.trial
    with trial.workspace.job() as job:
        prepare(sent, job, most)
        send(sent, job)
    if sent.crash and _is_over_the_limit(sent.crash) and max(most.values()) > 1:
        sent.notes = [f"prompts had one item each, since the release takes no more ({sent.crash})"]
        sent.left_out = []
        sent.requests, sent.answers, sent.failing, sent.crash = [], [], [], None
        run(sent, dict.fromkeys(most, 1))


def gap_between_twins(sent: MediaRun) -> float:
    """Send the first request twice, and return by how much the likeliest tokens' values differ."""
    with copy_of(sent.trial, []) as twins, twins.trial.workspace.job() as job:
        twins.requests = sent.requests[:1] * 2
        send(twins, job)
    first_steps = [sorted(answer["generation"]["values"][0]) for answer in twins.answers]
    return largest_gap(*first_steps) if first_steps else 0


def run_blindly(sent: MediaRun, kind: str) -> None:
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
    sent.requests = [prompt]
    with sent.trial.workspace.job() as job:
        send(sent, job)


def send(sent: MediaRun, job: Job) -> None:
    """Start the engine, and record its answers or its crash."""
    with Attempt(is_under_test=True) as attempt:
        for call in sent.trial.start_calls():
            job.call(call)
        for batch in sent.batches:
            sent.failing = batch
            sent.answers += job.call(protocol.send_media(LLM, batch, SAMPLING))
    if attempt.crash:
        sent.trial.hide_folder(attempt.crash)
    sent.crash = attempt.crash


def _is_over_the_limit(crash: Crash) -> bool:
    conditions = [condition for frame in crash.frames[-1:] for condition in frame.conditions]
    return crash.is_refusal and any("limit" in condition for condition in conditions)
