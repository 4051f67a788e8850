"""Maintain the recorded table: `python -m vllm_compat.table record|check|site`."""

import argparse
import sys
from pathlib import Path

from vllm_compat.core.errors import NoVerdict, UsageError
from vllm_compat.core.settings import DEFAULT_OUT
from vllm_compat.runtime.index import selection
from . import recording, records, site


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def record(arguments: argparse.Namespace) -> int:
    """Read the releases that the table lacks, and run every architecture on the new series."""
    table = records.load(arguments.table) if arguments.table.exists() else records.Table()
    recording.read_sources(table, say)
    for folder in arguments.results:
        recording.add_results(table, folder)
    records.save(table, arguments.table)
    for _ in () if arguments.results or arguments.vllm else recording.ask_parsers(table, say):
        records.save(table, arguments.table)
    wanted = selection.select("vllm", arguments.vllm) if arguments.vllm else []
    for release in wanted if wanted or arguments.results else recording.not_yet_run(table):
        results = recording.run(release, ["*"], arguments.out / release, False, say)
        if not any(cell.has_verdict for cell in results.cells):
            say(f"vLLM {release} is not recorded: {results.cells[0].reason}")
            return 3
        recording.add_results(table, arguments.out / release)
        records.save(table, arguments.table)
    return 0


def check(arguments: argparse.Namespace) -> int:
    """Run recorded cells afresh, drawn at random. Exits with 1 if any differs."""
    table, differing = records.load(arguments.table), 0
    cells = recording.rerun_sample(table, arguments.count, arguments.seed, arguments.out, say)
    for name, release, recorded, fresh in cells:
        differing += recorded != fresh
        print(f"{name} on {release}: recorded {recorded}, now {fresh}", flush=True)
    print(f"{differing} differ.")
    return 1 if differing else 0


def publish(arguments: argparse.Namespace) -> int:
    """Write the table as a static site."""
    site.write(records.load(arguments.table), arguments.folder)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser("python -m vllm_compat.table", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    adders = {}
    for name, function in (("record", record), ("check", check), ("site", publish)):
        command = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
        command.add_argument("--table", type=Path, default=records.SHIPPED, metavar="FILE")
        if name != "site":
            command.add_argument("--out", type=Path, default=Path(DEFAULT_OUT), metavar="DIR")
        command.set_defaults(function=function)
        adders[name] = command.add_argument
    adders["record"]("results", nargs="*", type=Path, help="finished runs to take, and run none")
    adders["record"]("--vllm", action="append", metavar="SPEC", help="run these releases instead")
    adders["check"]("--count", type=int, default=20)
    adders["check"]("--seed", type=int, default=0)
    adders["site"]("folder", type=Path)
    arguments = parser.parse_args()
    try:
        return int(arguments.function(arguments))
    except (UsageError, NoVerdict) as error:
        say(str(error))
        return 2 if isinstance(error, UsageError) else 3


if __name__ == "__main__":
    sys.exit(main())
