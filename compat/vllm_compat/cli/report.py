"""Merge results, such as a matrix's shards, and render them again."""

import argparse
from pathlib import Path

from . import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "a results.json, or a folder that has one"
    parser.add_argument("results", nargs="+", metavar="RESULTS", help=meaning)
    options.add_output_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from vllm_compat.report.folder import ResultsFolder
    from vllm_compat.report.merging import merge
    from vllm_compat.report.reading import locate, read_results

    results, copies = merge(
        [(read_results(name), locate(name).parent) for name in arguments.results]
    )
    for cell in results.cells:
        cell.untested_allowed |= arguments.allow_untested
    folder = ResultsFolder(Path(arguments.out))
    folder.write(results, {}, copies)
    return running.conclude(results, folder.path, arguments.verbose)
