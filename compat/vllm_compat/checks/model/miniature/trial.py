"""The record of one start of an engine. Most stages judge parts of it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_compat.checks.attempt import Attempt
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.models import Model
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import LLM, Call, Reference, Release
from .folder import ModelFolder, untrusted_code
from .long_runs import LongRun
from .options import (
    CONTEXT,
    SAMPLING,
    at_own_length,
)

# What to ask an engine for, best first, under the names that releases have used.
POOLING_TASKS = {
    "embed": ["embed"],
    "classify": ["classify", "score"],
    "token-scores": ["token_classify", "encode"],
}
NO_REFERENCE = (
    "To compare them, pin a transformers that runs the model with --transformers, or pass "
    "--trust-remote-code for a checkpoint that brings its own code."
)
SENTENCES = ["Who hunts at Night?", "OWLS do, 9 times in 10.", "rain"]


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
