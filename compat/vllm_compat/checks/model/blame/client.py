"""The rules that decide what a crash under a client means."""

from dataclasses import dataclass

from vllm_compat.checks import blame
from vllm_compat.core.errors import HarnessError, NoVerdict, Unsupported, Untested
from ..miniature.client_run import ClientRun

DRIVERS = "vllm_compat_worker.drivers"
# What Python raises when two pieces of code do not fit, whatever the model is.
MISFITS = ("TypeError", "AttributeError", "ImportError", "ModuleNotFoundError", "NameError")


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
    last, ours = crash.frames[-1], run.options.keys() - run.trial.model.options.keys()
    if any(name in test for test in (last.code, *last.conditions) for name in ours):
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
