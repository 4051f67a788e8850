"""What a check has to work with."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field, replace

from .checkpoint.inspection import Inspection, inspect
from .devices import Gpu
from .engine.trial import Trial, run_trial
from .environments.environment import Environment
from .settings import Settings
from .subjects.models import Model
from .templates.renderer import Renderer, open_renderer
from .workers import Worker


@dataclass
class Bench:
    worker: Worker
    settings: Settings
    gpu: Gpu | None
    # The package to blame when even a known-good model fails under the user's pins.
    broken_by: str | None = None
    _inspection: Inspection | None = field(default=None, repr=False)
    _trial: tuple[str, Trial] | None = field(default=None, repr=False)
    _renderer: tuple[object, Renderer] | None = field(default=None, repr=False)

    @property
    def environment(self) -> Environment:
        return self.worker.environment

    def inspection(self, model: Model) -> Inspection:
        if self._inspection is None or self._inspection.model.fingerprint != model.fingerprint:
            self._inspection = inspect(self.worker, model, self.gpu, self.settings)
        return self._inspection

    def trial(self, model: Model, takes_text: bool = False) -> Trial:
        """Only the latest is kept, since a miniature with a full vocabulary is large."""
        kept = self._trial[1] if self._trial and self._trial[0] == model.fingerprint else None
        if kept is None or (takes_text and not kept.takes_text):
            for folder in self.worker.scratch.glob("model-*"):
                shutil.rmtree(folder)
            self._trial = None
            kept = run_trial(self.worker, model, self.gpu, self.settings, takes_text)
            self._trial = model.fingerprint, kept
        return kept

    def renderer(self, model: Model | None, via: str) -> Renderer:
        """Templates share a process until one of them ends it."""
        key = model and model.fingerprint, via
        if not (self._renderer and self._renderer[0] == key and self._renderer[1].job.is_alive):
            self._renderer = key, open_renderer(self.worker, self.settings, model, via)
        return replace(self._renderer[1])  # With no renderings remembered.
