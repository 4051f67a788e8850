"""Prove generation, embedding and classification against transformers, release by release."""

import argparse
from pathlib import Path

from vllm_compat.core.settings import DEVICES, Settings
from . import options, running

SUPPORTED = ">=0.5.3"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", action="append", default=[], metavar="M", help="a further model to load on each")
    add("--keep", action="store_true", help="keep the environments that this builds")
    add("--device", choices=DEVICES, default="auto")
    add("--jobs", type=int, choices=range(1, 9), metavar="N", help="engines to run at once")
    options.add_common_arguments(parser, f"minors, {SUPPORTED}")


def execute(arguments: argparse.Namespace) -> int:
    from vllm_compat.run import selftest
    from vllm_compat.run.output import Output
    from vllm_compat.run.planning import plan
    from vllm_compat.runtime.index.selection import select

    settings = Settings.of(arguments)
    releases = arguments.vllm
    if not (releases or arguments.python):
        releases = sorted({*select("vllm", ["minors"])} & {*select("vllm", [SUPPORTED])})
    cells = plan([], {"vllm": releases, "models": selftest.MODELS}, settings)
    if arguments.model:
        further = {"vllm": releases, "models": arguments.model, "checks": ["load", "pooling"]}
        cells += plan([], further, settings)
    output = Output(Path(arguments.out))
    with running.reporting(output, cells) as report:
        selftest.judge_all(cells, settings, running.say, report, arguments.keep)
    return running.conclude(output.save(), output.folder, arguments.verbose)
