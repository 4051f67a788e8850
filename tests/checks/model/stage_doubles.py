"""Stages and crashes that are made up, for the parts of the pipeline that run nothing themselves."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

from vllm_compat.checks.fault import Fault
from vllm_compat.checks.model import pipeline
from vllm_compat.checks.model.stage import Stage, Subject
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash, Frame
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.models import PLAIN_MODEL
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments.environment import Request

CELL = Cell("load", Request("0.8.5"), PLAIN_MODEL)


def crash(module, function="f", message="no", kind="ValueError", on_purpose=True, **frame):
    frames = [Frame(module, "", 1, function, frame.get("code", ""), frame.get("conditions", []))]
    return Crash(kind, message, on_purpose, frames=frames)


def our_bug():
    return crash("vllm_compat_worker.probes.engine", kind="KeyError", on_purpose=False)


def hang():
    return Crash("TimeoutError", "no answer within 1 s", ending="timeout", seconds=1)


def death():
    return Crash.from_exit(-11)


def fault(cause="a cause", severity="error", **rest):
    return Fault("load.crash", cause, "It fails.", severity, **rest)


def stage(name, *answers, raising=None, **settings):
    def run(subject):
        yield from answers
        if raising:
            raise raising

    return Stage(name, run, **{"needs": (), **settings})


def workspace(answer=None):
    """Its probes all give `answer`, or raise it."""

    def call(probe):
        if isinstance(answer, Exception):
            raise answer
        return answer

    job = SimpleNamespace(call=call)
    worker = SimpleNamespace(device="cpu", job=lambda seconds: contextlib.nullcontext(job))
    return Workspace(worker, Settings(), None)


def answers_of(stages, cell=CELL, shared=None):
    return pipeline.run(Subject(cell, None, shared or workspace(), ["load"], Path()), stages)
