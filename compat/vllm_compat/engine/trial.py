"""Start one engine for a model and record what it did. The load and pooling checks share it."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..crash import Crash
from ..devices import Gpu
from ..errors import HarnessError, Unsupported, Untested
from ..settings import Settings
from ..subjects.models import Model
from ..workers import Job, Worker
from . import blame
from .options import SAMPLING, engine_options, prompts_for
from .subject import Subject, add_weights, lay_out, require_trust_if_needed

# What to ask an engine for, best first, under the names that releases have used.
POOLING_TASKS = {
    "embed": ["embed"],
    "classify": ["classify", "score"],
    "token-scores": ["token_classify", "encode"],
}


@dataclass
class Trial:
    worker: Worker
    settings: Settings
    subject: Subject
    options: dict[str, Any] = field(default_factory=dict)
    prompts: list[list[int]] = field(default_factory=list)
    is_registered: bool = True
    start_crash: Crash | None = None
    request_crash: Crash | None = None
    answers: list[Any] = field(default_factory=list)

    @contextlib.contextmanager
    def engine(self) -> Iterator[Job]:
        """A started engine in a process of its own."""
        with self.worker.job(self.settings.timeout) as job:
            arguments = {"architecture": self.subject.model.architecture, "options": self.options}
            job.call("engine.start", folder=str(self.subject.folder), **arguments)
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
        with self.worker.job(self.settings.timeout) as job:
            try:
                arguments = {
                    "model_class": subject.model_class,
                    "dtype": dtype,
                    "trust": subject.trust,
                }
                report = job.call("reference.load", folder=str(subject.folder), **arguments)
                used = [name for name in report["missing"] if "pooler" not in name]
                if used:
                    raise Untested(f"The checkpoint lacks {used[0]}, so there is no right answer.")
                yield job
            except Crash as crash:
                raise Untested(
                    f"The engine runs, but transformers gives no answer ({crash})."
                ) from None

    def rule_out_others(self, crash: Crash) -> None:
        """Raise, unless the crash is a real failure of this model on this release."""
        crash.message = crash.message.replace(str(self.subject.folder), self.subject.model.source)
        blame.rule_out_machine(crash, self.worker.device)
        require_trust_if_needed(self.subject, crash)
        if crash.ending == "timeout" and self.subject.model.real_weights:
            raise Untested(f"The real weights gave {crash.message}; try a longer --timeout.")
        if blame.is_refusal_of_model(crash, self.is_registered):
            raise Unsupported(crash.summary)
        # Without a reference there are no real tensors, and the shrunken sizes were never tried.
        building = any(frame.function in ("load_model", "forward") for frame in crash.frames)
        if self.subject.no_reference and not self.subject.config_error and building:
            raise Untested(f"No faithful miniature can be made: {self.subject.no_reference}.")


def run_trial(worker: Worker, model: Model, gpu: Gpu | None, settings: Settings) -> Trial:
    if model.is_quantized and not (model.real_weights and gpu):
        raise Untested("The checkpoint is quantized, which runs only with real weights on a GPU.")
    folder = Path(tempfile.mkdtemp(dir=worker.scratch, prefix="model-"))
    trust = settings.trust_remote_code
    with worker.job(settings.timeout) as job:
        try:
            release = job.call("engine.describe_release")
        except Crash as crash:
            return Trial(worker, settings, Subject(model, folder, trust), start_crash=crash)
        try:
            subject = lay_out(job, model, folder, trust, small=not model.real_weights)
            add_weights(job, subject)
        except Crash as crash:
            blame.rule_out_exhaustion(crash)
            raise HarnessError(
                f"No miniature of {model.architecture} could be made ({crash})."
            ) from None
    trial = Trial(worker, settings, subject, prompts=prompts_for(subject))
    trial.options = engine_options(subject, gpu, release["options"])
    trial.is_registered = model.architecture in release["architectures"]
    try:
        with trial.engine() as job:
            _ask(job, trial)
    except Crash as crash:
        trial.start_crash = crash
    return trial


def _ask(job: Job, trial: Trial) -> None:
    kind = trial.subject.model.kind
    try:
        if kind == "generate":
            trial.answers = job.call("engine.generate", prompts=trial.prompts, sampling=SAMPLING)
        else:
            trial.answers = job.call(
                "engine.pool", prompts=trial.prompts, tasks=POOLING_TASKS[kind]
            )
    except Crash as crash:
        trial.request_crash = crash
