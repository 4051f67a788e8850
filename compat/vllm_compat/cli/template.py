"""Find what a chat template breaks or silently loses."""

import argparse

from . import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "templates", nargs="+", metavar="T", help="a template file, or a model that has one"
    )
    options.add_conversation_arguments(parser)
    options.add_common_arguments(parser, "latest")
    options.add_environment_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    return running.judge(arguments)
