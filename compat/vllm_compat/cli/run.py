"""Check models, templates and clients on vLLM releases."""

import argparse
import functools
import json

from vllm_compat.core.errors import UsageError
from . import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from vllm_compat.checks.registry import CHECKS
    from vllm_compat.runtime.cards import KNOWN

    add = parser.add_argument
    add_axis = functools.partial(options.add_axis, parser)
    add(
        "matrix",
        nargs="*",
        metavar="MATRIX",
        help="a TOML file, or a shipped one such as quickstart",
    )
    add_axis("--model", "models", "M", "a hub id, a folder or arch:Name")
    add_axis("--adapter", "adapters", "A", "a LoRA adapter's folder or hub id")
    cards = f"{', '.join(KNOWN)}, or such as 8.6:24"
    add_axis("--for-gpu", "gpus", "CARD", f"rehearse for this GPU, without needing it: {cards}")
    add_axis("--template", "templates", "T", "a template file, or a model that has one")
    clients = "a requirement, wheel, folder, script, git+URL@ref, openai or async-engine"
    add_axis("--client", "clients", "C", clients)
    add("--check", dest="checks", action="append", choices=list(CHECKS))
    add("--real-weights", action="store_true", help="load the real weights instead of a miniature")
    add_axis("--option", "options", "KEY=VALUE", "an engine option")
    add_axis("--config", "config", "KEY=VALUE", "a config override")
    exports = "also check a LoRA adapter and its merge, by peft or llamafactory==0.9.0:glm4"
    add_axis("--export", "exports", "E", exports)
    trainer = "llamafactory, ms-swift or trl, and its template, where the model's files do not say"
    add("--trained-with", metavar="TRAINER[:TEMPLATE]", help=trainer)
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
    named = arguments.models or arguments.adapters or arguments.templates or arguments.clients
    if not (arguments.matrix or named):
        raise UsageError(
            "Name a matrix, --model, --template or --client, or try `vllm-compat run quickstart`."
        )
    return running.judge(
        arguments,
        weights="real" if arguments.real_weights else None,
        options=dict(map(_assignment, arguments.options)),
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
