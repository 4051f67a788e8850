"""The options that several commands share."""

import argparse
import contextlib
import dataclasses
import math

from vllm_compat.core.settings import DEFAULT_OUT, DEVICES, RESOLVE_MODES, VIAS, Settings

SPEC_HELP = (
    "a release, a range such as '>=0.8,<0.12', latest, minors, all, or what a client declared"
)


def add_common_arguments(parser: argparse.ArgumentParser, default_releases: str) -> None:
    add = parser.add_argument
    add(
        "--vllm", action="append", metavar="SPEC", help=f"{SPEC_HELP} (default: {default_releases})"
    )
    add("--python", metavar="EXE", help="use this interpreter's vLLM, and install nothing")
    add("--fresh", action="store_true", help="reuse no earlier verdict")
    add_output_arguments(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", default=DEFAULT_OUT, help="where results go (default: %(default)s)")
    add("--allow-untested", action="store_true", help="do not exit 3 for a cell that is untested")
    meaning = "print every cell, each warning in full, what the passes cover, and the pins"
    add("-v", "--verbose", action="store_true", help=meaning)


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
    for kind, what in (("tool", "tool calls"), ("reasoning", "reasoning")):
        add(
            f"--{kind}-parser",
            action="append",
            dest=f"{kind}_parsers",
            metavar="NAME|auto",
            help=f"check that {what} can come back through this parser, or find one that works",
        )


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def count(text: str) -> int:
    return math.ceil(positive(text))


def settings_of(arguments: argparse.Namespace) -> Settings:
    given = vars(arguments)
    return Settings(
        **{f.name: given[f.name] for f in dataclasses.fields(Settings) if f.name in given}
    )
