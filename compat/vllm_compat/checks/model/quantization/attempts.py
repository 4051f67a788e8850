"""Put a quantized model to the release's loader, for a described card."""

import dataclasses
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.weights import Weights
from vllm_compat.runtime.cards import NamedCard
from vllm_compat.runtime.environments.overlay import Overlay, build_overlay
from vllm_compat_worker import protocol
from ..checkpoint.full_size import FullSize, Load
from ..checkpoint.inspection import OnCard
from ..engine.options import needed_options
from .settings import settings_of

STAGES = ("engine", "model", "weights", "done")
# Options about several cards, about memory, or about how the files are read.
LEFT_OUT = re.compile(r"parallel|executor|offload|^load_format$")
# Methods whose package vLLM asks its users to install.
PACKAGES = ("bitsandbytes",)


class Gap(TypedDict):
    parameter: str
    modules: list[str]
    is_sure: bool | None


@dataclass
class CardLoad(Load):
    """`vllm_compat_worker.weights.quantized` explains each further part."""

    method: str | None = None
    has_guessed: bool = False
    quantized_layers: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    casts: dict[str, list[str]] = field(default_factory=dict)


class Attempt:
    """One load. Without quantized tensors to load, the model is only built."""

    def __init__(self, workspace: Workspace, model: Model, card: NamedCard, scratch: Path) -> None:
        self.workspace, self.model, self.card, self._scratch = workspace, model, card, scratch
        own = Path(tempfile.mkdtemp(dir=scratch))
        self.full = full = FullSize(workspace.worker, model, None, workspace.settings, own)
        self.settings = settings_of(model)
        self.weights = self._weights()
        options = {**needed_options(full.subject, full.known_options), **model.options}
        self.options = {k: v for k, v in options.items() if not LEFT_OUT.search(k)}
        self.options.update({} if self.weights else {"load_format": "dummy"})
        self.overlay = self._overlay()
        self.load = self._load(full.stage(self.weights) if self.weights else full.subject.folder)

    @property
    def on_card(self) -> OnCard:
        pins = self.overlay.pins if self.overlay else ()
        return OnCard(self.card, self.options, self.full.subject.config, self.weights, pins)

    def of(self, model: Model) -> "Attempt":
        return Attempt(self.workspace, model, self.card, self._scratch)

    def is_further_than(self, other: "Attempt") -> bool:
        """One fault often hides the next, so it is enough to stop at a later tensor."""
        if not (self.load.crash and other.load.crash):
            return not self.load.crash
        reached = [(STAGES.index(a.load.stage), len(a.load.read)) for a in (self, other)]
        return reached[0] > reached[1]

    def _weights(self) -> Weights | None:
        """Those that the release quantizes as it loads have been loaded on the CPU."""
        model = self.model
        if not model.has_weights or model.is_unquantized:
            return None
        if not self.settings and model.is_quantized:
            return None
        weights = Weights(model)
        return weights if weights.files or not model.on_hub else None

    def _overlay(self) -> Overlay | None:
        environment = self.workspace.environment
        methods = self.model.options.get("quantization"), self.settings and self.settings.method
        wanted = [p for p in PACKAGES if p in methods and p not in environment.packages]
        if not wanted or environment.resolution == "existing":
            return None
        return build_overlay(environment, wanted, environment.cutoff)

    def _load(self, folder: Path) -> CardLoad:
        worker = self.workspace.worker.rehearsing(self.card.description(), self.overlay)
        with worker.job(self.workspace.settings.timeout) as job:
            try:
                report: dict[str, Any] = job.call(protocol.load_for_card(folder, self.options))
            except Crash as crash:
                return CardLoad("engine", crash)
        if not report["crash"]:
            return CardLoad(**report)
        stop = Crash.from_json(report["crash"])
        # What follows differs from run to run: a folder of ours, or a set in any order.
        unstable = rf"{re.escape(str(self._scratch))}|\{{['\"]"
        stop.message = re.split(unstable, stop.message)[0].rstrip()
        return dataclasses.replace(CardLoad(**report), crash=stop)
