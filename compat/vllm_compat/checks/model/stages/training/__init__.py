"""The served prompt is the start of what the trainer trained on, and a trained answer stops."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_compat.checks.attempt import Attempt
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.script import Script, assertion, literal
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.core.files import digest
from vllm_compat.inputs.templates import template_of
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import is_as_trained, stops_as_trained
from vllm_compat_worker.protocol import HANDLER, Call, Json, ServedChat, Trained
from ...answers import Answer, Gap, Held
from ...stage import Stage, Subject
from . import changes
from .examples import ANSWERS, Example, Trainer

CODE = "template.differs-from-training"
DIFFERS = "AssertionError: the served prompt is not the one that the model was trained on"
RUNS_ON = "AssertionError: the end of a trained answer does not stop the served one"
# Characters around the first difference.
SHOWN_BEFORE, SHOWN_AFTER = 25, 45


@dataclass(frozen=True)
class Difference:
    example: Example
    served: ServedChat | Crash
    # Why it may do no harm. Without that, it is an error.
    excuse: str = ""


def run(subject: Subject) -> Iterator[Answer]:
    training = subject.model.training
    assert training is not None
    try:
        if not subject.is_served_text:
            raise Untested("Its prompt can be held against the trainer's only with its tokenizer.")
        trainer = Trainer(subject, training)
        served = {example.name: _serve(subject, example.request) for example in trainer.examples}
        first, answered = trainer.examples[0], served[trainer.examples[0].name]
        # Whose fault the crash of a template is, is for the template check to say.
        has_template = subject.cell.template or template_of(subject.model).variants
        if isinstance(answered, Crash) and has_template:
            raise Untested(f"vLLM renders no prompt to hold against the trainer's ({answered}).")
    except Untested as stop:  # Who names the trainer has asked for this very check.
        yield Gap(str(stop), stop.status if training.is_stated else None, rule=stop.rule)
        return
    rendered = [e for e in trainer.examples if e is first or isinstance(served[e.name], dict)]
    found = [_difference(example, served[example.name], answered) for example in rendered]
    differences = [difference for difference in found if difference]
    if worst := min(differences, key=lambda difference: bool(difference.excuse), default=None):
        yield _prompt_fault(subject, trainer, worst)
    if isinstance(answered, dict) and not stops_as_trained(answered, first.trained[0]):
        yield _stop_fault(subject, trainer, answered)
    if refused := [e.name for e in trainer.examples if e not in rendered and e.name != "tools"]:
        yield Gap(f"The trainer takes {refused[0]}, and vLLM does not render that.")
    if trainer.passed_over:
        yield Gap(f"{trainer.passed_over} of your conversations were not given to the trainer.")
    agreed = [e for e, difference in zip(rendered, found, strict=True) if not difference]
    requests = [e.request for e in agreed if not (e.is_users or e.request.get("tools"))]
    yield Held(script=_script(subject, trainer, requests, with_stop=True))


def _serving(subject: Subject, request: Json) -> Call[ServedChat]:
    template, fields = subject.cell.template, subject.cell.request
    added = {name: v for name, v in fields.items() if name in ("chat_template_kwargs", "stop")}
    text = template.text_for(request) if template else None
    return protocol.served_chat(HANDLER, {**request, **added}, text)


def _serve(subject: Subject, request: Json) -> ServedChat | Crash:
    subject.server.open()
    with Attempt() as attempt:
        return subject.server.call(_serving(subject, request))
    assert attempt.crash is not None
    return attempt.crash


def _difference(
    example: Example, served: ServedChat | Crash, single_question: ServedChat | Crash
) -> Difference | None:
    if isinstance(served, Crash):
        return Difference(example, served)
    plain, reasoned = example.trained
    has_tools = bool(example.request.get("tools")) and not example.is_users
    # A template that leaves tools out is not meant for them.
    if is_as_trained(served, plain) or (has_tools and served == single_question):
        return None
    excuse = ""
    # A last token that is cut short, such as a space that belongs to the answer's first word, is
    # what harms answers most.
    ends_alike = _common_length(served["ids"], plain["ids"]) < len(served["ids"]) - 1
    if _has_same_text(served, plain) and ends_alike and max(plain["ids"]) < served["size"]:
        excuse = "The text is the same, so the harm is likely small."
    elif has_tools:
        excuse = "That matters only if the model was trained with tools."
    elif reasoned and is_as_trained(served, reasoned):
        excuse = "They agree if the trained answers had reasoning in them."
    elif example.name == "several turns" and "<think>" in plain["text"]:
        excuse = "That matters only if the model was trained on several turns."
    return Difference(example, served, excuse)


def _prompt_fault(subject: Subject, trainer: Trainer, found: Difference) -> Fault[None]:
    example, served, trained = found.example, found.served, found.example.trained[0]
    crash = served if isinstance(served, Crash) else None
    if isinstance(served, Crash):
        shown = f"vLLM does not render what {trainer.name} trains on"
    else:
        shown = _first_difference(served, trained, trainer.name)
        if max(trained["ids"]) >= served["size"]:
            shown += ", with tokens of its own that the served tokenizer lacks"
    noticed = "The model is prompted in a way that it was not trained for, and answers worse."
    return Fault(
        CODE,
        (subject.model.source, str(trainer.training), example.name, bool(found.excuse)),
        f"For {example.name}, {shown}. {found.excuse or noticed}",
        "warning" if found.excuse else "error",
        "template",
        "chat_template",
        crash,
        error=None if crash else DIFFERS,
        script=_script(subject, trainer, [example.request], ending_in=crash),
        advice="Serve it with a template that writes what the trainer did.",
        changes=() if found.excuse else list(changes.for_prompt(subject, trainer.examples)),
        details={"request": example.request, "trained": trained["text"]},
    )


def _first_difference(served: ServedChat, trained: Trained, trainer: str) -> str:
    if _has_same_text(served, trained):
        at = _common_length(served["ids"], trained["ids"])
        ours, theirs = served["ids"][at : at + 4], trained["ids"][at : at + 4]
        return f"vLLM splits the prompt into the ids {ours} where {trainer} trains on {theirs}"
    at = _common_length(served["text"], trained["text"])
    start = max(at - SHOWN_BEFORE, 0)
    got, wanted = (text[start : at + SHOWN_AFTER] for text in (served["text"], trained["text"]))
    verb = "ends with" if at == len(served["text"]) else "has" if start else "starts with"
    return f"vLLM's prompt {verb} {got!r} where {trainer} trains on {wanted!r}"


def _has_same_text(served: ServedChat, trained: Trained) -> bool:
    text = served["text"]
    return trained["text"].startswith(text) and text.startswith(trained["prompt"] or "")


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, first, second))))


def _stop_fault(subject: Subject, trainer: Trainer, served: ServedChat) -> Fault[None]:
    example = trainer.examples[0]
    ending = example.trained[0]["ending"]
    return Fault(
        CODE,
        (subject.model.source, str(trainer.training), "stop"),
        f"{trainer.name} ends an answer with {repr(ending) if ending else 'nothing'}, and vLLM stops "
        f"only at the ids {served['stops']}. Answers run on until they reach max_tokens.",
        layer="checkpoint",
        name="eos_token_id",
        error=RUNS_ON,
        script=_script(subject, trainer, [example.request], with_prompt=False, with_stop=True),
        advice="Train with a template that ends each answer with a stop token.",
        changes=list(changes.for_stop(subject.model, example.trained[0], served)),
    )


def _script(
    subject: Subject,
    trainer: Trainer,
    requests: list[Json],
    with_prompt: bool = True,
    with_stop: bool = False,
    ending_in: Crash | None = None,
) -> Script:
    script, serving = subject.server.script(), _serving(subject, {})
    template = serving.arguments["template"]
    if changes.is_ours(subject.cell.template):
        script.products[changes.TRAINED] = template
        template = f"(BESIDE / {changes.TRAINED!r}).read_text('utf-8')"
    elif template is not None:
        script.texts["served.jinja"] = template
        template = "(PACKED / 'served.jinja').read_text('utf-8')"
    request = f"{{**request, **{literal(serving.arguments['request'])}}}"
    training = trainer.library.in_script(
        script, trainer.encoding([], ANSWERS[:1]), requests="requests"
    )
    return script.add(
        f"requests = {literal(requests)}",
        f"for request, trained in zip(requests, {training}):",
        f"    served = {script.call(serving, request=request, template=str(template))}",
        "    print('served: ', repr(served['text']), '\\ntrained:', repr(trained['text']))",
        f"    {assertion('is_as_trained(served, trained)', DIFFERS)}" * with_prompt,
        f"    {assertion('stops_as_trained(served, trained)', RUNS_ON)}" * with_stop,
        ending_in=ending_in,
    )


def _applies(subject: Subject) -> bool:
    is_users = subject.is_direct("load") and subject.model.reference is None
    return is_users and subject.model.training is not None


def _inputs(subject: Subject) -> str:
    cell = subject.cell
    served = cell.template and cell.template.variants, cell.request, cell.conversations
    return digest(served, subject.model.training)


STAGE = Stage("training-prompt", run, _applies, is_required=False, inputs=_inputs)
