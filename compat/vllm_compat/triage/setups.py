"""The engine options and the card of a report, as a matrix names them."""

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


def engine_options(case: Case) -> dict[str, Any]:
    given = {SHORT.get(flag, as_name(flag)): own for flag, own in case.report.flags.items()}
    kept = {name: own for name, own in given.items() if name in CARRIED and name not in LEFT_OUT}
    # A value such as `32k` is the command line's own, and an engine takes only its meaning.
    values = {name: literal(own or "true") for name, own in kept.items() if own is not None}
    plain = {
        n: own for n, own in values.items() if not str(own)[:1].isdigit() or type(own) is not str
    }
    options = {name: own for name, own in plain.items() if "null" not in json.dumps(own)}
    if not (case.report.card or _is_parallel(options)):
        options = {name: own for name, own in options.items() if name not in NEED_A_CARD}
    rebuilt(case, "several GPUs", _is_parallel(options))
    options |= case.report.options
    known = *options, *case.report.revisions
    dropped = [f"`{as_flag(name)}`" for name in given if name not in (*known, *ELSEWHERE)]
    case.left_out = list(dict.fromkeys([*case.left_out, *dropped[:MAX_NAMED]]))
    return options


def card(case: Case) -> dict[str, str]:
    """The start is rehearsed for a card only where an option depends on one."""
    if NEED_A_CARD.isdisjoint(engine_options(case)):
        return {}
    return {"gpus": case.report.card or ANY_CARD}


def _is_parallel(options: dict[str, Any]) -> bool:
    return any(name.endswith("_parallel_size") and own != 1 for name, own in options.items())


def rebuilt(case: Case, part: str, is_rebuilt: bool = True) -> None:
    case.left_out = [own for own in case.left_out if own != part or not is_rebuilt]
