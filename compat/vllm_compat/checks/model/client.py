"""A real client gets its answers from the model. The model without the client is the control."""

from dataclasses import dataclass

from vllm_compat.checks import blame
from vllm_compat.checks.script import Script
from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, NoVerdict, Unsupported, Untested
from vllm_compat.core.results import Outcome
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments.environment import Environment
from . import load, pooling
from .engine.client_run import ClientRun, drive
from .engine.crash_rules import rule_out_others
from .engine.trial import trial_of
from .scripts import client_scripts

DRIVERS = "vllm_compat_worker.drivers"
# What Python raises when two pieces of code do not fit, whatever the model is.
MISFITS = ("TypeError", "AttributeError", "ImportError", "ModuleNotFoundError", "NameError")


def attempt(
    cell: Cell, workspace: Workspace, environment: Environment
) -> tuple[Outcome, Script | None]:
    """Run the client in `environment`. Return the verdict, and a script that repeats the run."""
    assert cell.model is not None
    assert cell.runnable is not None
    trial, runnable = trial_of(workspace, cell.model, takes_text=True), cell.runnable
    if not trial.options or (workspace.broken_by and trial.start_crash):  # No client could work.
        return load.run(cell, workspace), None
    if trial.start_crash:
        rule_out_others(trial, trial.start_crash)
    _require_what_a_client_needs(cell, workspace, environment)
    client_run = drive(runnable, trial, environment)
    if crash := client_run.crash:
        if trial.crash and trial.crash.cause == crash.cause:
            return (load if cell.check == "load" else pooling).run(cell, workspace), None
        return _crashed(cell, client_run, crash), None
    name = cell.client.source if cell.client else "The client"
    if cell.check == "pooling" and client_run.answers:
        outcome, modes, allowed = pooling.compare_inputs(trial, client_run.answers)
        script = client_scripts.for_run(client_run, (modes, allowed))
        for finding in outcome.findings:
            script.attach(finding, outcome)
    elif trial.crash or runnable.driver is None:
        script = client_scripts.for_run(client_run)
        outcome = Outcome("pass", "They were not compared with transformers'.")
    else:
        # The client shows no numbers, so the engine's own stand for them.
        outcome, plain = (load if cell.check == "load" else pooling).compare(trial)
        script = client_scripts.for_run(client_run) if outcome.status == "pass" else plain
        outcome.reason = f"Without it: {outcome.reason}"
    outcome.reason = f"{name} gets its answers. {outcome.reason}"
    return outcome, script


def _require_what_a_client_needs(
    cell: Cell, workspace: Workspace, environment: Environment
) -> None:
    assert cell.model is not None
    assert cell.runnable is not None
    subject, driver = trial_of(workspace, cell.model).subject, cell.runnable.driver
    # These clients switch remote code on by themselves.
    if cell.model.has_own_code and not subject.trust and not cell.runnable.is_route:
        raise Untested("The model brings its own code, which runs only with --trust-remote-code.")
    if subject.no_reference and not cell.model.real_weights:
        raise Untested(
            f"No weights can be made for a client to load: {subject.no_reference}; try --real-weights."
        )
    if cell.environment.python and driver and not (cell.runnable.path or cell.runnable.is_route):
        wanted = cell.runnable.requirements[0]
        if f"{driver.distribution}=={environment.packages.get(driver.distribution)}" != wanted:
            raise Untested(f"--python installs nothing, and that interpreter lacks {wanted}.")


def _crashed(cell: Cell, client_run: ClientRun, crash: Crash) -> Outcome:
    trial, runnable = client_run.trial, client_run.runnable
    trial.hide_folder(crash)
    blame.apply(NO_VERDICT, ClientFailure(crash, trial.worker.device, client_run))
    name = cell.client.source if cell.client else "The client"
    if runnable.is_route:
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
    outcome = Outcome(
        "fail", f"{message} ({crash})", [finding], details={"blame": f"{layer}-fault"}
    )
    client_scripts.for_run(client_run).attach(finding, outcome)
    return outcome


@dataclass
class ClientFailure(blame.Failure):
    run: ClientRun


def driver_misfit(failure: ClientFailure) -> NoVerdict | None:
    """It was raised in our driver, which either declines this client or does not fit it."""
    crash = failure.crash
    if not any(frame.module.startswith(DRIVERS) for frame in crash.frames[-1:]):
        return None
    if crash.type == "NotImplementedError":
        return Unsupported(crash.message)
    return HarnessError(f"Our driver does not fit this version of the client: {crash}")


def refused_through_client(failure: ClientFailure) -> NoVerdict | None:
    """vLLM refuses an option that we chose, or refuses the model on this route."""
    crash, run = failure.crash, failure.run
    if not (crash.innermost("vllm") and crash.is_refusal):
        return None
    if any(
        name in crash.message
        for name in run.options.keys() - run.trial.subject.model.options.keys()
    ):
        return Untested(f"The release refuses an option that we chose; set it yourself ({crash}).")
    if run.runnable.is_route and run.trial.crash is None:
        if blame.is_refusal_of_model(crash, is_registered=True):
            return Unsupported(crash.summary)
    return None


def stopped_before_vllm(failure: ClientFailure) -> NoVerdict | None:
    """The client stopped outside vLLM, and not because the two do not fit."""
    crash, runnable, driver = failure.crash, failure.run.runnable, failure.run.runnable.driver
    if crash.innermost("vllm") or (runnable.is_route and crash.type.startswith("openai.")):
        return None
    if runnable.is_route:
        return HarnessError(f"The route could not be tried: {crash}")
    if driver is None:
        if crash.type == "ModuleNotFoundError" and "vllm" not in crash.message:
            return Untested(f"The script needs a package; list it in a PEP 723 block ({crash}).")
        return None
    if crash.is_refusal:
        return Unsupported(f"The client refuses: {crash}")
    last = crash.frames[-1] if crash.frames else None
    if last and last.package == driver.package and crash.type in MISFITS:
        is_importing = any(frame.function == "<module>" for frame in crash.frames)
        if not is_importing or "vllm" in crash.message + last.code:
            return None
    # Its other dependencies, or a tokenizer that is not its family's, may be the cause.
    return Untested(
        f"The client stops before it reaches vLLM ({crash}); see that it runs by itself."
    )


NO_VERDICT = (driver_misfit, *blame.RULES, refused_through_client, stopped_before_vllm)
