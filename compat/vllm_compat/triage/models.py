"""Choose the model to try, with its options: the reporter's from the hub, or the nearest miniature."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vllm_compat.checks.serve.carrying import CARRIED, ELSEWHERE
from vllm_compat.checks.serve.rewriting import literal
from vllm_compat.core.errors import NoVerdict, UsageError
from vllm_compat.inputs import architectures
from vllm_compat.inputs.model_lookup import find_adapter, find_model
from vllm_compat.inputs.models import ADAPTER_CONFIG, Model
from vllm_compat.inputs.server_options import as_flag
from vllm_compat.runtime.cards import ANY_CARD
from . import model_types, scope
from .case import Case
from .reading.tracebacks import Failure

HUB_ID = re.compile(r"[A-Za-z0-9][\w-]{1,60}/[A-Za-z0-9][\w.-]{1,90}", re.ASCII)
# Relative paths look like hub ids.
LOCAL = re.compile(
    r"(?i)^(?:models?|outputs?|saves|data|ckpts?|checkpoints?|weights|path)/|checkpoint-"
)
MAX_LOOKUPS = 2
MODEL_FILE = re.compile(r"vllm/model_executor/models/(\w+)\.py")
STAND_INS = {"generate": "llama", "classify": "qwen2", "embed": "qwen2"}
# An override of the config may name code.
LEFT_OUT = ("hf_overrides", "mm_processor_kwargs")
# These fit only the real model.
OF_ITS_SIZE = ("gpu_memory_utilization", "cpu_offload_gb", "max_model_len", "quantization")
NEED_A_CARD = {"kv_cache_dtype", "gpu_memory_utilization", "cpu_offload_gb"}
TRAINERS = ("llamafactory", "ms-swift")
MAX_NAMED = 3


@dataclass(frozen=True)
class Choice:
    entry: dict[str, Any]  # As a matrix names a model.
    is_stand_in: bool = False
    is_faithful: bool = True  # Whether it is what the report serves, or that one's architecture.
    axes: dict[str, Any] = field(default_factory=dict)  # The card and the adapters.

    @property
    def is_on_hub(self) -> bool:
        return not self.entry["id"].startswith("arch:")


def choose(case: Case, failure: Failure | None) -> Choice:
    report, note = case.report, case.account.note
    kind, adapter = _kind(case, failure), _adapter(case)
    model = next((m for m in on_hub(case) if _can_stand_for(m, case, kind)), None)
    # An adapter that is only described goes on a model that is only described.
    is_described = adapter and not _is_hub_id(case, adapter)
    if model and not (is_described and failure):
        note("read", f"The model is {model.source}; its config was used, with random weights.")
        if model.is_quantized:
            case.mark_rebuilt("quantization")
        options, axes = _engine_options(case, failure, is_real=True)
        entry: dict[str, Any] = {"id": model.source, "options": options | model.options}
        trainer = next((name for name in report.clients if name in TRAINERS), None)
        if trainer and report.template and report.speaks_of_export:
            entry["trained_with"] = f"{trainer}:{report.template}"
        # A fine-tune's report names its base too.
        is_served = report.models[0].rstrip("/").endswith(model.source.partition("/")[2])
        adapters = {"adapters": adapter} if adapter and not is_described else {}
        return Choice(entry, is_faithful=is_served, axes=axes | adapters)
    options, axes = _engine_options(case, failure, is_real=False)
    named = [*report.architectures, *([model.architecture] if model else [])]
    name, is_stand_in = next(filter(exists, named), None), False
    is_named = name is not None
    if name:
        note("read", f"The architecture is {name}.")
    elif found := _by_family(case, failure, kind):
        name = found[0]
        note("inferred", f"The architecture is {name}, from {found[1]}.")
    else:
        name, is_stand_in = model_types.architecture(STAND_INS[kind], kind), True
        note("assumed", f"The report does not say what the model is, so {name} stood in for it.")
    note("assumed", "A miniature with transformers' default config behaves as the model does.")
    entry = {"id": f"arch:{name}", "options": options}
    if str(name).endswith("ForSequenceClassification"):
        if labels := report.labels or (1 if report.speaks_of_scores or is_stand_in else None):
            entry["config"] = {"num_labels": labels}
        if labels and not report.labels:
            note("assumed", "It has one label, as models that give a score do.")
    if report.writer:
        entry["config"] = {**entry.get("config", {}), "transformers_version": report.writer}
    return Choice(
        entry, is_stand_in, is_named, axes | ({"adapters": adapter} if is_described else {})
    )


def _engine_options(
    case: Case, failure: Failure | None, is_real: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the report's engine options, and the `gpus` axis where the card matters.

    What cannot be rebuilt is added to `case.left_out`.
    """
    report, options = case.report, {}
    for name, text in report.options.items():
        is_carried = name in CARRIED or (name, text) == ("generation_config", "vllm")
        fits = is_real or name not in OF_ITS_SIZE
        if is_carried and fits and name not in LEFT_OUT and text is not None:
            value = literal(text or "true")
            # Only the command line understands a value such as `32k`, and TOML has no null.
            has_unit = isinstance(value, str) and value[:1].isdigit()
            if not has_unit and "null" not in json.dumps(value):
                options[name] = value
    sizes = {name: options.pop(name) for name in list(options) if name.endswith("_parallel_size")}
    split = {name: size for name, size in sizes.items() if size != 1}
    is_short = scope.lacks_memory(report, failure)
    card = report.card if split or is_short or {"dtype", *NEED_A_CARD} & options.keys() else None
    if not card:
        options = {name: value for name, value in options.items() if name not in NEED_A_CARD}
    if split:
        case.mark_rebuilt("several GPUs")
    known = *options, *sizes, *report.revisions, *ELSEWHERE
    dropped = [as_flag(name) for name in report.options if name not in known] + [*report.variables]
    quoted = (f"`{name}`" for name in dropped[:MAX_NAMED])
    case.left_out = list(dict.fromkeys([*case.left_out, *quoted]))
    return options | split, {"gpus": card or ANY_CARD} if card or split else {}


def _adapter(case: Case) -> str | None:
    """Return the reporter's adapter on the hub, or else a folder with what is known of its config."""
    report = case.report
    for name in filter(partial(_is_hub_id, case), report.adapters.values()):
        with contextlib.suppress(UsageError, NoVerdict):
            find_adapter(name, case.folder.path)
            case.mark_rebuilt("LoRA adapters")
            return name
    if not (report.adapter_settings and "LoRA adapters" in report.not_rebuilt):
        return None
    case.account.note(
        "assumed", "A random adapter with the reported settings behaves as theirs does."
    )
    config = json.dumps({"peft_type": "LORA", "r": 8, "lora_alpha": 16} | report.adapter_settings)
    return os.path.dirname(case.folder.write_input("adapter", f"/{ADAPTER_CONFIG}", config + "\n"))


def _is_hub_id(case: Case, name: str) -> bool:
    is_local = LOCAL.search(name) or os.path.lexists(case.folder.path / name)
    return bool(HUB_ID.fullmatch(name)) and not is_local


def on_hub(case: Case) -> Iterator[Model]:
    """Look the model up on the hub. A path in a report is never opened on this machine."""
    for name in list(filter(partial(_is_hub_id, case), case.report.models))[:MAX_LOOKUPS]:
        try:
            yield find_model(name, case.folder.path, options=case.report.revisions)
        except (UsageError, NoVerdict):
            case.account.note("assumed", f"{name} could not be had from the hub.")


def _can_stand_for(model: Model, case: Case, kind: str) -> bool:
    """Return whether a hub model, often just the base of the reporter's, is of the right kind."""
    if named := case.report.architectures:
        is_same = model.architecture in named
    else:
        is_same = kind == "generate" or model.kind != "generate"
    return is_same and not (model.has_own_code or model.is_bare_adapter)


def exists(name: str) -> bool:
    try:
        architectures.check_name(name)
    except UsageError:
        return False
    return True


def _kind(case: Case, failure: Failure | None) -> str:
    frames = failure.within("vllm") if failure else []
    pools = any(re.search("pooler|pooling", frame.file) for frame in frames)
    pools |= any(endpoint == "embeddings" for endpoint, _ in case.report.requests)
    if pools and re.search("embed|bge|gte|e5", " ".join(case.report.models), re.IGNORECASE):
        return "embed"
    is_scorer = re.search(r"(?i)reward|rerank|[-_/]rm\b", " ".join(case.report.models))
    return "classify" if pools or is_scorer or case.report.labels else "generate"


def _by_family(case: Case, failure: Failure | None, kind: str) -> tuple[str, str] | None:
    files = (MODEL_FILE.fullmatch(frame.file) for frame in (failure.frames if failure else ()))
    hints = [
        *((name, "the model type") for name in case.report.model_types),
        *((found[1], "the traceback") for found in files if found),
        *((name, "the model's name") for name in case.report.models),
    ]
    for hint, origin in hints:
        model_type = model_types.type_in(hint)
        if model_type and (name := model_types.architecture(model_type, kind)):
            return name, origin
    return None
