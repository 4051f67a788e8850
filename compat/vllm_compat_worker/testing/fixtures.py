"""The fixtures of `vllm_compat.plugin`, as they are inside a release's environment."""

from __future__ import annotations

import importlib.metadata
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from packaging.version import Version

from ..channel import HOST
from ..protocol import Json


def _ask(**question: Any) -> Json:
    """Return the host's answer. It lays a miniature out, since it can find and read a model."""
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "answer.json")
        HOST.interject({"asks": {**question, "answer_file": str(file)}})
        answer: Json = json.loads(file.read_bytes())
    if "skip" in answer:
        pytest.skip(answer["skip"])
    if "fail" in answer:
        pytest.fail(answer["fail"], pytrace=False)
    return answer


@pytest.fixture(scope="session")
def vllm_version() -> Version:
    return Version(importlib.metadata.version("vllm"))


@pytest.fixture(scope="session")
def miniature() -> Callable[..., str]:
    return lambda model, **config: str(_ask(model=str(model), config=config)["folder"])


@pytest.fixture(scope="session")
def engine_options() -> Callable[..., Json]:
    return lambda model="": dict(_ask(options_for=str(model))["options"])
