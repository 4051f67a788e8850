"""The Python interface. Every other module is private."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_compat.core.errors import HarnessError, UsageError, choose
from vllm_compat.core.results import CellResult, Finding, Results
from vllm_compat.core.settings import DEFAULT_OUT, DEVICES, Settings
from vllm_compat.report.reading import read_results
from vllm_compat.run.output import Output
from vllm_compat.run.planning import plan
from vllm_compat.run.session import Session

__all__ = ["CellResult", "Finding", "HarnessError", "Results", "UsageError", "read_results", "run"]


def run(
    matrix: str | os.PathLike[str] | None = None,
    *,
    models: Sequence[str] = (),
    adapters: Sequence[str] = (),
    gpus: Sequence[str] = (),
    vllm: Sequence[str] = (),
    templates: Sequence[str] = (),
    tool_parsers: Sequence[str] = (),
    reasoning_parsers: Sequence[str] = (),
    clients: Sequence[str] = (),
    deployments: Sequence[str] = (),
    requests: Sequence[str] = (),
    checks: Sequence[str] = (),
    trained_with: str = "",
    device: str = "auto",
    fresh: bool = False,
    allow_untested: bool = False,
    out: str | os.PathLike[str] = DEFAULT_OUT,
    progress: Callable[[str], None] = lambda line: None,
) -> Results:
    """Do what `vllm-compat run` does, and print nothing. One string serves wherever a list does."""
    given = {
        "models": models,
        "adapters": adapters,
        "gpus": gpus,
        "vllm": vllm,
        "templates": templates,
        "tool_parsers": tool_parsers,
        "reasoning_parsers": reasoning_parsers,
        "clients": clients,
        "deployments": deployments,
        "requests": requests,
        "checks": checks,
        "trained_with": trained_with,
    }
    axes = {key: value if isinstance(value, str) else list(value) for key, value in given.items()}
    device = choose("device", device, DEVICES)
    settings = Settings(device=device, fresh=fresh, allow_untested=allow_untested)
    cells = plan([os.fspath(matrix)] if matrix else [], axes, settings, is_gate=True)
    output = Output(Path(out))
    with output.awaiting(cells) as add, contextlib.closing(Session(settings, progress)) as session:
        session.judge_all(cells, add)
    return output.save()
