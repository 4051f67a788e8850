"""Crashes that come from what a lone config, or transformers' default one, does not have."""

from __future__ import annotations

from ..crash import Crash
from ..errors import Untested
from ..subjects.models import Model
from ..workers import Worker
from .subject import Subject

MODEL_PACKAGES = ("vllm.model_executor.models.", "vllm.models.")


def rule_out_default_config(crash: Crash, model: Model) -> None:
    """A model's constructors see nothing of a checkpoint but the config."""
    is_turned_down = any(
        frame.module.startswith(MODEL_PACKAGES) and frame.function == "__init__"
        for frame in crash.frames[-1:]
    )
    if is_turned_down and model.folder is None and not (model.overrides or model.options):
        raise Untested(f"This needs a checkpoint's own config ({crash}).")


def rule_out_gaps(
    crash: Crash, subject: Subject, is_registered: bool, worker: Worker, seconds: float
) -> None:
    """Published checkpoints have keys, and processor files, that we cannot make up."""
    is_default = subject.model.folder is None
    lacks_key = crash.type == "AttributeError" and any(
        frame.module.endswith(".configuration_utils") for frame in crash.frames[-1:]
    )
    in_processor = any(".processing_" in frame.module for frame in crash.frames)
    if subject.lacks_processor or (is_default and (lacks_key or in_processor)):
        raise Untested(f"This needs a checkpoint's own config and processor files ({crash}).")
    if subject.has_generated_tokenizer and crash.is_refusal and "tokenizer" in crash.summary:
        raise Untested(f"This needs a checkpoint's own tokenizer ({crash}).")
    # With overrides, the user asks about just that config.
    if is_default and not subject.model.overrides:
        # vLLM follows the names in published checkpoints, which transformers may spell anew.
        if not subject.model.options and is_registered and _is_loading_tensors(crash):
            raise Untested(f"This needs a checkpoint's own tensor names ({crash}).")
        if trouble := subject.config_error or _run_on_text(subject, worker, seconds):
            raise Untested(
                f"transformers cannot run its own default config on text ({trouble}); "
                "name a checkpoint."
            )


def _is_loading_tensors(crash: Crash) -> bool:
    return any(frame.function == "load_weights" for frame in crash.frames)


def _run_on_text(subject: Subject, worker: Worker, seconds: float) -> Crash | None:
    if subject.no_reference:
        return None
    function = "hidden_states" if subject.model.kind == "embed" else "logits"
    arguments = {"model_class": subject.model_class, "dtype": "float32", "trust": False}
    with worker.job(seconds) as job:
        try:
            job.call("reference.load", folder=str(subject.folder), **arguments)
            job.call(f"reference.{function}", prompt=[4, 5, 6])
        except Crash as crash:
            return crash
    return None
