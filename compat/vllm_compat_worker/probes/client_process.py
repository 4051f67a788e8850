"""Run a client in a new interpreter, as its users do, and record how it ends."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from .. import protocol
from ..crashes import describe
from ..programs import put_on_path
from ..protocol import implements
from ..releases.abandoned import supply_empty_modules
from ..watchdog import end_when_the_engine_dies

# Engines start further interpreters, and this reaches each of them.
SITE = """\
import importlib.util, sys
spec = importlib.util.spec_from_file_location("vllm_compat_worker", {package!a})
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
from pathlib import Path
from vllm_compat_worker.probes.client_process import observe
observe(Path({folder!a}), {device!a})
"""
RUN_DRIVER = f"import sys; from {__name__} import run_driver; run_driver(*sys.argv[1:])"
DRIVER_MODULE = "vllm_compat_worker.drivers.current"


@implements(protocol.run_client)
def run_client(
    python: str,
    device: str,
    folder: Path,
    program: Path,
    arguments: list[Any] | None,
    variables: dict[str, str],
    cwd: Path,
) -> dict[str, Any]:
    """With `arguments`, `program` is a driver; without, it is a script. `folder` leads its path."""
    package = str(Path(__file__).parents[1] / "__init__.py")
    site = SITE.format(package=package, folder=str(folder), device=device)
    (folder / "sitecustomize.py").write_text(site)
    command: list[str | Path] = [program]
    if arguments is not None:
        command = ["-c", RUN_DRIVER, program, folder, json.dumps(arguments)]
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, **variables, "PYTHONPATH": path}
    status = subprocess.run([python, *command], env=variables, cwd=cwd).returncode
    records = {name: folder / f"{name}.json" for name in ("crash", "answers")}
    found = {name: json.loads(file.read_text()) for name, file in records.items() if file.exists()}
    return {"status": status, **found}


def observe(folder: Path, device: str) -> None:
    def record(kind: Any, error: BaseException, trace: Any) -> None:
        partial = folder / f"crash-{os.getpid()}"
        partial.write_text(json.dumps(describe(error)))
        with contextlib.suppress(FileExistsError):  # Later errors follow from the first.
            os.link(partial, folder / "crash.json")
        partial.unlink()
        sys.__excepthook__(kind, error, trace)

    if "multiprocessing.resource_tracker" in " ".join(getattr(sys, "orig_argv", ())):
        return  # It runs none of the engine, and importing torch takes seconds.
    put_on_path()
    supply_empty_modules()
    if device == "cpu":
        from ..standins.install import install

        install()
    sys.excepthook = record
    end_when_the_engine_dies()


def run_driver(path: str, results: str, arguments: str) -> None:
    spec = importlib.util.spec_from_file_location(DRIVER_MODULE, path)
    assert spec is not None
    assert spec.loader is not None
    driver = sys.modules[DRIVER_MODULE] = importlib.util.module_from_spec(spec)
    record = sys.excepthook  # A client may replace it.
    try:
        spec.loader.exec_module(driver)
        answers = driver.drive(*json.loads(arguments))
        Path(results, "answers.json").write_text(json.dumps(answers or []))
    except BaseException as error:
        record(type(error), error, error.__traceback__)
    os._exit(0)  # Engines leave threads that never end.
