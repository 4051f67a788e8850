"""Say at once, from the recorded table, which releases have a name and which ran it right."""

import argparse
import shutil
import sys
import textwrap

LABEL_WIDTH = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "an architecture, a model's folder or hub id, a server flag, a variable, a parser or a field"
    parser.add_argument("name", metavar="NAME", help=meaning)


def execute(arguments: argparse.Namespace) -> int:
    from vllm_compat.report.content import inert, printable
    from vllm_compat.table import answers, records, search

    def wrapped(text: str, label: str = "") -> str:
        width = max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() else sys.maxsize
        wrapper = textwrap.TextWrapper(width, label, " " * len(label), break_on_hyphens=False)
        return wrapper.fill(printable(text))

    table, blocks = records.load(), []
    for match in search.find(table, arguments.name):
        owner = f" of {match.model}" if match.model else ""
        lines = [printable(f"{match.name}: {match.kind}{owner}")]
        for line in (*answers.presence(table, match), *answers.verdicts(table, match)):
            label = f"  {line.label}".ljust(LABEL_WIDTH)
            lines.append(label + line.text if line.is_pasted else wrapped(line.text, label))
        lead, command = answers.check_command(table, match)
        lines += ["", wrapped(answers.evidence(table, match)), wrapped(lead)]
        blocks.append("\n".join([*lines, f"  {printable(command)}"]))
    print(inert("\n\n".join(blocks)))
    return 0
