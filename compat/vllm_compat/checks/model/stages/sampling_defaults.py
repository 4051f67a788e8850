"""A request that sets nothing is sampled as `generation_config.json` says, and is not cut off."""

import json
from collections.abc import Iterator
from typing import Any

from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import Script, assertion, literal
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import unmet_settings
from vllm_compat_worker.protocol import HANDLER, Json
from ..answers import Answer, Held, Note
from ..stage import Stage, Subject

FILE = "generation_config.json"
NOT_AS_MEANT = "AssertionError: a plain request is not sampled as it should be"
# transformers' keys that change an answer, each with the value at which it does nothing.
NEUTRAL: Json = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("top_k", "min_p", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0),
    **{key: [] for key in ("stop_strings", "bad_words_ids", "suppress_tokens", "sequence_bias")},
}
# Where vLLM has another name for the same thing.
FIELDS = {"min_new_tokens": "min_tokens", "stop_strings": "stop"}
ONLY_WHEN_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p")
# What two releases are compared by.
REPORTED = (
    *("temperature", "top_p", "top_k", "min_p", "min_tokens", "max_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def run(subject: Subject) -> Iterator[Answer]:
    request, meant = _sampling_fields(subject), _meant(subject)
    served = subject.server.call(protocol.served_sampling(HANDLER, request))
    yield Note(details={"sampling": {name: served.get(name) for name in REPORTED}})
    chosen = subject.model.options.get("override_generation_config") or {}
    if served["max_tokens"] and not chosen.get("max_new_tokens"):
        yield _capped(subject, served["max_tokens"])
    unmet = unmet_settings(served, meant)
    if sendable := {name: meant[name] for name in unmet if name in served}:
        yield _ignored(subject, sendable, served)
    if unknown := {name: meant[name] for name in unmet if name not in served}:
        yield _ignored(subject, unknown, {})
    met = {name: value for name, value in meant.items() if name not in unmet}
    yield Held(script=_script(subject, {**met, "max_tokens": served["max_tokens"]}))


def _sampling_fields(subject: Subject) -> Json:
    return {name: v for name, v in subject.cell.request.items() if name in (*REPORTED, "stop")}


def _meant(subject: Subject) -> Json:
    """Return what the file asks for, by vLLM's names. What the user's options replace is left out."""
    options = subject.model.options
    if options.get("generation_config", "auto") != "auto":
        return {}
    saved = subject.model.as_saved.optional_json(FILE)
    if not subject.model.has(FILE):  # Older configs have these keys, often with every default.
        config = subject.model.config
        idle = () if config.get("do_sample") else (*ONLY_WHEN_SAMPLING, "do_sample")
        saved = {key: value for key, value in config.items() if key not in idle}
    stated = {k: saved[k] for k, idle in NEUTRAL.items() if saved.get(k) not in (None, idle)}
    if saved.get("do_sample") is False:
        stated = {k: v for k, v in stated.items() if k not in ONLY_WHEN_SAMPLING}
        stated["temperature"] = 0
    if isinstance(stated.get("stop_strings"), str):
        stated["stop_strings"] = [stated["stop_strings"]]
    replaced = options.get("override_generation_config") or {}
    return {FIELDS.get(key, key): value for key, value in stated.items() if key not in replaced}


def _capped(subject: Subject, cap: int) -> Fault[None]:
    model = subject.model
    larger = subject.server.call(protocol.served_sampling(HANDLER, {"max_tokens": cap + 1}))
    unless = "unless the request sets" if larger["max_tokens"] != cap else "whatever the request's"
    overrides = {**(model.options.get("override_generation_config") or {}), "max_new_tokens": None}
    without = {k: v for k, v in model.optional_json(FILE).items() if k != "max_new_tokens"}
    return Fault(
        "sampling.defaults",
        (model.source, "cap", cap, unless),
        f"Every answer is cut off after {cap} tokens, {unless} max_tokens, since {FILE} has "
        f"max_new_tokens. Clients see the finish reason 'length'.",
        "warning",
        "checkpoint",
        "max_new_tokens",
        error=NOT_AS_MEANT,
        script=_script(subject, {"max_tokens": None}),
        advice=f"Remove max_new_tokens from {FILE}.",
        changes=[
            Change(options={"override_generation_config": overrides}),
            Change(f"Remove max_new_tokens from {FILE}.", files={FILE: without}),
        ],
    )


def _ignored(subject: Subject, meant: Json, served: Json) -> Fault[None]:
    """Return the fault for values that a request could set, or else, with no `served`, that none can."""
    instead = f"gets {_spelt({name: served[name] for name in meant})}" if served else "goes without"
    file = FILE if subject.model.has(FILE) else "config.json"
    changes = [Change(options={"generation_config": "auto"}), Change(request=meant)]
    return Fault(
        "sampling.defaults",
        (subject.model.source, "ignored", sorted(meant)),
        f"{file} asks for {_spelt(meant)}, and a plain request {instead}. Answers are chosen "
        "otherwise than in transformers.",
        "warning",
        name=min(meant),
        error=NOT_AS_MEANT,
        script=_script(subject, meant),
        advice="Set these in each request." if served else "This release has no such setting.",
        changes=changes if served else (),
    )


def _spelt(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {json.dumps(value)[:60]}" for name, value in values.items())


def _script(subject: Subject, meant: Json) -> Script:
    script = subject.server.script()
    asking = script.call(protocol.served_sampling(HANDLER, _sampling_fields(subject)))
    return script.add(
        f"print(served := {asking})",
        assertion(f"not unmet_settings(served, {literal(meant)})", NOT_AS_MEANT),
    )


STAGE = Stage(
    "sampling-defaults",
    run,
    applies=lambda subject: subject.is_served_text and subject.model.kind == "generate",
    is_required=False,
    fixes_warnings=True,
    inputs=lambda subject: repr(_sampling_fields(subject)),
)
