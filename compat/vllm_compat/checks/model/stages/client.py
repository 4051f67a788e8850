"""A real client gets its answers from the model. The model without the client is the control."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_compat.checks import blame
from vllm_compat.checks.fault import Fault
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.runtime.environments.environment import Environment
from ..answers import Answer, Gap, Held
from ..blame.client import NO_VERDICT, ClientFailure
from ..blame.engine import rule_out_others
from ..miniature.client_run import ClientRun, drive
from ..miniature.scripts import with_model
from ..stage import Stage, Subject
from . import arithmetic, engine


def run(subject: Subject) -> Iterator[Answer]:
    trial, cell = subject.trial, subject.cell
    assert cell.runnable is not None
    yield from engine.describe(subject)
    if not trial.options or (subject.broken_by and trial.start_crash):  # No client could work.
        yield from _without_client(subject)
        return
    if trial.start_crash:
        rule_out_others(trial, trial.start_crash)
    environment = subject.context.environment(cell.environment)
    _require_what_a_client_needs(subject, environment)
    client_run = drive(cell.runnable, trial, environment)
    name = cell.client.source if cell.client else "The client"
    if crash := client_run.crash:
        if trial.crash and trial.crash.cause == crash.cause:
            yield from _without_client(subject)
        else:
            yield _crashed(subject, name, client_run, crash)
        return
    yield Held(f"{name} gets its answers.", client_run.script())
    if trial.model.kind != "generate" and client_run.answers:
        found = arithmetic.compare_pooled(
            trial, client_run.answers, client_run.script, with_model(trial)
        )
    elif trial.crash or trial.is_encoder_decoder or cell.runnable.driver is None:
        yield Gap("The client's answers were not compared with transformers'.", name="arithmetic")
        return
    else:  # The client shows no numbers, so the engine's own stand for them.
        found = arithmetic.compare(trial)
        if isinstance(found, Held):
            found = Held(f"Without it: {found.sentence}")
    if isinstance(found, Held):
        yield replace(found, name="arithmetic")
    else:
        yield replace(found, changes=engine.guesses(subject))


def _without_client(subject: Subject) -> Iterator[Answer]:
    """Yield the model's own fault, so that this cell and the one without a client share a finding."""
    fault = engine.crash_of_engine(subject)
    if not fault and subject.model.kind == "generate":  # An encoder-decoder model refused text.
        raise Untested(
            f"The client sends text, which this model does not take ({subject.trial.crash}); "
            "check it without the client."
        )
    yield from [fault] if fault else arithmetic.run(subject)


def _require_what_a_client_needs(subject: Subject, environment: Environment) -> None:
    model, files, runnable = subject.model, subject.trial.files, subject.cell.runnable
    assert runnable is not None
    # These clients switch remote code on by themselves.
    if model.has_own_code and not files.trust and not runnable.is_route:
        raise Untested("The model brings its own code, which runs only with --trust-remote-code.")
    if files.no_reference and not model.real_weights:
        raise Untested(
            f"No weights can be made for a client to load: {files.no_reference}; try --real-weights."
        )
    is_published = not (runnable.path or runnable.is_route)
    if subject.cell.environment.python and runnable.driver and is_published:
        name, wanted = runnable.driver.distribution, runnable.requirements[0]
        if f"{name}=={environment.packages.get(name)}" != wanted:
            raise Untested(f"--python installs nothing, and that interpreter lacks {wanted}.")


def _crashed(subject: Subject, name: str, client_run: ClientRun, crash: Crash) -> Fault[None]:
    trial, is_pooling = client_run.trial, subject.model.kind != "generate"
    trial.hide_folder(crash)
    blame.apply(NO_VERDICT, ClientFailure(crash, trial.device, client_run))
    layer, message = "client", f"vLLM fails on what {name} asks of it."
    if client_run.runnable.is_route:
        layer, message = "vllm", f"This model crashes vLLM when it is reached through {name}."
    elif crash.innermost("vllm") is None:
        message = f"{name} fails in its own code."
    elif is_pooling and not trial.crash:
        message = f"{name} sends this pooling model a request that the engine fails on."
    return Fault.of_crash(
        "pooling.crash" if is_pooling else "load.crash",
        crash,
        message if trial.crash else f"{message} The model runs through vLLM's offline API.",
        layer=layer,
        script=client_run.script(),
        changes=engine.guesses(subject) if trial.crash and layer == "vllm" else [],
        rule=f"{layer}-fault",
    )


STAGE = Stage(
    "client",
    run,
    applies=lambda subject: subject.cell.runnable is not None,
    inputs=lambda subject: (subject.cell.runnable, subject.cell.environment),
)
