"""Time what the stages for tokens, sampling defaults and sentence-transformers add to a cell.

python benchmarks/served.py RELEASE...

Each model is checked five times in one warm worker with those stages, and five times without.
"""

import contextlib
import dataclasses
import statistics
import sys
import time
from unittest import mock

from vllm_compat.checks.context import Context
from vllm_compat.checks.model import pipeline
from vllm_compat.checks.model.miniature import running
from vllm_compat.checks.model.verdict import verdict
from vllm_compat.core.settings import Settings
from vllm_compat.matrix.cells import Cell
from vllm_compat.run.planning import plan

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "load",
    "sentence-transformers/all-MiniLM-L6-v2": "pooling",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "pooling",
}
ADDED = ("tokens", "training-prompt", "sampling-defaults", "sentence-transformers")
ROUNDS = 5


def seconds_for(cell: Cell, context: Context, with_added: bool) -> float:
    """Check the cell under a new name, so that no earlier answer is reused."""
    assert cell.model is not None
    cell = dataclasses.replace(cell, model=dataclasses.replace(cell.model, name=str(time.time())))
    stages = [
        s if with_added or s.name not in ADDED else dataclasses.replace(s, applies=lambda _: False)
        for s in pipeline.STAGES
    ]
    # The trial's engine is sent texts for one of those stages.
    without_texts = mock.patch.object(running, "is_sentence_model", return_value=False)
    workspace, began = context.workspace(cell.environment), time.monotonic()
    with (
        contextlib.nullcontext() if with_added else without_texts,
        pipeline.subject_of(cell, context, workspace, [cell.check]) as subject,
    ):
        outcome = verdict(pipeline.run(subject, stages))
    assert outcome.status == "pass", outcome.reason
    assert ("tokens" in outcome.covered) == with_added, outcome.not_covered
    return time.monotonic() - began


def main() -> None:
    for release in sys.argv[1:]:
        with contextlib.closing(Context(Settings(), "cpu", lambda line: None)) as context:
            for model, check in MODELS.items():
                (cell,) = plan([], {"models": model, "checks": check, "vllm": release}, Settings())
                seconds_for(cell, context, True)
                rounds = [
                    [seconds_for(cell, context, on) for on in (False, True)] for _ in range(ROUNDS)
                ]
                without, with_them = map(statistics.median, zip(*rounds, strict=True))
                print(
                    f"{release} {model}: {without:.2f} s without, {with_them:.2f} s with; "
                    f"{with_them - without:+.2f} s, {with_them / without:.2f} times"
                )


if __name__ == "__main__":
    main()
