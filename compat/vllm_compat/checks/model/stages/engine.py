"""The engine starts and answers, and can be configured at the model's own length."""

import json
from collections.abc import Iterator
from dataclasses import replace

from vllm_compat.checks.base import REFUSED_SERVER
from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import Script
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Unsupported
from vllm_compat.inputs.models import Model
from vllm_compat_worker import protocol
from ..answers import Answer, Gap, Held, Note
from ..blame.engine import cpu_only_refusal, find_layer, rule_out_others
from ..miniature.running import own_length
from ..miniature.scripts import asking, starting, with_model
from ..miniature.trial import Trial
from ..stage import Stage, Subject
from .media import causes as media_causes
from .tokens import as_plain_file

# The names under which releases have switched a pooler's final activation.
ACTIVATIONS = ("use_activation", "activation", "softmax")


def run(subject: Subject) -> Iterator[Answer]:
    yield from describe(subject)
    yield crash_of_engine(subject) or Held()


def describe(subject: Subject) -> Iterator[Answer]:
    """Yield what the release chose for the trial, and how the miniature differs from the model."""
    trial, card = subject.trial, subject.cell.for_gpu
    yield from map(Note, trial.files.notes)
    # For a named card, the rehearsal has the real sizes, and says what the release chooses there.
    yield from (gap for gap in trial.files.gaps if not (card and gap.name == "gpu-start"))
    yield Note(
        details={k: v for k, v in trial.choices.items() if not card or k == "implementation"}
    )


def crash_of_engine(subject: Subject) -> Fault[None] | None:
    """Return the fault, if the engine does not start or fails to generate."""
    trial = subject.trial
    if trial.start_crash:
        return crashed(subject, "load.crash", "The engine does not start", trial.start_crash)
    # An encoder-decoder model's only input is yet to be sent.
    if trial.request_crash and trial.model.kind == "generate" and not trial.is_encoder_decoder:
        what = "The engine starts, then fails to generate"
        return crashed(subject, "load.crash", what, trial.request_crash)
    return None


def crashed(subject: Subject, code: str, what: str, crash: Crash) -> Fault[None]:
    """Return the fault for a crash of the trial. Raises `NoVerdict` unless it is a real failure."""
    trial = subject.trial
    trial.hide_folder(crash)
    if not subject.broken_by:  # Otherwise a model that the release's own pins run fails too.
        if _is_refused(subject, trial, crash):
            return _refusal(subject, crash, _script_for(trial, crash))
        if fault := media_causes.of_start_crash(trial, crash, what):
            return fault
    rule, (layer, why) = find_layer(trial, crash, subject.broken_by)
    may_be_new = layer == "checkpoint" and crash.involves_tokenizer and not _is_damaged(trial.model)
    has_file = crash.involves_tokenizer and trial.model.has("tokenizer.json")
    for_tokenizer = [as_plain_file(subject)] if has_file and subject.has_users_files else []
    return Fault.of_crash(
        code,
        crash,
        f"{what}{why}.",
        layer=layer,
        script=_script_for(trial, crash),
        changes=[*for_tokenizer, *guesses(subject)],
        rule=rule,
        details={"tokenizer": "possibly too new"} if may_be_new else {},
    )


def _is_refused(subject: Subject, trial: Trial, crash: Crash) -> bool:
    """Return whether the release refuses a deployment's engine. Raises for all else that is no failure."""
    try:
        rule_out_others(trial, crash)
    except Unsupported:
        if not subject.cell.deployment or crash is trial.request_crash:
            raise
        return True
    return False


def _refusal(subject: Subject, crash: Crash, script: Script) -> Fault[None]:
    message = f"{REFUSED_SERVER} {crash.summary}"
    changes = [Change(options={name: None}) for name in subject.model.dispensable_options]
    return Fault.of_crash("load.crash", crash, message, script=script, changes=changes)


def _is_damaged(model: Model) -> bool:
    """Return whether no version of transformers could read its tokenizer."""
    if not (path := model.small_files.get("tokenizer.json")):
        return False
    try:
        return not isinstance(json.loads(path.read_text("utf-8")).get("model", {}), dict)
    except (ValueError, AttributeError, RecursionError):
        return True


def _script_for(trial: Trial, crash: Crash) -> Script:
    if not trial.options:  # Importing it was enough.
        script = Script.in_environment(trial.workspace.environment)
        return script.add(script.call(protocol.describe_release()), ending_in=crash)
    script = with_model(trial, with_tokenizer=bool(trial.pairs) or crash.involves_tokenizer)
    lines = starting(script, trial)
    if crash is not trial.start_crash:
        lines += asking(script, trial, with_pairs=bool(trial.answers and trial.pairs))
    return script.add(*lines, ending_in=crash)


def guesses(subject: Subject) -> list[Change]:
    """Return changes that may mend an engine's fault whose cause is unknown, the smallest first."""
    trial = subject.trial
    if trial.files.no_reference or not trial.options or subject.broken_by:
        return []
    known, model = trial.release["options"], trial.model
    options: list[dict[str, object]] = [{name: None} for name in model.dispensable_options]
    if model.kind != "generate":
        task = "embed" if model.kind == "embed" else "classify"
        pooler = next((n for n in ("pooler_config", "override_pooler_config") if n in known), None)
        switch = next((n for n in ACTIVATIONS if n in trial.release["pooler_fields"]), None)
        if pooler and switch:
            options.append({pooler: {**model.options.get(pooler, {}), switch: False}})
        options.append(
            {"runner": "pooling", "convert": task} if "convert" in known else {"task": task}
        )
    options += [{"model_impl": name} for name in ("transformers", "vllm")]
    changes = [Change(options=one) for one in options if one.keys() <= set(known)]
    respelling = subject.evidence("config-keys")
    return [respelling, *changes] if respelling else changes


def at_own_length(subject: Subject) -> Iterator[Answer]:
    """Configure an engine at the length that the user's server would have, which is the evidence.

    The trial's engine has a short `max_model_len`.
    """
    trial = subject.trial
    if trial.length is None:  # The trial ended early.
        with subject.workspace.job() as job:
            trial.length = own_length(job, trial)
    if isinstance(crash := trial.length, int):
        yield Held(evidence=trial.length)
        return
    if refusal := cpu_only_refusal(trial, crash):
        is_users = "max_num_batched_tokens" in trial.model.options
        yield Gap(str(refusal), "untested" if is_users else None, rule="cpu-scheduler")
        return
    call = trial.configuring_call()
    script = with_model(trial)
    script.add(script.call(call, show=True), ending_in=crash)
    if _is_refused(subject, replace(trial, options=call.arguments["options"]), crash):
        yield _refusal(subject, crash, script)
        return
    yield Fault.of_crash(
        "load.crash",
        crash,
        "The engine starts with a short max_model_len, and not with the model's own.",
        script=script,
        advice="Set max_model_len.",
        changes=guesses(subject),
    )


def _is_deployed(subject: Subject) -> bool:
    return subject.cell.deployment is not None


STAGE = Stage(
    "engine-run", run, applies=lambda subject: subject.cell.runnable is None, inputs=_is_deployed
)
OWN_LENGTH = Stage(
    "config",
    at_own_length,
    applies=lambda subject: subject.is_direct("load"),
    needs=("engine-run",),
    is_required=False,
    inputs=_is_deployed,
)
