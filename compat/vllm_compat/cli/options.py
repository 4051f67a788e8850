"""The options that several commands share."""

import argparse
import contextlib
import math
from typing import Any

from vllm_compat.core.settings import DEVICES, SHARED_OPTIONS, VIAS

SPEC_HELP = (
    "a release, a range such as '>=0.8,<0.12', latest, minors, all, what a client declared, "
    "or a build: nightly, a commit, a wheel or a source folder"
)


def add_axis(parser: argparse.ArgumentParser, flag: str, key: str, name: str, meaning: str) -> None:
    """Add a flag that may be repeated, and whose values replace those of a matrix's `key`."""
    parser.add_argument(flag, dest=key, action="append", default=[], metavar=name, help=meaning)


def add_common_arguments(parser: argparse.ArgumentParser, default_releases: str) -> None:
    add_axis(parser, "--vllm", "vllm", "SPEC", f"{SPEC_HELP} (default: {default_releases})")
    for name in ("python", "fresh"):
        parser.add_argument(f"--{name}", **SHARED_OPTIONS[name])
    add_output_arguments(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", **SHARED_OPTIONS["out"])
    add("--allow-untested", action="store_true", help="do not exit 3 for a cell that is untested")
    meaning = "print every cell, each warning in full, what the passes cover, and the pins"
    add("-v", "--verbose", action="store_true", help=meaning)


def add_environment_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--transformers", action="append", metavar="V", help="pin transformers, as a further axis")
    add("--device", choices=DEVICES, default="auto")
    for name in ("resolve", "require-gpu", "trust-remote-code"):
        add(f"--{name}", **SHARED_OPTIONS[name])
    timeout: dict[str, Any] = {**SHARED_OPTIONS["timeout"], "type": positive}
    add("--timeout", **timeout)
    add("--jobs", type=count, metavar="N", help="engines to run at once")


def add_fix_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "look for a fix in the N nearest releases of the client and of vLLM (gigabytes each)"
    parser.add_argument("--try-releases", type=count, default=0, metavar="N", help=meaning)


def add_conversation_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_axis(parser, "--messages", "messages", "FILE", "your conversations, as JSON or JSON Lines")
    add("--via", action="append", choices=VIAS, help="who renders the template (default: vllm)")
    add("--base", metavar="T", help="the original template, whose abilities must be kept")
    add_axis(parser, "--require", "require", "CAPABILITY", "a kind of conversation that must work")
    for kind, what in (("tool", "tool calls"), ("reasoning", "reasoning")):
        meaning = f"check that {what} can come back through this parser, or find one that works"
        add_axis(parser, f"--{kind}-parser", f"{kind}_parsers", "NAME|auto", meaning)


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def count(text: str) -> int:
    return math.ceil(positive(text))
