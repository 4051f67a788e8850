"""Start one engine for a model, and record what it did. Most stages judge parts of this record."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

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
from vllm_compat_worker.protocol import LLM, Call, Reference, Release, Vocabulary
from ..answers import Gap
from . import long_runs
from .folder import MEDIA_CONFIG, PROCESSOR_FILES, ModelFolder, build, lay_out, untrusted_code
from .long_runs import LongRun
from .options import (
    CONTEXT,
    SAMPLING,
    at_own_length,
    engine_options,
    prompts_for,
    with_memory_share,
)

# What to ask an engine for, best first, under the names that releases have used.
POOLING_TASKS = {
    "embed": ["embed"],
    "classify": ["classify", "score"],
    "token-scores": ["token_classify", "encode"],
}
MODEL_PACKAGES = ("vllm.model_executor.models.", "vllm.models.")
NO_REFERENCE = (
    "To compare them, pin a transformers that runs the model with --transformers, or pass "
    "--trust-remote-code for a checkpoint that brings its own code."
)
PAIRS = [["Who hunts at night?", "Owls do."], ["Who hunts at night?", "Rain is wet."]]
SENTENCES = ["Who hunts at Night?", "OWLS do, 9 times in 10.", "rain"]
# A tokenizer adds these to ordinary text by itself.
ALWAYS_SENT = ("bos_token", "eos_token", "cls_token", "sep_token")


class MissingTensor(Untested):
    """The engine starts without a tensor that the model needs."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The checkpoint lacks {name}, so there is no right answer.")
        self.name = name


@dataclass
class StrayToken:
    """The likeliest to be met of the tokens that the embedding table has no row for."""

    number: int
    text: str
    count: int
    # False where each of them has a role, such as padding, that no prompt needs.
    is_needed: bool
    is_sent: bool = False
    crash: Crash | None = None


@dataclass
class Trial:
    """One start of an engine. Its `*_call` methods serve both the check and the reproduction."""

    workspace: Workspace
    files: ModelFolder
    # Empty if vLLM does not even import.
    options: dict[str, Any] = field(default_factory=dict)
    prompts: list[list[int]] = field(default_factory=list)
    release: Release = field(
        default_factory=lambda: Release(options=[], pooler_fields=[], architectures=[])
    )
    # The engine, the dtype, the attention backend and the implementation that the release chose.
    choices: dict[str, Any] = field(default_factory=dict)
    start_crash: Crash | None = None
    request_crash: Crash | None = None
    # Whether `start_crash` has other figures in it when the size of a batch is left to the release.
    depends_on_batch: bool = False
    answers: list[Any] = field(default_factory=list)
    # What a cross-encoder gives for `pairs`.
    scores: list[dict[str, Any]] = field(default_factory=list)
    pairs: list[list[str]] = field(default_factory=list)
    # What a sentence-transformers embedder gives for `SENTENCES`.
    sentences: list[dict[str, Any]] | Crash = field(default_factory=list)
    # A crash is that of reading the tokenizer's vocabulary.
    stray: StrayToken | Crash | None = None
    # The length that the user's server would have, or what stops its configuration.
    length: int | Crash | None = None
    long_runs: list[LongRun] = field(default_factory=list)
    has_whole_vocabulary: bool = True

    @property
    def model(self) -> Model:
        return self.files.model

    @property
    def device(self) -> str:
        return self.workspace.worker.device

    @property
    def crash(self) -> Crash | None:
        return self.start_crash or self.request_crash

    @property
    def dtype(self) -> str:
        return str(self.choices.get("dtype", "float32"))

    @property
    def may_pick_otherwise(self) -> bool:
        """Whether rounding may change a choice of experts or of tokens, and with it the results."""
        files = self.files
        has_experts = files.has_experts and not files.has_alike_experts
        picks = files.setting("index_topk", "index_topk_blocks")
        return self.dtype != "float32" and (has_experts or min(picks, default=CONTEXT) < CONTEXT)

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.files.settings.get("is_encoder_decoder"))

    @property
    def reference_name(self) -> str:
        if self.model.reference or self.files.adapter:
            return "PEFT's"
        version = self.files.overlay_pin("transformers")
        return f"those of transformers {version}" if version else "transformers'"

    def reference_job(self) -> contextlib.AbstractContextManager[Job]:
        """Return a new process with the libraries that give the right answers."""
        worker, overlay = self.workspace.worker, self.files.overlay
        return self.workspace.job(worker.layered(overlay) if overlay else worker)

    def text_reference_job(self) -> contextlib.AbstractContextManager[Job]:
        """Return a process that short and long prompts share, so that the model is loaded once."""
        files, workspace = self.files, self.workspace
        if files.overlay or self.model.real_weights or workspace.gpu:  # It would hold memory.
            return self.reference_job()
        purpose = f"{files.folder}{files.config}{files.has_alike_experts}"
        return workspace.worker.shared_job(workspace.settings.timeout, purpose)

    def can_send(self, run: LongRun) -> bool:
        """Return whether this engine can take the run. Compiled code would not spread its positions."""
        return run.stride == 1 or bool(self.options.get("enforce_eager"))

    def start_calls(self) -> list[Call[Any]]:
        calls = [protocol.start_engine(self.files.folder, self.model.architecture, self.options)]
        if self.files.adapter:
            calls.append(protocol.attach_adapter(LLM, self.files.adapter))
        return calls

    def ask_call(self, prompts: list[list[int]]) -> Call[Any]:
        if self.model.kind == "generate":
            return protocol.generate(LLM, prompts, SAMPLING)
        # Some of vLLM's own models give only a vector for each token.
        further = ["token_embed"] if self.files.is_unknown else []
        return protocol.pool(LLM, prompts, POOLING_TASKS[self.model.kind] + further)

    def configuring_call(self) -> Call[int]:
        return protocol.own_length(self.files.folder, at_own_length(self.files, self.options))

    def log_probabilities_call(self, dtype: str = "float32") -> Call[list[Any]]:
        return protocol.log_probabilities(self.reference_terms(dtype), self.prompts, self.answers)

    def outputs_call(self, inputs: list[Any], dtype: str = "float32") -> Call[list[Any]]:
        """Return the call for an embedding model's hidden states, or any other model's logits."""
        states = self.model.kind == "embed"
        return protocol.model_outputs(
            self.reference_terms(dtype), self.files.folder, inputs, states
        )

    def reference_terms(self, dtype: str = "float32") -> Reference:
        return Reference(
            folder=self.model.reference or self.files.folder,
            model_class=str(self.files.model_class),
            dtype=dtype,
            trust=self.files.trust,
            untied=self.files.is_untied,
            adapter=self.files.adapter if self.model.own_adapter else None,
        )

    @contextlib.contextmanager
    def engine(self) -> Iterator[Job]:
        """Start an engine in a process of its own."""
        with self.workspace.job() as job:
            for call in self.start_calls():
                job.call(call)
            yield job

    def ask_reference(self, call: Call[list[Any]]) -> list[Any]:
        """Return transformers' answer, from a process that no engine has touched.

        Raises `Untested` where it has none.
        """
        if why := self.files.no_reference:
            raise untrusted_code(self.files, None) or Untested(
                f"The engine runs, but nothing checks its results: {why}. {NO_REFERENCE}"
            )
        with self.text_reference_job() as job, Attempt() as attempt:
            report = self.loading_report(job, call.arguments["reference"]["dtype"])
            if report["missing"]:
                lack = MissingTensor(report["missing"][0])
                # With tensors to spare, vLLM may know it under another name.
                raise Untested(str(lack)) if report["unexpected"] else lack
            return job.call(call)
        raise Untested(
            f"The engine runs, but transformers gives no answer ({attempt.crash}). {NO_REFERENCE}"
        )

    def reference_crash(self, prompt: list[int]) -> Crash | None:
        """Return what stops transformers on this prompt, if anything does."""
        with self.reference_job() as job, Attempt() as attempt:
            job.call(self.outputs_call([{"prompt": prompt}]))
        return attempt.crash

    def loading_report(self, job: Job, dtype: str = "float32") -> dict[str, list[str]]:
        """Return the tensors that transformers finds "missing" and "unexpected"."""
        report = job.call(protocol.loading_report(self.reference_terms(dtype)))
        # Encoders come with and without a pooler, whether or not their task uses one.
        unused = re.compile(r"pooler|^(lm_head|cls)\." if self.model.kind == "embed" else "pooler")
        return {kind: [n for n in names if not unused.search(n)] for kind, names in report.items()}

    def hide_folder(self, crash: Crash) -> None:
        """Put the user's name for the model in place of our temporary folder's."""
        crash.message = crash.message.replace(str(self.files.folder), self.model.source)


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
    """Return whether the model's code stopped with a bare assertion, or an error with sizes in it."""
    if trial.files.no_reference or (trial.device == "cpu" and blame.is_cpu_limit(crash)):
        return False
    in_model = any(frame.module.startswith(MODEL_PACKAGES) for frame in crash.frames)
    return in_model and (
        not crash.message or bool(re.search(r"(?<![\w.])([2-9]|\d\d+)\b", crash.message))
    )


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
