"""Report what a full-size load did."""

from __future__ import annotations

from typing import Any

from .crashes import describe
from .releases import engine_api
from .weights.loading import FullSizeLoad


def load(folder: str, options: dict[str, Any], adapter: str | None) -> dict[str, Any]:
    attempt, crash = FullSizeLoad(folder, **engine_api.as_objects(options)), None
    try:
        attempt.run(adapter)
    except Exception as error:
        crash = describe(error)
    report = {"stage": attempt.stage, "crash": crash}
    if attempt.stage in ("engine", "model"):
        return report
    return {
        **report,
        "opened": attempt.reads.opened,
        "current": attempt.reads.current,
        "read": list(attempt.tracker.shapes),
        "unfilled": [] if adapter else attempt.unfilled(),
        "unused": attempt.unused(),
        "used_in_part": attempt.used_in_part(),
        "overwritten": attempt.tracker.overwritten,
    }


def layer_settings(folder: str, options: dict[str, Any]) -> dict[str, Any]:
    return FullSizeLoad(folder, **engine_api.as_objects(options)).build().settings()
