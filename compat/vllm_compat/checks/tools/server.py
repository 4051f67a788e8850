"""A worker process that holds the release's server, and starts it anew for each set-up."""

import functools
import shutil
from dataclasses import dataclass
from pathlib import Path

from vllm_compat.checks import blame
from vllm_compat.checks.model.miniature.assembly import lay_out
from vllm_compat.checks.model.miniature.folder import ModelFolder
from vllm_compat.checks.template.renderer import RENDER_SECONDS, rule_out_bug_in_rendering
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError
from vllm_compat.core.files import digest
from vllm_compat.inputs.models import Model
from vllm_compat.runtime.workers import Job
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import (
    SERVER,
    TOKENIZER,
    Answer,
    Call,
    Json,
    Reply,
    TokenizerDesign,
    Written,
)
from .markers import MARKER

REPLY_SECONDS = 60
EXTRA_BYTES = 8 * 2**30
# vLLM keeps something of every engine, so the process is replaced after this many starts.
MAX_STARTS = 2000
BLANK: TokenizerDesign = {"markers": [], "special": [], "stops": [], "words": []}


@dataclass(frozen=True)
class Parsers:
    tool: str | None = None
    reasoning: str | None = None

    def __str__(self) -> str:
        named = [f"the {kind} parser {name}" for kind, name in vars(self).items() if name]
        return " and ".join(named) or "no parser"


@dataclass(frozen=True)
class Setup:
    """What `vllm serve` is started with."""

    folder: Path
    template: str
    parsers: Parsers


class Server:
    """The server that a release's cells share. A process that a parser has ended or hung is replaced."""

    def __init__(self, workspace: Workspace) -> None:
        self.worker, self.settings = workspace.worker.on_cpu(), workspace.settings
        self._job: Job | None = None
        self._running: Setup | None = None
        self._tokenizer: Path | None = None
        self._starts = 0
        self._model: ModelFolder | None = None
        facts = self._set_up(protocol.describe_parsers())
        self.names: dict[str, list[str]] = {kind: facts[kind] for kind in ("tool", "reasoning")}
        self.needs_switch: bool = facts["needs_switch"]
        self.can_be_scripted: bool = facts["can_be_scripted"]

    @classmethod
    def of(cls, workspace: Workspace) -> "Server":
        return workspace.latest("server", None, lambda: cls(workspace))

    @functools.cached_property
    def parser_markers(self) -> list[str]:
        """Every marker that one of the release's parsers knows."""
        return [text for text in self._set_up(protocol.parser_strings()) if MARKER.fullmatch(text)]

    def generated(self, design: TokenizerDesign) -> Path:
        """Return the folder of a model that has a tokenizer of this design."""
        # vLLM remembers a tokenizer by its path.
        folder = self.worker.scratch / f"served-{digest(design)}"
        if not (folder / "generation_config.json").exists():  # It is written last.
            self._set_up(protocol.generate_marked_model(folder, design))
        return folder

    def laid_out(self, model: Model) -> ModelFolder:
        """Lay out the model's tokenizer and config, without its weights. Raises `Crash`."""
        folder = self.worker.scratch / f"served-{digest(model.fingerprint)}"
        if self._model is None or self._model.folder != folder:
            if self._model:
                shutil.rmtree(self._model.folder)
            self._model = None
            folder.mkdir(exist_ok=True)
            trust = self.settings.trust_remote_code
            self._model = lay_out(self._live_job(), model, folder, trust, "small")
        return self._model

    def open_tokenizer(self, folder: Path) -> None:
        self._live_job()
        if folder != self._tokenizer:
            self._call(protocol.open_tokenizer(folder, self.settings.trust_remote_code))
            self._tokenizer = folder

    def render(self, folder: Path, request: Json, template: str) -> str:
        call = protocol.render_with_transformers(TOKENIZER, request, template)
        try:
            self.open_tokenizer(folder)
            return self._call(call, RENDER_SECONDS)["text"]
        except Crash as crash:
            rule_out_bug_in_rendering(crash)
            raise

    def is_one_token(self, folder: Path, text: str) -> bool:
        self.open_tokenizer(folder)
        return text in self._call(protocol.describe_tokenizer(TOKENIZER))["added"] or (
            len(self._call(protocol.tokenize(TOKENIZER, text))) == 1
        )

    def flags(self, parsers: Parsers) -> list[str]:
        tool, reasoning = parsers.tool, parsers.reasoning
        words = ["--enable-auto-tool-choice", "--tool-call-parser", tool] if tool else []
        if reasoning:
            words += [*["--enable-reasoning"] * self.needs_switch, "--reasoning-parser", reasoning]
        return words

    def start_call(self, setup: Setup) -> Call[None]:
        flags = self.flags(setup.parsers)
        if self.settings.trust_remote_code:
            flags.append("--trust-remote-code")
        return protocol.start_scripted_server(SERVER, setup.folder, setup.template, flags)

    def start(self, setup: Setup) -> None:
        """Start the server, unless it runs so already. Raises `Crash` with whatever stops it."""
        if self._job and self._starts >= MAX_STARTS:
            self._job.end()
        self._live_job()
        if setup != self._running:
            if not self._starts:
                self._set_up(protocol.open_scripted_server())
            self._running, self._starts = None, self._starts + 1
            self._call(self.start_call(setup))
            self._running = setup

    def send(self, setup: Setup, request: Json, written: Written, chunk: int | None) -> Reply:
        """Return the reply. Raises `Crash` if the server does not start, hangs or dies."""
        self.start(setup)
        try:
            return self._call(protocol.send_turn(SERVER, request, written, chunk), REPLY_SECONDS)
        except Crash as crash:
            if crash.ending:
                raise
            self._live_job().end()
            raise HarnessError(
                f"The scripted engine does not fit this release ({crash})."
            ) from None

    def _live_job(self) -> Job:
        if self._job is None or not self._job.is_alive:
            self._job = self.worker.start_job(self.settings.timeout, uses_vllm=True)
            self._running, self._tokenizer, self._starts = None, None, 0
            self._set_up(protocol.limit_memory(EXTRA_BYTES))
        return self._job

    def _set_up(self, call: Call[Answer]) -> Answer:
        """Make a call in which no template or parser has a part, so that none gets the blame."""
        try:
            return self._call(call)
        except Crash as crash:
            if self._job:
                self._job.end()  # It may be half set up.
            blame.rule_out_own_trouble(crash)
            raise HarnessError(f"The environment cannot set its server up ({crash}).") from None

    def _call(self, call: Call[Answer], seconds: float | None = None) -> Answer:
        job = self._live_job()
        job.seconds = seconds or self.settings.timeout
        return job.call(call)
