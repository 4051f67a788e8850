"""Check a client's source against vLLM releases, without installing any."""

import argparse

from . import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "clients", metavar="C", help="a requirement, wheel, folder, script or git+URL@ref"
    )
    parser.add_argument(
        "--confirm",
        action="store_true",
        help="install each failing release, and run the reproductions in it",
    )
    options.add_common_arguments(parser, "every release since 0.4.2")


def execute(arguments: argparse.Namespace) -> int:
    return running.judge(arguments)
