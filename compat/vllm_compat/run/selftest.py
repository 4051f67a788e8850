"""Prove the harness on release after release, with at most two new environments on disk."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Generator
from typing import Any

from vllm_compat.core import cache
from vllm_compat.core.errors import NoVerdict
from vllm_compat.core.files import digest
from vllm_compat.core.settings import Settings
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments import building, bytecode, storage
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.gpus import choose_device
from .session import Judged, Session

GENERATION = "generation"
# The oldest architectures that vLLM has for each task.
MODELS: list[dict[str, Any]] = [
    {"name": GENERATION, "id": "arch:LlamaForCausalLM"},
    {"name": "embedding", "id": "arch:MistralModel", "config": {"sliding_window": None}},
    {"name": "classification", "id": "arch:Qwen2ForSequenceClassification"},
]


def judge_all(
    cells: list[Cell],
    settings: Settings,
    say: storage.Progress,
    report: Callable[[Cell, Judged], None],
    keep: bool,
) -> None:
    """Judge release after release. Finished cells are remembered, so that a pass can be resumed."""
    device = choose_device(settings.device)

    def key(cell: Cell) -> str:
        return f"selftest-{digest(cell.fingerprint, device, cache.harness_digest())}"

    def remember(cell: Cell, judged: Judged) -> None:
        if judged.result.status in ("pass", "unsupported") and not cell.environment.python:
            cache.store("verdicts", key(cell), dataclasses.asdict(judged))
        report(cell, judged)

    pending: dict[Request, list[Cell]] = {}
    for cell in cells:
        if not settings.fresh and (kept := cache.load("verdicts", key(cell))):
            judged = Judged.from_json(kept)
            judged.result.reused = True
            report(cell, judged)
        else:
            pending.setdefault(cell.environment, []).append(cell)
    with contextlib.closing(_in_turn(list(pending), device, say, keep)) as requests:
        for request in requests:
            with contextlib.closing(Session(settings, say, device)) as session:
                session.judge_all(pending[request], remember)


def _in_turn(
    requests: list[Request], device: str, say: storage.Progress, keep: bool
) -> Generator[Request]:
    """Yield each request once it is built, and build the next meanwhile.

    An environment is removed only after the next is there, so that the two share their files.
    """
    there = set(storage.folders())

    def build(request: Request) -> None:
        # The session meets the same trouble, and reports it in the cells.
        with contextlib.suppress(NoVerdict), building.use(request, say, device):
            return

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for request, following in zip(requests, [*requests[1:], None], strict=False):
            build(request)
            next_build = following and pool.submit(build, following)
            yield request
            folder = building.folder_for(request, device)
            if following and next_build:
                next_build.result()
                bytecode.share(folder, building.folder_for(following, device))
            if not (keep or request.python or folder in there):
                storage.remove(folder)
