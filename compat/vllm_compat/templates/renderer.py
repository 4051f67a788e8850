"""A worker process that has a tokenizer open and renders conversations with it."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass, field
from typing import Any

from ..crash import Crash
from ..engine import blame
from ..engine.subject import Subject, lay_out, require_trust_if_needed
from ..errors import HarnessError, Unsupported, Untested
from ..settings import Settings
from ..subjects.models import Model
from ..workers import Job, Worker
from .shapes import Request

# Stands in for the model when a template comes without one.
PLAIN_MODEL = Model("arch:LlamaForCausalLM", "a plain model", None)
CONTROL_TEMPLATE = "control"
CONTROL_REQUEST = {"messages": [{"role": "user", "content": "Hello"}]}
RENDER_SECONDS = 10
RENDER_BYTES = 2 * 2**30


class UnusableTokenizer(Untested):
    """The model's template can still be checked without it."""


@dataclass
class Renderer:
    job: Job
    subject: Subject
    via: str
    tokenizer: dict[str, Any]
    offline_chat_has_tools: bool
    content_format: str = "auto"
    _seen: dict[str, Any] = field(default_factory=dict, init=False)

    def render(
        self, request: Request, template: str | None, via: str | None = None
    ) -> dict[str, Any]:
        """With `template` None, the tokenizer's own is used. Raises `Crash`."""
        key = json.dumps([request, hash(template), via])
        if key not in self._seen:
            if not self.job.is_alive:
                raise Crash(
                    "ProcessDied", "an earlier conversation ended the process", ending="exit"
                )
            try:
                self._seen[key] = self.job.call(
                    "chat.render",
                    request=request,
                    template=template,
                    via=via or self.via,
                    content_format=self.content_format,
                )
            except Crash as crash:
                self._seen[key] = crash
        if isinstance(self._seen[key], Crash):
            raise self._seen[key]
        rendering: dict[str, Any] = self._seen[key]
        return rendering


def open_renderer(worker: Worker, settings: Settings, model: Model | None, via: str) -> Renderer:
    folder, trust = worker.scratch / "chat", settings.trust_remote_code
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    job = worker.start_job(settings.timeout, uses_vllm=via == "vllm")
    subject = tokenizer = None
    try:
        subject = lay_out(job, model or PLAIN_MODEL, folder, trust, "small")
        place = {"folder": str(folder), "trust": trust}
        tokenizer = job.call("chat.open_tokenizer", **place)
        has_tools = via == "vllm" and job.call("chat.open_server_path", **place)
        renderer = Renderer(job, subject, via, tokenizer, has_tools)
        if CONTROL_TEMPLATE not in renderer.render(CONTROL_REQUEST, CONTROL_TEMPLATE)["text"]:
            raise Untested(
                "This release builds this model's prompts by itself, without a template."
            )
        job.call("chat.limit_memory", extra_bytes=RENDER_BYTES)
    except Crash as crash:
        blame.rule_out_exhaustion(crash)
        if model and model.has_tokenizer and tokenizer is None:
            raise UnusableTokenizer(f"Its tokenizer does not load here ({crash}).") from None
        raise _why_not(crash, subject if model else None) from None
    job.seconds = RENDER_SECONDS
    return renderer


def _why_not(crash: Crash, subject: Subject | None) -> Exception:
    """Nothing here is the template's doing, since ours is the only one rendered so far."""
    if subject is None or any(frame.function == "<module>" for frame in crash.frames):
        return HarnessError(f"The environment cannot render a known-good template ({crash}).")
    require_trust_if_needed(subject, crash)
    if not blame.is_cpu_limit(crash) and blame.is_refusal_of_model(crash, is_registered=False):
        return Unsupported(crash.summary)
    return Untested(
        f"The model's own files do not load here, so no template was rendered ({crash})."
    )
