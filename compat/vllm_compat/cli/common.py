"""The options and the run that every judging command shares."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import json
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..settings import DEFAULT_OUT, DEVICES, RESOLVE_MODES, VIAS, Settings

if TYPE_CHECKING:
    from ..matrix.cells import Cell
    from ..output import Output
    from ..results import Results
    from ..session import Judged

SPEC_HELP = (
    "a release, a range such as '>=0.8,<0.12', latest, minors, all, or what a client declared"
)


def add_common_arguments(parser: argparse.ArgumentParser, default_releases: str) -> None:
    add = parser.add_argument
    add(
        "--vllm", action="append", metavar="SPEC", help=f"{SPEC_HELP} (default: {default_releases})"
    )
    add("--python", metavar="EXE", help="use this interpreter's vLLM, and install nothing")
    add("--out", metavar="DIR", default=DEFAULT_OUT, help="where results go (default: %(default)s)")
    add("--fresh", action="store_true", help="reuse no earlier verdict")


def add_environment_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--transformers", action="append", metavar="V", help="pin transformers, as a further axis")
    add(
        "--resolve",
        choices=RESOLVE_MODES,
        default="release",
        help="the date as of which pins are chosen",
    )
    add("--device", choices=DEVICES, default="auto")
    add("--require-gpu", action="store_true", help="a missing or unusable GPU is an error")
    add("--trust-remote-code", action="store_true", help="run code that comes with a model")
    add(
        "--timeout",
        type=positive,
        default=Settings.timeout,
        metavar="SECONDS",
        help="limit for each step",
    )
    add("--jobs", type=count, metavar="N", help="engines to run at once")


def add_fix_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "look for a fix in the N nearest releases of the client and of vLLM (gigabytes each)"
    parser.add_argument("--try-releases", type=count, default=0, metavar="N", help=meaning)


def add_conversation_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--messages",
        action="append",
        metavar="FILE",
        help="your conversations, as JSON or JSON Lines",
    )
    add("--via", action="append", choices=VIAS, help="who renders the template (default: vllm)")
    add("--base", metavar="T", help="the original template, whose abilities must be kept")
    add(
        "--require",
        action="append",
        metavar="CAPABILITY",
        help="a kind of conversation that must work",
    )


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def count(text: str) -> int:
    return math.ceil(positive(text))


def say(text: str) -> None:
    from ..reports.outline import inert, printable

    print(inert(printable(text)), file=sys.stderr, flush=True)


def settings_of(arguments: argparse.Namespace) -> Settings:
    given = vars(arguments)
    return Settings(
        **{f.name: given[f.name] for f in dataclasses.fields(Settings) if f.name in given}
    )


def judge(arguments: argparse.Namespace, matrices: list[str], **axes: Any) -> int:
    """Plan, run, save and print. The imports are here so that `--help` is quick."""
    from ..matrix import shards
    from ..matrix.plan import plan
    from ..output import Output

    settings = settings_of(arguments)
    shared = {
        key: vars(arguments).get(key)
        for key in ("vllm", "transformers", "messages", "via", "base", "require")
    }
    cells = plan(matrices, {**shared, **axes}, settings)
    if vars(arguments).get("list_shards"):
        print(json.dumps(shards.listing(cells)))
        return 0
    cells, shard = shards.take(cells, settings.shard)
    output = Output(Path(arguments.out), shard)
    judge_cells(settings, output, cells)
    results = output.save()
    show(results, output.folder)
    return results.exit_status


def show(results: Results, folder: Path) -> None:
    from ..reports import github, terminal

    print(terminal.render(results, folder))
    github.publish(results)


def judge_cells(settings: Settings, output: Output, cells: list[Cell]) -> list[Judged]:
    from ..session import Session

    done: list[Judged] = []
    with (
        reporting(output, cells, done) as report,
        contextlib.closing(Session(settings, say)) as session,
    ):
        session.judge_all(cells, report)
    return done


@contextlib.contextmanager
def reporting(
    output: Output, cells: list[Cell], done: list[Judged]
) -> Iterator[Callable[[Cell, Judged], None]]:
    """Yield the function that saves a verdict, adds it to `done` and shows the progress."""
    finished = itertools.count(1)

    def report(cell: Cell, judged: Judged) -> None:
        add(cell, judged)
        done.append(judged)
        number, result = next(finished), judged.result
        if not cell.reads_source:
            took = "reused" if result.reused else f"{result.seconds:.0f} s"
            say(f"[{number}/{len(cells)}] {cell.id}: {result.status} ({took})")

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    with output.awaiting(cells) as add:
        yield report
