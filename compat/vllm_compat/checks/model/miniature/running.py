"""Run a model's trial: build the smallest miniature that serves, start it, and send the requests."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vllm_compat.checks import blame
from vllm_compat.checks.attempt import NO_ANSWER, Attempt, ask
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, Untested
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.sentence_models import is_sentence_model, needs_own_width
from vllm_compat.runtime import gpus
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import LLM, Vocabulary
from ..answers import Gap
from . import long_runs
from .assembly import build, lay_out
from .folder import MEDIA_CONFIG, PROCESSOR_FILES, ModelFolder
from .options import (
    engine_options,
    prompts_for,
    with_memory_share,
)
from .trial import SENTENCES, StrayToken, Trial

MODEL_PACKAGES = ("vllm.model_executor.models.", "vllm.models.")
PAIRS = [["Who hunts at night?", "Owls do."], ["Who hunts at night?", "Rain is wet."]]
# A number that may be a size, in a message; and a word for one, in the test that raised it.
SIZE_NUMBER = re.compile(r"(?<![\w.])([2-9]|\d\d+)\b")
SIZE_WORD = re.compile(r"hidden|dim\b|head|layers|experts| % ")
# A tokenizer adds these to ordinary text by itself.
ALWAYS_SENT = ("bos_token", "eos_token", "cls_token", "sep_token")


def trial_of(workspace: Workspace, model: Model, takes_text: bool = False) -> Trial:
    """Return the trial that a model's stages and cells share. Only the latest is kept, for its size."""

    def make() -> Trial:
        for folder in workspace.worker.scratch.glob("model-*"):
            shutil.rmtree(folder)
        return _run_trial(workspace, model, takes_text)

    def is_usable(kept: Trial) -> bool:
        # A self-test in the same worker removes the folder.
        return kept.has_whole_vocabulary >= takes_text and kept.files.folder.is_dir()

    return workspace.latest("trial", model.fingerprint, make, is_usable)


@contextlib.contextmanager
def control(workspace: Workspace, model: Model) -> Iterator[Trial]:
    """Try another model, while the kept trial stays as it is."""
    trial = _run_trial(workspace, model, takes_text=False)
    try:
        yield trial
    finally:
        shutil.rmtree(trial.files.folder)


def _run_trial(workspace: Workspace, model: Model, takes_text: bool) -> Trial:
    """Try the smallest copy that serves. A crash that our sizes may cause is tried at larger ones."""
    if model.repair or (model.own_adapter and model.own_adapter.repair):
        # Only the fix's script writes the repaired copy.
        model = replace(model, real_weights=False)
    if not (model.real_weights and workspace.gpu):
        model = model.unquantized
    ending = None
    if not takes_text and _can_cut_vocabulary(model):
        trial = _try_at("tiny", workspace, model)
        trial.has_whole_vocabulary = False
        if not (trial.crash or trial.stray):
            return trial
        ending = trial.crash if trial.crash and trial.crash.ending else None
    size = "wide" if needs_own_width(model) else "small"
    trial = _try_at("full" if model.real_weights else size, workspace, model)
    if ending and not trial.crash:  # Our small vocabulary may be the cause, and so may chance.
        reason = f"A first try, with fewer tokens, did not end ({ending})."
        trial.files.gaps.append(Gap(reason, rule=NO_ANSWER))
    if trial.crash and not model.real_weights and _could_be_our_sizes(trial.crash, trial):
        wide = _try_at("wide", workspace, model)
        if wide.crash and wide.crash.ending == "timeout":
            raise Untested(
                f"Smaller widths may cause its crash ({trial.crash}), and its own are too slow here; try a longer --timeout."
            )
        if not wide.crash or wide.crash.cause != trial.crash.cause:
            return wide
    return trial


def _can_cut_vocabulary(model: Model) -> bool:
    """Return whether the miniature may have a smaller vocabulary than the model.

    The embeddings are most of a miniature, and the full-size load has seen any real ones.
    """
    if model.kind != "generate" or model.real_weights or model.folder is None:
        return False
    if model.has_weights:  # Its processor makes tokens from anywhere in the vocabulary.
        return not any(map(MEDIA_CONFIG.fullmatch, model.config))
    return not (model.has_tokenizer or model.has(PROCESSOR_FILES))


def _could_be_our_sizes(crash: Crash, trial: Trial) -> bool:
    """Return whether the model's code stopped without a message, or over a size."""
    if trial.files.no_reference or (trial.device == "cpu" and blame.is_cpu_limit(crash)):
        return False
    if not any(frame.module.startswith(MODEL_PACKAGES) for frame in crash.frames):
        return False
    last = crash.frames[-1]
    tests_a_size = crash.deliberate and any(map(SIZE_WORD.search, (last.code, *last.conditions)))
    return tests_a_size or not crash.message or bool(SIZE_NUMBER.search(crash.message))


def _try_at(size: str, workspace: Workspace, model: Model) -> Trial:
    worker, settings = workspace.worker, workspace.settings
    folder = Path(tempfile.mkdtemp(dir=worker.scratch, prefix="model-"))
    with workspace.job() as job:
        release = ask(job, protocol.describe_release(), is_under_test=True)
        files, pairs = ModelFolder(model, folder, settings.trust_remote_code), list[list[str]]()
        if isinstance(release, Crash):
            return Trial(workspace, files, start_crash=release)
        with Attempt() as attempt, worker.lending(job):
            files = lay_out(job, model, folder, files.trust, size)
            pairs = _pairs_for(job, files)
            files = build(files, worker, size, settings.timeout)
    if attempt.crash:
        if not (files.config and worker.environment.has_users_pins):
            raise HarnessError(
                f"No miniature of {model.architecture} could be made ({attempt.crash})."
            )
        # What breaks our miniature may break vLLM too, and then its error is the answer.
        files.no_reference = f"no miniature can be made under these pins ({attempt.crash})"
    options = engine_options(files, workspace.gpu, release["options"])
    trial = Trial(workspace, files, options, prompts_for(files), release, pairs=pairs)
    _run(trial)
    return _without_our_batch(_with_room_beside_others(trial))


def _with_room_beside_others(trial: Trial) -> Trial:
    """Try again with a larger share, if the release found no room for its cache on a card in use.

    Some releases count what other processes hold against their own share, and others do not.
    """
    crash, gpu, files = trial.start_crash, trial.workspace.gpu, trial.files
    if not (crash and gpu) or "gpu_memory_utilization" in trial.model.options:
        return trial
    if all(frame.function != "_initialize_kv_caches" for frame in crash.frames):
        return trial
    files.used_by_others = gpu.memory - gpus.free_memory(gpu)
    retry = replace(trial, options=with_memory_share(files, trial.options, gpu), start_crash=None)
    _run(retry)
    return retry


def _without_our_batch(trial: Trial) -> Trial:
    """Try a refused model again, with the release's own `max_num_seqs`. Return the trial that counts.

    A release derives its limits on a batch from that option, and an image may not fit them.
    """
    crash, gpu = trial.start_crash, trial.workspace.gpu
    is_ours = "max_num_seqs" in trial.options.keys() - trial.model.options.keys()
    if not (crash and crash.is_refusal and is_ours and re.search(r"\d", crash.message)):
        return trial
    options = {name: value for name, value in trial.options.items() if name != "max_num_seqs"}
    options = with_memory_share(trial.files, options, gpu) if gpu else options
    retry = replace(trial, options=options, start_crash=None)
    _run(retry)
    if not retry.start_crash or retry.start_crash.cause != crash.cause:
        return retry
    trial.depends_on_batch = retry.start_crash.summary != crash.summary
    return trial


def _run(trial: Trial) -> None:
    """Start the engine, and send it all that the stages will judge. A new one would cost far more."""
    with contextlib.ExitStack() as running:
        with Attempt(is_under_test=True) as start:
            job = running.enter_context(trial.engine())
        if start.crash:
            trial.start_crash = start.crash
            return
        trial.choices = job.call(protocol.describe_engine(LLM))
        trial.stray = _stray_token(job, trial.files)
        _send_prompts(job, trial)
        if trial.crash:
            return
        if trial.model.kind == "embed" and is_sentence_model(trial.model):
            trial.sentences = ask(job, protocol.embed_texts(LLM, SENTENCES, None))
        if isinstance(stray := trial.stray, StrayToken):
            with Attempt(is_under_test=True) as sending:
                job.call(trial.ask_call([[stray.number]]))
            stray.is_sent, stray.crash = True, sending.crash
            if sending.crash:  # The engine may not have survived it.
                return
        trial.length = own_length(job, trial)
        if isinstance(trial.length, int) and trial.model.kind == "generate":
            if not trial.is_encoder_decoder:
                trial.long_runs = long_runs.runs_in_any_engine(trial.files, trial.length)
                long_runs.send(job, [run for run in trial.long_runs if trial.can_send(run)])


def own_length(job: Job, trial: Trial) -> int | Crash:
    """Return the `max_model_len` that the user's server would have, or what stops its configuration."""
    length = ask(job, trial.configuring_call())
    return length if isinstance(length, Crash) else long_runs.usable_length(trial.files, length)


def _pairs_for(job: Job, files: ModelFolder) -> list[list[str]]:
    """Return pairs of texts to score, if the model is a cross-encoder."""
    if files.model.kind != "classify" or len(files.settings.get("id2label") or ()) != 1:
        return []
    joins = ask(job, protocol.joins_pairs(files.folder, files.trust))
    if isinstance(joins, Crash):
        files.gaps.append(Gap(f"Pairs of texts were not scored ({joins}).", name="requests"))
    return PAIRS if joins is True else []


def _send_prompts(job: Job, trial: Trial) -> None:
    with Attempt(is_under_test=True) as attempt:
        trial.answers = job.call(trial.ask_call(trial.prompts))
        if trial.pairs:
            trial.scores = job.call(protocol.score_pairs(LLM, trial.pairs))
    if attempt.crash and trial.answers and attempt.crash.is_refusal:
        reason = f"The release does not score pairs of texts with it ({attempt.crash})."
        trial.files.gaps.append(Gap(reason, name="requests"))
    else:
        trial.request_crash = attempt.crash


def _stray_token(job: Job, files: ModelFolder) -> StrayToken | Crash | None:
    sizes = files.setting("vocab_size")
    if not (sizes and files.model.has_tokenizer):
        return None
    found: Vocabulary | Crash = ask(job, protocol.tokens_past(LLM, max(sizes)))
    if isinstance(found, Crash):
        return found
    if not found["tokens"]:
        return None
    always = {found["roles"].get(role) for role in ALWAYS_SENT}
    used = [(n, text) for n, text in found["tokens"] if text in always or text in found["template"]]
    plain = [(n, text) for n, text in found["tokens"] if text not in found["roles"].values()]
    number, text = (used or plain or found["tokens"])[0]
    return StrayToken(number, text, len(found["tokens"]), bool(used or plain))
