"""Find the fields of your HTTP requests that a release refuses or ignores, and how replies change."""

import argparse

from . import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    meaning = "a batch file, JSON or JSON Lines of bodies, HAR or curl commands; - to paste them"
    add("requests", nargs="+", metavar="FILE", help=meaning)
    add(
        "--model", dest="models", metavar="M", help="the model that is served (default: a stand-in)"
    )
    add("--deployment", dest="deployments", metavar="FILE", help="what starts the server")
    add("--tool-parser", dest="tool_parsers", metavar="NAME", help="the server's, if it has one")
    options.add_common_arguments(parser, "latest, and a deployment's own")
    options.add_environment_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    return running.judge(arguments, checks=["requests"])
