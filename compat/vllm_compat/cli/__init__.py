"""The `vllm-compat` command."""

import argparse
import gc
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from vllm_compat import __version__
from vllm_compat.core.errors import NoVerdict, UsageError, nearest, suggesting
from . import (
    api,
    cache,
    deployment,
    diff,
    lookup,
    report,
    requests,
    run,
    running,
    selftest,
    server,
    template,
    triage,
    upgrade,
)

COMMANDS = {
    "lookup": lookup,
    "run": run,
    "api": api,
    "template": template,
    "deployment": deployment,
    "upgrade": upgrade,
    "requests": requests,
    "server": server,
    "triage": triage,
    "report": report,
    "diff": diff,
    "selftest": selftest,
    "cache": cache,
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raise the problem as one sentence, where argparse would print the whole usage."""
        if wrong := re.search(r"invalid choice: '(.*?)' \(choose from (.*)\)", message):
            if match := nearest(wrong[1], re.findall(r"[\w-]+", wrong[2])):
                raise UsageError(f"Unknown value {wrong[1]!r}; did you mean {match!r}?")
        raise UsageError(f"{message[:1].upper()}{message[1:]}; see `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(50_000)  # Imports and syntax trees make many objects and little garbage.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parse(argv)
        status: int = COMMANDS[arguments.command].execute(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # A pager or `head` has seen enough, and the results are saved.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, NoVerdict, OSError) as error:
        running.say(f"vllm-compat: {error}")
        return 2 if isinstance(error, UsageError) else 3
    except KeyboardInterrupt:
        print("vllm-compat: interrupted; finished cells are kept.", file=sys.stderr)
        return 130
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="vllm-compat", description="Find out what works on which vLLM release.")
    parser.add_argument("--version", action="version", version=f"vllm-compat {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in words[:1]:  # `run` imports every check for its flags.
            module.add_arguments(command)
    if words[:1] == ["lookup"] and words[1:] and words[1] not in ("-h", "--help", "--"):
        words.insert(1, "--")  # A server flag is a name here.
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        flags = re.findall(r"--[\w-]+", commands.choices[arguments.command].format_usage())
        raise suggesting(f"Unknown argument {unknown[0]!r}", unknown[0].partition("=")[0], flags)
    return arguments
