"""Miniatures for a test that runs as an ordinary one, on the vLLM that is installed beside pytest."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from vllm_compat.checks.project.miniatures import Miniatures
from vllm_compat.core.settings import Settings
from vllm_compat.run.session import Session
from vllm_compat.runtime.environments.environment import Request


def asking(config: pytest.Config, version: str) -> Iterator[Callable[..., dict[str, Any]]]:
    """Yield the function that answers a fixture's question, or else skips or fails the test."""

    def ask(**question: Any) -> dict[str, Any]:
        answer = miniatures.answer(question)
        if "skip" in answer:
            pytest.skip(answer["skip"])
        if "fail" in answer:
            pytest.fail(answer["fail"], pytrace=False)
        return answer

    settings = dataclasses.replace(Settings.of(config.option, "compat_"), python=sys.executable)
    with contextlib.closing(Session(settings, print)) as session, session.context.holding_gpu():
        workspace = session.context.workspace(Request(version, python=sys.executable))
        miniatures = Miniatures(workspace, config.invocation_params.dir)
        yield ask
