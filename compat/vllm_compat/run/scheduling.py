"""Spread cells over threads, release by release, building the next while this one runs."""

import concurrent.futures
import contextlib
import itertools
import os
import threading
from collections.abc import Callable

import psutil

from vllm_compat.checks.context import Context
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.gpus import find_gpus

BYTES_PER_WORKER = 4 * 2**30
MAX_WORKERS = 8
Unit = list[Cell]


def run_units(cells: list[Cell], context: Context, judge_unit: Callable[[Unit], None]) -> None:
    by_release = units(cells)
    releases = [release for release in by_release if release]
    following = dict(itertools.pairwise(releases))
    thread = threading.local()

    def prepare(release: Request) -> None:
        context.leave_release()
        with contextlib.suppress(Exception):  # Its own cells meet the same trouble, and report it.
            of_release = context.for_cell(by_release[release][0][0])
            of_release.gpus()
            of_release.environment(release)

    def run(release: Request | None, unit: Unit) -> None:
        if getattr(thread, "release", release) != release:
            context.leave_release()
        thread.release = release
        if release and (upcoming := following.pop(release, None)):
            builder.submit(prepare, release)  # First, so that the two can share their files.
            builder.submit(prepare, upcoming)
        judge_unit(unit)

    with (
        concurrent.futures.ThreadPoolExecutor(1) as builder,
        concurrent.futures.ThreadPoolExecutor(worker_count(context)) as pool,
    ):
        try:
            running = [pool.submit(run, r, unit) for r in by_release for unit in by_release[r]]
            for done in concurrent.futures.as_completed(running):
                done.result()
        except BaseException:
            for threads in (pool, builder):
                threads.shutdown(wait=False, cancel_futures=True)
            context.stop()
            raise


def units(cells: list[Cell]) -> dict[Request | None, list[Unit]]:
    """Group by release the cells that share an engine. Those that only read source go under None."""
    grouped: dict[Request | None, dict[object, Unit]] = {}
    for cell in cells:
        is_light = cell.reads_source or cell.obstacle or cell.server
        release = None if is_light else cell.environment.base or cell.environment
        subject = cell.deployment or (cell.model and cell.model.name)
        key = release and (cell.environment.without_client, subject)
        grouped.setdefault(release, {}).setdefault(key, []).append(cell)
    return {release: list(by_key.values()) for release, by_key in grouped.items()}


def worker_count(context: Context) -> int:
    jobs = context.settings.jobs
    if context.device == "cuda":
        cards = find_gpus()
        return min(jobs or len(cards), len(cards)) if isinstance(cards, list) else 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    room = psutil.virtual_memory().available // BYTES_PER_WORKER
    return jobs or max(min(cores, room, MAX_WORKERS), 1)
