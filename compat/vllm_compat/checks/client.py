"""A real client gets its answers from the model. The model without the client is the control."""

from __future__ import annotations

from ..bench import Bench
from ..clients.running import Drive, drive
from ..crash import Crash
from ..engine import blame
from ..environments.environment import Environment
from ..errors import HarnessError, Unsupported, Untested
from ..matrix.cells import Cell
from ..repro import client_scripts
from ..repro.script import Script
from ..results import Outcome
from . import load, pooling

DRIVERS = "vllm_compat_worker.drivers"
# What Python raises when two pieces of code do not fit, whatever the model is.
MISFITS = ("TypeError", "AttributeError", "ImportError", "ModuleNotFoundError", "NameError")


def attempt(cell: Cell, bench: Bench, environment: Environment) -> tuple[Outcome, Script | None]:
    """The verdict, and a script that repeats it. `environment` is the one with the client."""
    assert cell.model is not None
    assert cell.live is not None
    trial, live = bench.trial(cell.model, takes_text=True), cell.live
    if not trial.options or (bench.broken_by and trial.start_crash):  # No client could work.
        return load.run(cell, bench), None
    if trial.start_crash:
        trial.rule_out_others(trial.start_crash)
    _require_what_a_client_needs(cell, bench, environment)
    driven = drive(live, trial, environment)
    if crash := driven.crash:
        if trial.crash and trial.crash.cause == crash.cause:
            return (load if cell.check == "load" else pooling).run(cell, bench), None
        return _crashed(cell, driven, crash), None
    name = cell.client.source if cell.client else "The client"
    if cell.check == "pooling" and driven.answers:
        outcome, modes, allowed = pooling.compare_inputs(trial, driven.answers)
        script = client_scripts.for_values(driven, modes, allowed)
        for finding in outcome.findings:
            script.attach(finding, outcome)
    elif trial.crash or live.driver is None:
        script = client_scripts.for_drive(driven)
        outcome = Outcome("pass", "They were not compared with transformers'.")
    else:
        # The client shows no numbers, so the engine's own stand for them.
        outcome, plain = (load if cell.check == "load" else pooling).compare(trial)
        script = client_scripts.for_drive(driven) if outcome.status == "pass" else plain
        outcome.reason = f"Without it: {outcome.reason}"
    outcome.reason = f"{name} gets its answers. {outcome.reason}"
    return outcome, script


def _require_what_a_client_needs(cell: Cell, bench: Bench, environment: Environment) -> None:
    assert cell.model is not None
    assert cell.live is not None
    subject, driver = bench.trial(cell.model).subject, cell.live.driver
    # These clients switch remote code on by themselves.
    if cell.model.has_own_code and not subject.trust and not cell.live.is_route:
        raise Untested("The model brings its own code, which runs only with --trust-remote-code.")
    if subject.no_reference and not cell.model.real_weights:
        raise Untested(f"No weights can be made for a client to load: {subject.no_reference}.")
    if cell.environment.python and driver and not (cell.live.path or cell.live.is_route):
        wanted = cell.live.requirements[0]
        if f"{driver.distribution}=={environment.packages.get(driver.distribution)}" != wanted:
            raise Untested(f"--python installs nothing, and that interpreter lacks {wanted}.")


def _crashed(cell: Cell, driven: Drive, crash: Crash) -> Outcome:
    trial, live = driven.trial, driven.live
    _rule_out_others(driven, crash)
    name = cell.client.source if cell.client else "The client"
    if live.is_route:
        layer, message = "vllm", f"This model crashes vLLM when it is reached through {name}."
    elif crash.innermost("vllm") is None:
        layer, message = "client", f"{name} fails in its own code."
    elif cell.check == "pooling" and not trial.crash:
        layer = "client"
        message = f"{name} sends this pooling model a request that the engine fails on."
    else:
        layer, message = "client", f"vLLM fails on what {name} asks of it."
    message += "" if trial.crash else " The model runs through vLLM's offline API."
    finding = crash.as_finding(f"{cell.check}.crash", "error", layer, message)
    if finding.file is None and crash.frames:
        finding.file, finding.line = crash.frames[-1].short_file, crash.frames[-1].line
    outcome = Outcome("fail", f"{message} ({crash})", [finding])
    client_scripts.for_drive(driven).attach(finding, outcome)
    return outcome


def _rule_out_others(driven: Drive, crash: Crash) -> None:
    """Raise, unless the crash is a real failure of this client with this release."""
    trial, driver = driven.trial, driven.live.driver
    crash.message = crash.message.replace(str(trial.subject.folder), trial.subject.model.source)
    if crash.frames and crash.frames[-1].module.startswith(DRIVERS):
        if crash.type == "NotImplementedError":
            raise Unsupported(crash.message)
        raise HarnessError(f"Our driver does not fit this version of the client: {crash}")
    blame.rule_out_machine(crash, trial.worker.device)
    if crash.innermost("vllm"):
        ours = driven.options.keys() - trial.subject.model.options.keys()
        if crash.is_refusal and any(name in crash.message for name in ours):
            raise Untested(
                f"The release refuses an option that we chose; set it yourself ({crash})."
            )
        if driven.live.is_route and crash.is_refusal and trial.crash is None:
            if blame.is_refusal_of_model(crash, is_registered=True):
                raise Unsupported(crash.summary)
        return
    if driven.live.is_route:
        if crash.type.startswith("openai."):
            return
        raise HarnessError(f"The route could not be tried: {crash}")
    if driver is None:
        if crash.type == "ModuleNotFoundError" and "vllm" not in crash.message:
            raise Untested(f"The script needs a package; list it in a PEP 723 block ({crash}).")
        return
    if crash.is_refusal:
        raise Unsupported(f"The client refuses: {crash}")
    last = crash.frames[-1] if crash.frames else None
    is_importing = any(frame.function == "<module>" for frame in crash.frames)
    if not (last and last.package == driver.package and crash.type in MISFITS) or (
        is_importing and "vllm" not in crash.message + last.code
    ):
        # Its other dependencies, or a tokenizer that is not its family's, may be the cause.
        raise Untested(f"The client stops before it reaches vLLM ({crash}).")
