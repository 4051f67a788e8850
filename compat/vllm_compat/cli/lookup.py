"""Say at once, from the recorded table, which releases have a name and which ran it right."""

import argparse
import shutil
import sys
import textwrap

LABEL_WIDTH = 16
MAX_PASTED = 2**24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = (
        "a model's name, hub id, folder or config; an architecture, a server flag, a variable, a parser "
        "or a field; A..B for what changed between two releases; or - to read any of these from the input"
    )
    parser.add_argument("name", metavar="NAME", nargs="+", help=meaning)


def execute(arguments: argparse.Namespace) -> int:
    from vllm_compat.core.files import decode
    from vllm_compat.report.content import inert, printable
    from vllm_compat.table import answers, comparison, records, search

    def wrapped(text: str, label: str = "") -> str:
        width = max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() else sys.maxsize
        wrapper = textwrap.TextWrapper(width, label, " " * len(label), break_on_hyphens=False)
        return wrapper.fill(printable(text))

    def block(title: str, lines: list[answers.Line]) -> str:
        shown = [printable(title)]
        for line in lines:
            label = f"  {line.label} ".ljust(LABEL_WIDTH)
            shown.append(label + line.text if line.is_pasted else wrapped(line.text, label))
        return "\n".join(shown)

    table, text = records.load(), " ".join(arguments.name)
    if text == "-":
        text = decode(sys.stdin.buffer.read(MAX_PASTED), "replace")
    if pair := comparison.releases_in(table, text):
        sections = comparison.between(table, *pair)
        blocks = [f"From vLLM {pair[0]} to {pair[1]}, as recorded on {table.date}"]
        blocks += [block(title, lines) for title, lines in sections.items()]
        blocks.append(wrapped(comparison.YOUR_OWN) + f"\n  vllm-compat upgrade --vllm {pair[1]}")
    else:
        blocks = []
        for match in search.find(table, text):
            owner = f" of {match.model}" if match.model else ""
            title = f"{match.name}: {match.kind}{owner}" + ", by a guess" * match.is_guess
            parts = (answers.about_model, answers.presence, answers.verdicts)
            blocks.append(block(title, [line for part in parts for line in part(table, match)]))
            lead, command = answers.check_command(table, match)
            ending = [wrapped(answers.evidence(table, match)), wrapped(lead)]
            blocks.append("\n".join([*ending, f"  {printable(command)}"]))
    print(inert("\n\n".join(blocks)))
    return 0
