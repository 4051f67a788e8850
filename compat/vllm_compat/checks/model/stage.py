"""What a stage of the pipeline is, and what it is given."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_compat.checks.context import Context
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.errors import Untested
from vllm_compat.inputs import drafts
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.weights import Weights
from vllm_compat.matrix.cells import Cell
from .answers import Answer, Answers, held_in
from .checkpoint.full_size import FullSize, has_quantized_files
from .checkpoint.scripts import Layout
from .miniature.options import portable
from .miniature.running import trial_of
from .miniature.trial import Trial
from .serving import Server

# Options that say how a model lies on its cards. A rehearsal judges them, in the miniature's place.
CARD_OPTION = re.compile(
    r"parallel|^gpu_|_gpu_|kv_cache|attention_config|backend$|enforce_eager|compilation|cuda_?graph"
    r"|offload|^max_model_len|^max_num_|block_size|swap_space|all_reduce|chunked_prefill"
    r"|eplb|flashinfer|kernel_config|dbo|mamba_|encoder_tp|cascade|async_scheduling"
)


@dataclass
class Subject:
    """One cell on its way through the pipeline. What several stages need is made on first use."""

    cell: Cell
    context: Context
    workspace: Workspace
    # "load", "pooling" or both.
    checks: Collection[str]
    # A folder that is removed when the last stage has run.
    scratch: Path
    # The package to blame when even a known-good model fails under the user's pins.
    broken_by: str | None = None
    # What the earlier stages said.
    answers: Answers = field(default_factory=dict)

    @functools.cached_property
    def model(self) -> Model:
        """The cell's model, without the options that only a rehearsal for its card can judge."""
        model = self.cell.model
        assert model is not None
        if not (model.real_weights and self.workspace.gpu):  # A draft fits only its real target.
            options = drafts.without_speculation(model.options)
            model = (
                dataclasses.replace(model, options=options) if options != model.options else model
            )
        if self.cell.for_gpu is None:
            return model
        options = {
            name: value
            for name, value in model.options.items()
            if not (CARD_OPTION.search(name) or name in model.card_options)
        }
        return dataclasses.replace(model, options=options, variables={})

    @property
    def has_users_files(self) -> bool:
        """Whether the model is a folder that the user named, and not one that we made."""
        return self.model.folder is not None and self.model.reference is None

    def is_direct(self, check: str) -> bool:
        """Return whether `check` is asked for, with no client between us and the engine."""
        return check in self.checks and self.cell.runnable is None

    @functools.cached_property
    def weights(self) -> Weights | None:
        """The user's weight files, if the model has any."""
        if not (self.has_users_files and self.model.has_weights):
            return None
        weights = Weights(self.model)
        return weights if weights.files or not self.model.on_hub else None

    @functools.cached_property
    def adapter(self) -> Weights | None:
        """The weight files of the user's adapter."""
        adapter = self.model.own_adapter
        return Weights(adapter) if adapter and not self.model.has_described_adapter else None

    @functools.cached_property
    def full(self) -> FullSize:
        """The model at its real size, without any quantization."""
        if self.broken_by:
            raise Untested("Its files were not checked, since these pins break every model.")
        return FullSize(self.workspace, self.model.unquantized, self.scratch, self.workspace.gpu)

    @functools.cached_property
    def server(self) -> Server:
        """The release's request handlers for the model, with no engine behind them."""
        return Server(self.full)

    @property
    def is_served_text(self) -> bool:
        """Whether the user's own tokenizer stands between their text and the model."""
        is_own = self.has_users_files and self.model.has_tokenizer and not self.cell.runnable
        return is_own and not self.model.config.get("is_encoder_decoder")

    @property
    def layout(self) -> Layout:
        """How a script repeats a load of `full`."""
        model, weights, full = self.model, self.weights, self.full
        if has_quantized_files(model):
            model, weights = model.unquantized, None
        options = portable(full.options, model, full.gpu)
        environment = self.workspace.environment
        return Layout(environment, model, weights, self.adapter, full.files.config, options)

    @property
    def trial(self) -> Trial:
        """The model's run in an engine. A client sends text, and so needs the whole vocabulary."""
        return trial_of(self.workspace, self.model, takes_text=self.cell.runnable is not None)

    def evidence(self, stage: str) -> Any:
        """Return what an earlier stage learnt, or None if it did not run to its end."""
        return next((held.evidence for held in held_in(self.answers.get(stage, []))), None)


@dataclass(frozen=True)
class Stage:
    """One step of the model checks. CONTRIBUTING.md walks through adding one."""

    # What `covered` and `not_covered` call it.
    name: str
    # Yields `Held`, a `Gap`, `NotApplicable` or an error, and any warnings and notes. It may raise
    # `Untested` or `Unsupported`, and may leave a probe's crash uncaught: each becomes a gap.
    run: Callable[[Subject], Iterable[Answer]]
    applies: Callable[[Subject], bool] = lambda subject: True
    # Earlier stages. If one of them stops a pass, or did not run, this one does not run either.
    needs: tuple[str, ...] = ("files",)
    # Whether the cell is `untested` if this stage is cut short. Otherwise its pass is partial.
    is_required: bool = True
    # Most faults explain all that goes wrong after them, so most stages stop at the first error.
    runs_after_errors: bool = False
    # Whether the search is also run for its warnings that offer changes, in a cell that passes.
    fixes_warnings: bool = False
    # What its answers depend on beyond `subject.model` and the card. They are kept under all that.
    inputs: Callable[[Subject], Hashable] = lambda subject: None
