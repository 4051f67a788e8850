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
    return {**attempt.report(), "crash": crash}


@implements(protocol.layer_settings)
def layer_settings(folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    return FullSizeLoad(folder, **engine_api.as_objects(options)).build().settings()
