"""Check models, templates and clients on vLLM releases."""

import argparse
import json

from vllm_compat.core.errors import UsageError
from . import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from vllm_compat.checks.registry import CHECKS
    from vllm_compat.runtime.cards import KNOWN

    add = parser.add_argument
    add(
        "matrix",
        nargs="*",
        metavar="MATRIX",
        help="a TOML file, or a shipped one such as quickstart",
    )
    add("--model", action="append", metavar="M", help="a hub id, a folder or arch:Name")
    add("--adapter", action="append", metavar="A", help="a LoRA adapter's folder or hub id")
    add(
        "--for-gpu",
        action="append",
        metavar="CARD",
        help=f"rehearse for this GPU, without needing it: {', '.join(KNOWN)}, or such as 8.6:24",
    )
    add("--template", action="append", metavar="T", help="a template file, or a model that has one")
    add(
        "--client",
        action="append",
        metavar="C",
        help="a requirement, wheel, folder, script, git+URL@ref, openai or async-engine",
    )
    add("--check", action="append", choices=list(CHECKS))
    add("--real-weights", action="store_true", help="load the real weights instead of a miniature")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="an engine option")
    add("--config", action="append", default=[], metavar="KEY=VALUE", help="a config override")
    add(
        "--export",
        action="append",
        metavar="E",
        help="also check a LoRA adapter and its merge, by peft or llamafactory==0.9.0:glm4",
    )
    options.add_fix_arguments(parser)
    add("--shard", metavar="I/N", help="run only this part of the cells; `report` merges the parts")
    add(
        "--list-shards",
        action="store_true",
        help="print one shard a release as JSON, and run nothing",
    )
    options.add_common_arguments(parser, "latest")
    options.add_environment_arguments(parser)
    add(
        "--cpu-if-old-driver",
        action="store_true",
        help="check a release that needs a newer driver on the CPU, with a rehearsal for the card",
    )
    options.add_conversation_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    named = arguments.model or arguments.adapter or arguments.template or arguments.client
    if not (arguments.matrix or named):
        raise UsageError(
            "Name a matrix, --model, --template or --client, or try `vllm-compat run quickstart`."
        )
    return running.judge(
        arguments,
        arguments.matrix,
        models=arguments.model,
        adapters=arguments.adapter,
        gpus=arguments.for_gpu,
        templates=arguments.template,
        clients=arguments.client,
        exports=arguments.export,
        checks=arguments.check,
        weights="real" if arguments.real_weights else None,
        options=dict(map(_assignment, arguments.option)),
        config=dict(map(_assignment, arguments.config)),
    )


def _assignment(text: str) -> tuple[str, object]:
    """Split KEY=VALUE. The value is read as JSON where it can be, and as text otherwise."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise UsageError(f"{text!r} must have the form KEY=VALUE.")
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, RecursionError):
        return key, value
