"""Prove generation, embedding and classification against transformers, release by release."""

from __future__ import annotations

import argparse
import signal
from pathlib import Path

from ..settings import DEVICES
from . import common

SUPPORTED = ">=0.5.3"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", action="append", default=[], metavar="M", help="a further model to load on each")
    add("--keep", action="store_true", help="keep the environments that this builds")
    add("--device", choices=DEVICES, default="auto")
    add("--jobs", type=int, choices=range(1, 9), metavar="N", help="engines to run at once")
    common.add_common_arguments(parser, f"minors, {SUPPORTED}")


def execute(arguments: argparse.Namespace) -> int:
    from .. import selftest
    from ..index.selection import select
    from ..matrix.cells import Cell
    from ..matrix.plan import plan
    from ..output import Output
    from ..session import Judged

    settings = common.settings_of(arguments)
    releases = arguments.vllm
    if not (releases or arguments.python):
        releases = sorted({*select("vllm", ["minors"])} & {*select("vllm", [SUPPORTED])})
    cells = plan([], {"vllm": releases, "models": selftest.MODELS}, settings)
    if arguments.model:
        further = {"vllm": releases, "models": arguments.model, "checks": ["load", "pooling"]}
        cells += plan([], further, settings)
    output = Output(Path(arguments.out))
    positions = {cell.id: position for position, cell in enumerate(cells)}

    def report(cell: Cell, judged: Judged) -> None:
        output.add(positions[cell.id], judged)
        common.say(f"{cell.id}: {judged.result.status}{' (reused)' * judged.result.reused}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        selftest.judge_all(cells, settings, common.say, report, arguments.keep)
    finally:
        results = output.save()
    common.show(results, output.folder)
    return results.exit_status
