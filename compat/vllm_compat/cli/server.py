"""Ask a running server whether it answers as its checkpoint, or another server, does."""

import argparse
import dataclasses
from pathlib import Path

from vllm_compat.core.settings import SHARED_OPTIONS, Settings
from . import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="its address; a key is taken from VLLM_API_KEY")
    add("--model", metavar="M", help="the checkpoint or adapter that it should serve")
    add("--real-weights", action="store_true", help="also hold its numbers against transformers'")
    add("--against", metavar="URL", help="another server, such as the one that it replaces")
    add("--requests", metavar="FILE", help="requests of your own to send, as `requests` reads them")
    add("--served-model-name", metavar="NAME", help="which of its models to ask")
    add("--timeout", type=options.positive, default=60, metavar="SECONDS", help="for each reply")
    add("--python", metavar="EXE", help="use this interpreter's transformers and torch")
    for name in ("trust-remote-code", "fresh"):
        add(f"--{name}", **SHARED_OPTIONS[name])
    options.add_output_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from vllm_compat.core.errors import UsageError
    from vllm_compat.inputs import model_lookup, servers
    from vllm_compat.inputs.requests.reading import read_requests
    from vllm_compat.matrix.cells import Cell, Needs
    from vllm_compat.run.output import Output
    from vllm_compat.runtime.environments.environment import Request

    if arguments.real_weights and not arguments.model:
        raise UsageError("--real-weights needs the checkpoint; name it with --model.")
    here, real, name = Path(), arguments.real_weights, arguments.served_model_name
    model = None
    if arguments.model:
        model = model_lookup.locate(arguments.model, here, "model folder")
        adapter = (
            model_lookup.find_adapter(arguments.model, here) if model.is_bare_adapter else None
        )
        source = model_lookup.base_of(adapter)["id"] if adapter else arguments.model
        model = model_lookup.find_model(source, here, name=source, real_weights=real)
        model = model.with_adapter(adapter) if adapter else model
    requests = read_requests(arguments.requests, here) if arguments.requests else None
    urls = [servers.base_url(url) for url in (arguments.url, arguments.against) if url]
    server, *others = (
        servers.find_server(url, arguments.timeout, key, name)
        for url, key in zip(urls, (servers.KEY, servers.OTHER_KEY), strict=False)
    )
    for one in (server, *others) if model and model.own_adapter and not name else ():
        if len(one.adapters) > 1:
            raise UsageError("The server has several adapters; add --served-model-name.")
        one.name = one.adapters[0]["id"] if one.adapters else one.name
    other = next(iter(others), None)
    cell = Cell("server", Request(server.release), model, requests=requests, needs=Needs.SERVER)
    obstacle = server.obstacle or (other and other.obstacle) or None
    cell = dataclasses.replace(cell, server=server, against=other, obstacle=obstacle, is_named=True)
    output = Output(Path(arguments.out))
    settings = dataclasses.replace(Settings.of(arguments), device="cpu")
    running.judge_cells(settings, output, [cell])
    return running.conclude(output.save(), output.folder, arguments.verbose)
