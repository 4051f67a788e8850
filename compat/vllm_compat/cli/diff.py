"""List what newly broke, what was fixed and what is no longer tested."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("old", "new"):
        parser.add_argument(
            name, metavar=name.upper(), help="a results.json, or a folder that has one"
        )


def execute(arguments: argparse.Namespace) -> int:
    from vllm_compat.report import terminal
    from vllm_compat.report.changes import compare
    from vllm_compat.report.reading import read_results

    changes = compare(read_results(arguments.old), read_results(arguments.new))
    sections = {
        "Newly broken": changes.broken,
        "Fixed": changes.fixed,
        "No longer tested": changes.untested,
    }
    blocks = [
        terminal.listing(
            f"{heading} ({len(entries)})", [f"{cell}: {text}" for cell, text in entries]
        )
        for heading, entries in sections.items()
        if entries
    ]
    print("\n\n".join(blocks) or "Nothing broke, was fixed or stopped being tested.")
    return 1 if changes.broken or changes.loses_a_pass else 0
