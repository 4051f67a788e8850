"""Report what a full-size load did."""

from __future__ import annotations

from pathlib import Path

from .. import protocol
from ..crashes import describe
from ..protocol import Json, implements
from ..weights.loading import FullSizeLoad


@implements(protocol.load_at_full_size)
def load_at_full_size(folder: Path, options: Json, adapter: Path | None) -> Json:
    attempt, crash = FullSizeLoad(folder, **options), None
    try:
        attempt.run(adapter)
    except Exception as error:
        crash = describe(error)
    return {**attempt.report(), "crash": crash}


@implements(protocol.layer_settings)
def layer_settings(folder: Path, options: Json) -> Json:
    return FullSizeLoad(folder, **options).build().settings()
