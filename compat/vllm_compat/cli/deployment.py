"""Find what a script, Dockerfile, Compose file or manifest must change for another release."""

import argparse

from . import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from vllm_compat.checks.registry import CHECKS

    add = parser.add_argument
    add(
        "files", nargs="+", metavar="FILE", help="what starts the server, or - for a pasted command"
    )
    add(
        "--model",
        dest="models",
        metavar="M",
        help="stands in for a model that is not on this machine",
    )
    add("--template", dest="templates", metavar="T", help="stands in for a chat template likewise")
    options.add_axis(parser, "--for-gpu", "gpus", "CARD", "the card on which it is served")
    add(
        "--check",
        dest="checks",
        action="append",
        choices=list(CHECKS),
        help="serve judges only the command",
    )
    add(
        "--skip-others",
        action="store_true",
        help="pass over files that start no server, as a pre-commit hook must",
    )
    options.add_common_arguments(parser, "the file's own, and latest")
    options.add_environment_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from vllm_compat.inputs.deployments.reading import starts_a_server

    files = [name for name in arguments.files if not arguments.skip_others or starts_a_server(name)]
    return running.judge(arguments, deployments=files) if files else 0
