"""Start a library that a model was made with, in an overlay on the release's environment."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import sys
import tempfile
from typing import Any, cast

from .. import protocol
from ..protocol import implements

OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HF": "1", "GRADIO_ANALYTICS_ENABLED": "False"}


@implements(protocol.import_library)
def import_library(modules: list[str]) -> None:
    """Import the first of `modules` that exists."""
    keep_apart()
    importlib.import_module(next(filter(importlib.util.find_spec, modules), modules[0]))


def keep_apart() -> None:
    """Keep a library off the network, and out of the user's caches. Call this before importing it."""
    os.environ.update(OFFLINE, MODELSCOPE_CACHE=tempfile.gettempdir())
    # An older transformers imports the release's `kernels` if it can, and breaks on it.
    needs = importlib.metadata.requires("transformers") or []
    if not any(need.startswith("kernels") and "extra" not in need for need in needs):
        sys.modules["kernels"] = cast(Any, None)
