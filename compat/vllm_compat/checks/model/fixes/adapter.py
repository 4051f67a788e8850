"""Fixes for an adapter that was never merged: serve it on its base, or merge it."""

import dataclasses
import shlex

from vllm_compat.checks.context import Context
from vllm_compat.checks.fix import Fix
from vllm_compat.checks.flags import as_arguments, as_flags
from vllm_compat.core.errors import NoVerdict, UsageError
from vllm_compat.inputs.exporters import PEFT
from vllm_compat.inputs.model_lookup import find_model
from vllm_compat.matrix.cells import Cell
from .. import exports
from ..engine.trial import trial_of
from ..self_test import engine_workspace
from . import engine

# What decides whether a release can serve an adapter.
SETTINGS = (
    "r",
    "lora_alpha",
    "target_modules",
    "modules_to_save",
    "use_dora",
    "use_rslora",
    "bias",
)


def search(cell: Cell, context: Context) -> Fix:
    """Try serving an unmerged adapter on its base, and then merging it, both on miniatures."""
    assert cell.model is not None
    assert cell.model.folder is not None
    adapter, config = cell.model.source, cell.model.optional_json("adapter_config.json")
    source = str(config.get("base_model_name_or_path") or "")
    merge = f"peft.AutoPeftModelForCausalLM.from_pretrained({adapter!r}).merge_and_unload().save_pretrained('merged')"
    advice = "Merge the adapter into its base, and serve the result with the base's tokenizer."
    try:
        base = find_model(source, cell.model.folder.parent) if source else None
    except (UsageError, NoVerdict):
        base = None
    if (
        base is None
        or base.kind != "generate"
        or config.get("task_type") not in (None, "CAUSAL_LM")
    ):
        return Fix(f"{advice} This was not tried, for want of a generative base.", None, None, None)
    settings = {name: config[name] for name in SETTINGS if config.get(name)}
    for variant in ("adapter", "merged"):
        model = dataclasses.replace(base, exporter=PEFT, variant=variant, lora=settings)
        try:
            tried = exports.carry_out(dataclasses.replace(cell, model=model), context).model
            assert tried is not None
            fix = engine.as_it_is(
                trial_of(engine_workspace(context, cell.environment), tried), tried
            )
        except NoVerdict:
            continue
        if fix and variant == "merged":
            return Fix(f"{advice} {fix.summary}", merge, "vllm serve merged", fix.script)
        if fix:
            request = f"vllm.lora.request.LoRARequest('adapter', 1, {adapter!r})"
            flags = as_flags({**tried.options, "lora_modules": f"adapter={adapter}"})
            return Fix(
                f"Serve its base, and pass the adapter with each request. {fix.summary}",
                f"vllm.LLM({source!r}, {as_arguments(tried.options)}).generate(prompts, lora_request={request})",
                f"vllm serve {shlex.quote(source)} {flags}",
                fix.script,
            )
    return Fix(f"{advice} This could not be shown to work here.", merge, None, None)
