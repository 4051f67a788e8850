"""Fixes for a model that does not load or gives wrong results: options and config keys."""

import dataclasses
import itertools
import json
import shutil
from collections.abc import Iterator
from typing import Any

from vllm_compat.checks.fix import Fix
from vllm_compat.checks.flags import as_arguments
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.errors import NoVerdict
from vllm_compat.inputs.models import Model
from .. import load, long_context, pooling, pooling_requests
from ..checkpoint.inspection import inspection_of
from ..engine.trial import Trial, run_trial
from ..quantization.inspection import whole_inspection
from ..usage import usage

MAX_TRIES = 12
# What a fix calls the folder that its script writes.
MERGED = "merged"
# The names under which releases have switched a pooler's final activation.
ACTIVATIONS = ("use_activation", "activation", "softmax")


def search(trial: Trial, workspace: Workspace, original: Model) -> Fix | None:
    """Return the first change to the user's `original` with which the results are right."""
    if trial.subject.no_reference or not trial.options or workspace.broken_by:
        return None
    respelling = inspection_of(workspace, original).respelling
    for model in itertools.islice(_candidates(trial, respelling), MAX_TRIES):
        try:
            attempt = run_trial(workspace.worker, model, workspace.gpu, workspace.settings)
        except NoVerdict:
            continue
        try:
            fix = as_it_is(attempt, original)
            if fix and fix.model and _keeps_quantization_sound(fix.model, workspace):
                return fix
        finally:
            shutil.rmtree(attempt.subject.folder)
    return None


def as_it_is(trial: Trial, original: Model) -> Fix | None:
    """The trial's model as a replacement for `original`, if it passes every check."""
    model = trial.subject.model
    if trial.crash or (trial.stray and trial.stray.is_needed and trial.stray.crash):
        return None
    try:
        outcome, script = (load if model.kind == "generate" else pooling).compare(trial)
        if model.kind == "generate" and outcome.status == "pass":
            long_context.judge(trial, outcome)
        if model.requests:
            pooling_requests.send_the_users(trial, outcome)
    except NoVerdict:
        return None
    if outcome.status != "pass":
        return None
    model = _quantized_as(original, model)
    summary = f"{_describe(original, model)} {outcome.reason}".strip()
    return Fix(summary, *usage(model), script, model=model)


def _quantized_as(original: Model, model: Model) -> Model:
    """Give a model that was tried without its quantization the user's own back."""
    if original.is_unquantized or not model.is_unquantized:
        return model
    own = {k: v for k, v in original.options.items() if k not in original.unquantized.options}
    return dataclasses.replace(
        model,
        options={**own, **model.options},
        real_weights=original.real_weights,
        is_unquantized=False,
    )


def _keeps_quantization_sound(model: Model, workspace: Workspace) -> bool:
    """Another backend, say, may not take what the miniature was tried without."""
    if not model.is_quantized:
        return True
    inspection = whole_inspection(workspace, model)
    return not (inspection.errors or inspection.refusal)


def _candidates(trial: Trial, respelling: dict[str, Any]) -> Iterator[Model]:
    """Smallest changes first. None turns a scorer into an embedder, which would pass for nothing."""
    model = original = trial.subject.model
    if respelling:
        model = model.with_config(respelling)
        yield model
    own = model.options
    removals = [{key: value for key, value in own.items() if key != name} for name in own]
    additions = [{**own, **change} for change in _option_changes(trial, model)]
    distinct = {json.dumps(options, sort_keys=True): options for options in removals + additions}
    for options in distinct.values():
        candidate = dataclasses.replace(model, options=options)
        if options != original.options and candidate.kind == model.kind:
            yield candidate


def _option_changes(trial: Trial, model: Model) -> list[dict[str, Any]]:
    """Only options that this release has."""
    known = trial.release["options"]
    backends = [{"model_impl": name} for name in ("transformers", "vllm") if "model_impl" in known]
    if model.kind == "generate":
        return backends
    task = "embed" if model.kind == "embed" else "classify"
    modes = [{"runner": "pooling", "convert": task}] if "convert" in known else [{"task": task}]
    modes = [mode for mode in modes if mode.keys() <= set(known)]
    option = next(
        (name for name in ("pooler_config", "override_pooler_config") if name in known), None
    )
    field = next((name for name in ACTIVATIONS if name in trial.release["pooler_fields"]), None)
    raw: list[dict[str, Any]] = (
        [{option: {**model.options.get(option, {}), field: False}}] if option and field else []
    )
    return [*raw, *modes, *({**mode, **pooler} for mode in modes for pooler in raw), *backends]


def _describe(original: Model, fixed: Model) -> str:
    def changed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in new.items() if old.get(key) != value}

    config, options = (
        changed(original.overrides, fixed.overrides),
        changed(original.options, fixed.options),
    )
    steps = [f"set {json.dumps(config)[1:-1]} in config.json"] if config else []
    steps += [f"leave out {name}" for name in original.options.keys() - fixed.options.keys()]
    steps += [f"pass {as_arguments(options)}"] if options else []
    text = ", and ".join(steps)
    return text and f"{text[0].upper()}{text[1:]}."
