"""Report what a full-size load did."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .. import protocol
from ..crashes import describe
from ..protocol import implements
from ..releases import engine_api
from ..weights.loading import FullSizeLoad


@implements(protocol.load_at_full_size)
def load_at_full_size(
    folder: Path, options: dict[str, Any], adapter: Path | None
) -> dict[str, Any]:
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


@implements(protocol.layer_settings)
def layer_settings(folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    return FullSizeLoad(folder, **engine_api.as_objects(options)).build().settings()
