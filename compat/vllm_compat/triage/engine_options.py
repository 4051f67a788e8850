"""Rebuild a report's engine options and card, as a matrix names them."""

import json
from typing import Any

from vllm_compat.checks.serve.carrying import CARRIED, ELSEWHERE
from vllm_compat.checks.serve.rewriting import literal
from vllm_compat.inputs.server_options import as_flag, as_name
from vllm_compat.matrix.setups import ANY_CARD
from .case import Case

SHORT = {"-tp": "tensor_parallel_size", "-pp": "pipeline_parallel_size", "-q": "quantization"}
# These size the engine for the real weights, and an override of the config may name code.
LEFT_OUT = ("gpu_memory_utilization", "cpu_offload_gb", "hf_overrides", "mm_processor_kwargs")
MAX_NAMED = 3
NEED_A_CARD = {"tensor_parallel_size", "pipeline_parallel_size", "dtype", "kv_cache_dtype"}


def rebuild(case: Case) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the options, and the `gpus` axis if one of them depends on a card.

    The flags that cannot be rebuilt are added to `case.left_out`.
    """
    given = {SHORT.get(flag, as_name(flag)): text for flag, text in case.report.flags.items()}
    options = {}
    for name, text in given.items():
        if name in CARRIED and name not in LEFT_OUT and text is not None:
            value = literal(text or "true")
            # Only the command line understands a value such as `32k`, and TOML has no null.
            if not (isinstance(value, str) and value[:1].isdigit()) and "null" not in json.dumps(
                value
            ):
                options[name] = value
    if any(name.endswith("_parallel_size") and size != 1 for name, size in options.items()):
        case.mark_rebuilt("several GPUs")
    elif not case.report.card:
        options = {name: value for name, value in options.items() if name not in NEED_A_CARD}
    options |= case.report.options
    known = *options, *case.report.revisions, *ELSEWHERE
    dropped = [f"`{as_flag(name)}`" for name in given if name not in known]
    case.left_out = list(dict.fromkeys([*case.left_out, *dropped[:MAX_NAMED]]))
    return options, {"gpus": case.report.card or ANY_CARD} if NEED_A_CARD & options.keys() else {}
