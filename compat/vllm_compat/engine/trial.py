"""Start one engine for a model and record what it did. The load and pooling checks share it."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..crash import Crash
from ..devices import Gpu
from ..errors import HarnessError, Unsupported, Untested
from ..settings import Settings
from ..subjects.models import Model
from ..workers import Job, Worker
from . import blame
from .defaults import MODEL_PACKAGES, rule_out_default_config, rule_out_gaps
from .options import SAMPLING, engine_options, prompts_for
from .stray_tokens import StrayTokens, find_stray_tokens
from .subject import MEDIA_CONFIG, Subject, build, lay_out, require_trust_if_needed

# What to ask an engine for, best first, under the names that releases have used.
POOLING_TASKS = {
    "embed": ["embed"],
    "classify": ["classify", "score"],
    "token-scores": ["token_classify", "encode"],
}
PAIRS = [["Who hunts at night?", "Owls do."], ["Who hunts at night?", "Rain is wet."]]


class MissingTensor(Untested):
    """The engine starts without a tensor that the model needs."""


@dataclass
class Trial:
    worker: Worker
    settings: Settings
    subject: Subject
    options: dict[str, Any] = field(default_factory=dict)
    prompts: list[list[int]] = field(default_factory=list)
    # The release's engine options, pooler fields and architectures.
    release: dict[str, list[str]] = field(default_factory=dict)
    implementation: str | None = None
    start_crash: Crash | None = None
    request_crash: Crash | None = None
    answers: list[Any] = field(default_factory=list)
    # What a cross-encoder gives for `pairs`.
    scores: list[dict[str, Any]] = field(default_factory=list)
    pairs: list[list[str]] = field(default_factory=list)
    stray: StrayTokens | None = None
    takes_text: bool = True

    @property
    def crash(self) -> Crash | None:
        return self.start_crash or self.request_crash

    @property
    def reference_name(self) -> str:
        if self.subject.model.reference or self.subject.adapter:
            return "PEFT's"
        version = self.subject.overlay_pin("transformers")
        return f"those of transformers {version}" if version else "transformers'"

    def reference_job(self) -> contextlib.AbstractContextManager[Job]:
        overlay = self.subject.overlay
        worker = self.worker.layered(overlay) if overlay else self.worker
        return worker.job(self.settings.timeout)

    @contextlib.contextmanager
    def engine(self) -> Iterator[Job]:
        """A started engine in a process of its own."""
        with self.worker.job(self.settings.timeout) as job:
            arguments = {"architecture": self.subject.model.architecture, "options": self.options}
            job.call("engine.start", folder=str(self.subject.folder), **arguments)
            if adapter := self.subject.adapter:
                job.call("adapters.attach", path=str(adapter))
            yield job

    @contextlib.contextmanager
    def reference(self, dtype: str = "float32") -> Iterator[Job]:
        """transformers with the same weights, in a process that no engine has touched."""
        subject = self.subject
        if subject.no_reference:
            require_trust_if_needed(subject, None)
            raise Untested(
                f"The engine runs, but nothing checks its results: {subject.no_reference}."
            )
        with self.reference_job() as job:
            try:
                report = self.load_reference(job, dtype)
                if missing := report["missing"]:
                    # With tensors to spare, vLLM may know it under another name.
                    raise (Untested if report["unexpected"] else MissingTensor)(
                        f"The checkpoint lacks {missing[0]}, so there is no right answer."
                    )
                yield job
            except Crash as crash:
                raise Untested(
                    f"The engine runs, but transformers gives no answer ({crash})."
                ) from None

    def reference_outputs(self, inputs: list[dict[str, Any]], dtype: str = "float32") -> list[Any]:
        """Hidden states for an embedding model, and logits for any other."""
        subject = self.subject
        with self.reference(dtype) as job:
            arguments = {"inputs": inputs, "states": subject.model.kind == "embed"}
            return list(
                job.call(
                    "texts.outputs", folder=str(subject.folder), trust=subject.trust, **arguments
                )
            )

    def load_reference(self, job: Job, dtype: str = "float32") -> dict[str, list[str]]:
        """Return the tensors that transformers finds "missing" and "unexpected"."""
        subject = self.subject
        arguments = {"model_class": subject.model_class, "dtype": dtype, "trust": subject.trust}
        folder = subject.model.reference or subject.folder
        if subject.model.own_adapter:
            arguments["adapter"] = str(subject.adapter)
        report = job.call(
            "reference.load", folder=str(folder), untied=subject.is_untied, **arguments
        )
        # Encoders come with and without a pooler, whether or not their task uses one.
        unused = re.compile(
            r"pooler|^(lm_head|cls)\." if subject.model.kind == "embed" else "pooler"
        )
        return {kind: [n for n in names if not unused.search(n)] for kind, names in report.items()}

    def hide_folder(self, crash: Crash) -> None:
        crash.message = crash.message.replace(str(self.subject.folder), self.subject.model.source)

    def rule_out_others(self, crash: Crash) -> None:
        """Raise, unless the crash is a real failure of this model on this release."""
        self.hide_folder(crash)
        blame.rule_out_machine(crash, self.worker.device)
        require_trust_if_needed(self.subject, crash)
        if crash.ending == "timeout" and self.subject.model.real_weights:
            raise Untested(f"The real weights gave {crash.message}; try a longer --timeout.")
        rule_out_default_config(crash, self.subject.model)
        is_registered = self.subject.model.architecture in self.release.get("architectures", ())
        if self.release and blame.is_refusal_of_model(crash, is_registered):
            ours = self.options.keys() - self.subject.model.options.keys()
            words = [self.options[name] if name == "dtype" else name for name in ours]
            if is_registered and any(word in crash.message for word in words):
                raise Untested(
                    f"The release refuses an option that we chose; set it yourself ({crash})."
                )
            raise Unsupported(crash.summary)
        rule_out_gaps(crash, self.subject, is_registered, self.worker, self.settings.timeout)
        # Without a reference there are no real tensors, and the shrunken sizes were never tried.
        building = any(frame.function in ("load_model", "forward") for frame in crash.frames)
        if self.subject.no_reference and not self.subject.config_error and building:
            raise Untested(f"No faithful miniature can be made: {self.subject.no_reference}.")


def run_trial(
    worker: Worker, model: Model, gpu: Gpu | None, settings: Settings, takes_text: bool = False
) -> Trial:
    """With `takes_text`, a miniature keeps the model's whole vocabulary."""
    if model.is_quantized and not (model.real_weights and gpu):
        raise Untested("The checkpoint is quantized, which runs only with real weights on a GPU.")
    if not takes_text and _can_cut_vocabulary(model):
        trial = _try_at("tiny", worker, model, gpu, settings)
        trial.takes_text = False
        if not (trial.crash or trial.stray):
            return trial
    trial = _try_at("full" if model.real_weights else "small", worker, model, gpu, settings)
    if trial.crash and not model.real_weights and _could_be_our_sizes(trial.crash, trial):
        wide = _try_at("wide", worker, model, gpu, settings)
        if wide.crash and wide.crash.ending == "timeout":
            raise Untested(
                f"Smaller widths may cause its crash ({trial.crash}), and its own are too slow here."
            )
        if not wide.crash or wide.crash.cause != trial.crash.cause:
            return wide
    return trial


def _can_cut_vocabulary(model: Model) -> bool:
    """The embeddings are most of a miniature, and the full-size load has seen the real ones."""
    is_plain = model.kind == "generate" and not any(map(MEDIA_CONFIG.fullmatch, model.config))
    return is_plain and model.has_weights and not model.real_weights


def _could_be_our_sizes(crash: Crash, trial: Trial) -> bool:
    """A size that does not fit shows as a bare assertion, or as an error that has numbers in it."""
    if trial.subject.no_reference or (trial.worker.device == "cpu" and blame.is_cpu_limit(crash)):
        return False
    in_model = any(frame.module.startswith(MODEL_PACKAGES) for frame in crash.frames)
    return in_model and (not crash.message or bool(re.search(r"(?<![\w.])\d+\b", crash.message)))


def _try_at(size: str, worker: Worker, model: Model, gpu: Gpu | None, settings: Settings) -> Trial:
    folder = Path(tempfile.mkdtemp(dir=worker.scratch, prefix="model-"))
    trust = settings.trust_remote_code
    with worker.job(settings.timeout) as job:
        try:
            release = job.call("engine.describe_release")
        except Crash as crash:
            return Trial(worker, settings, Subject(model, folder, trust), start_crash=crash)
        subject = None
        try:
            subject = lay_out(job, model, folder, trust, size)
            pairs = _pairs_for(job, subject)
            subject = build(subject, worker, size, settings.timeout)
        except Crash as crash:
            blame.rule_out_exhaustion(crash)
            if subject is None or not worker.environment.has_users_pins:
                raise HarnessError(
                    f"No miniature of {model.architecture} could be made ({crash})."
                ) from None
            # What breaks our miniature may break vLLM too, and then its error is the answer.
            subject.no_reference = f"no miniature can be made under these pins ({crash})"
    trial = Trial(worker, settings, subject, prompts=prompts_for(subject), pairs=pairs)
    trial.options = engine_options(subject, gpu, release["options"])
    trial.release = release
    _run(trial)
    if trial.start_crash and _could_be_our_batch(trial.start_crash, trial):
        options = {name: value for name, value in trial.options.items() if name != "max_num_seqs"}
        retry = replace(trial, options=options, start_crash=None)
        _run(retry)
        if not retry.start_crash or retry.start_crash.cause != trial.start_crash.cause:
            return retry
    return trial


def _could_be_our_batch(crash: Crash, trial: Trial) -> bool:
    """A release derives its limits on a batch from `max_num_seqs`, and an image may not fit them."""
    if "max_num_seqs" in trial.subject.model.options or not crash.is_refusal:
        return False
    context = trial.options["max_model_len"]
    return type(context) is int and str(trial.options["max_num_seqs"] * context) in crash.message


def _run(trial: Trial) -> None:
    try:
        with trial.engine() as job:
            trial.implementation = job.call("engine.implementation")
            _ask(job, trial)
            if not trial.crash:
                trial.stray = find_stray_tokens(
                    job, trial.subject, lambda ids: _send(job, trial, [ids])
                )
    except Crash as crash:
        trial.start_crash = crash


def _pairs_for(job: Job, subject: Subject) -> list[list[str]]:
    if subject.model.kind == "classify" and len(subject.settings.get("id2label") or ()) == 1:
        with contextlib.suppress(Crash):  # The engine meets the same error.
            if job.call("texts.joins_pairs", folder=str(subject.folder), trust=subject.trust):
                return PAIRS
    return []


def _send(job: Job, trial: Trial, prompts: list[list[int]]) -> Any:
    kind = trial.subject.model.kind
    if kind == "generate":
        return job.call("engine.generate", prompts=prompts, sampling=SAMPLING)
    return job.call("engine.pool", prompts=prompts, tasks=POOLING_TASKS[kind])


def _ask(job: Job, trial: Trial) -> None:
    try:
        trial.answers = _send(job, trial, trial.prompts)
        if trial.pairs:
            trial.scores = job.call("pooling.score", pairs=trial.pairs)
    except Crash as crash:
        if trial.answers and crash.is_refusal:
            trial.subject.notes.append(f"pairs of texts are not scored ({crash})")
        else:
            trial.request_crash = crash
