"""A worker process that has a tokenizer open and renders conversations with it."""

import json
import shutil
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_compat.checks import blame
from vllm_compat.checks.model.miniature.assembly import lay_out
from vllm_compat.checks.model.miniature.folder import ModelFolder, untrusted_code
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, Unsupported, Untested
from vllm_compat.inputs.models import PLAIN_MODEL, Model
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import HANDLER, TOKENIZER, Answer, Call, Prompt, TokenizerFacts
from .faults import is_runaway
from .shapes import Request

CONTROL_TEMPLATE = "control"
CONTROL_REQUEST = {"messages": [{"role": "user", "content": "Hello"}]}
RENDER_SECONDS = 10
RENDER_BYTES = 2 * 2**30


class UnusableTokenizer(Untested):
    """The model's tokenizer does not load. Its template can still be checked without it."""


def rule_out_bug_in_rendering(crash: Crash) -> None:
    """Raise `HarnessError` if a bug of ours crashed the rendering.

    The rules about the machine are not asked: it is we who limit a rendering's memory, and an error
    may quote a conversation about a full disk.
    """
    if not is_runaway(crash):
        blame.apply((blame.stand_in_bug, blame.worker_bug), blame.Failure(crash, ""))


@dataclass
class Renderer:
    job: Job
    subject: ModelFolder
    via: str
    tokenizer: TokenizerFacts
    # The calls that opened the tokenizer and, on vLLM's path, the server's handler.
    opening_calls: list[Call[Any]]
    content_format: str = "auto"
    # The timeout or death that ended the process.
    ended_by: Crash | None = field(default=None, init=False)
    _seen: dict[str, Prompt | Crash] = field(default_factory=dict, init=False)

    def render_call(self, request: Request, template: str | None, via: str = "") -> Call[Prompt]:
        if (via or self.via) == "vllm":
            return protocol.render_as_server(HANDLER, request, template, self.content_format)
        return protocol.render_with_transformers(TOKENIZER, request, template)

    def render(self, request: Request, template: str | None, via: str = "") -> Prompt:
        """Render one conversation; with the tokenizer's template if given None. Raises `Crash`."""
        key = json.dumps([request, hash(template), via])
        if key not in self._seen:
            try:
                self._seen[key] = self._call(self.render_call(request, template, via))
            except Crash as crash:
                self._seen[key] = crash
        if isinstance(rendering := self._seen[key], Crash):
            raise rendering
        return rendering

    def tokenize(self, text: str) -> list[int]:
        return self._call(protocol.tokenize(TOKENIZER, text))

    def _call(self, call: Call[Answer]) -> Answer:
        if self.ended_by:
            raise self.ended_by
        try:
            return self.job.call(call)
        except Crash as crash:
            rule_out_bug_in_rendering(crash)
            self.ended_by = crash if crash.ending else None
            raise


def renderer_for(workspace: Workspace, model: Model | None, via: str) -> Renderer:
    """Return a renderer for the model. Templates share its process until one of them ends it."""
    key = model and model.fingerprint, via
    shared = workspace.latest(
        "renderer", key, lambda: _open(workspace, model, via), lambda kept: kept.job.is_alive
    )
    return replace(shared)  # With no renderings remembered.


def _open(workspace: Workspace, model: Model | None, via: str) -> Renderer:
    worker, settings = workspace.worker, workspace.settings
    folder, trust = worker.scratch / "chat", settings.trust_remote_code
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    job = worker.start_job(settings.timeout, uses_vllm=via == "vllm")
    subject = tokenizer = None
    try:
        subject = lay_out(job, model or PLAIN_MODEL, folder, trust, "small")
        calls = [protocol.open_tokenizer(folder, trust)]
        job.call(calls[0])
        tokenizer = job.call(protocol.describe_tokenizer(TOKENIZER))
        if via == "vllm":
            calls.append(protocol.open_chat_handler(folder, {"trust_remote_code": trust}, None))
            job.call(calls[1])
        renderer = Renderer(job, subject, via, tokenizer, calls)
        if CONTROL_TEMPLATE not in renderer.render(CONTROL_REQUEST, CONTROL_TEMPLATE)["text"]:
            if model is None:
                raise HarnessError(
                    "The worker does not fit this release, which ignores our template."
                )
            raise Untested(
                "This release builds this model's prompts by itself, without a template."
            )
        job.call(protocol.limit_memory(RENDER_BYTES))
    except Crash as crash:
        blame.rule_out_own_trouble(crash)
        if model and model.has_tokenizer and tokenizer is None and not crash.ending:
            raise UnusableTokenizer(f"Its tokenizer does not load here ({crash}).") from None
        raise _why_not(crash, subject if model else None) from None
    job.seconds = RENDER_SECONDS
    return renderer


def _why_not(crash: Crash, subject: ModelFolder | None) -> Exception:
    """Return why there is no verdict. Only our control template has been rendered so far."""
    if subject is None or any(frame.function == "<module>" for frame in crash.frames):
        return HarnessError(f"The environment cannot render a known-good template ({crash}).")
    if stop := untrusted_code(subject, crash):
        return stop
    if not blame.is_cpu_limit(crash) and blame.is_refusal_of_model(crash, is_registered=False):
        return Unsupported(crash.summary)
    return Untested(
        f"The model's own files do not load here, so no template was rendered ({crash})."
    )
