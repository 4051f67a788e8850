"""Templates and request fields under which the served prompt may be the trained one."""

import json
from collections.abc import Iterator

from vllm_compat.checks.change import Change
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.templates import Template, template_of
from vllm_compat_worker.protocol import ServedChat, Trained
from ...stage import Subject
from .examples import ANSWERS, FOLLOW_UP, OURS, QUESTION, REPLY, SYSTEM, Example

# What a fix calls the template that it writes.
TRAINED = "trained.jinja"
WITH_SYSTEM_PROMPT = """\
{{%- if messages[0].role != "system" -%}}
{{%- set messages = [{{"role": "system", "content": {system}}}] + messages -%}}
{{%- endif -%}}
"""
FROM_EXAMPLES = """\
{{%- if messages[0].role != "system" -%}}{{{{ {start} }}}}{{%- endif -%}}
{{%- for message in messages -%}}
  {{%- if message.role == "system" and loop.first -%}}
    {{{{ {before_system} + message.content + {after_system} }}}}
  {{%- elif message.role == "user" -%}}
    {{{{ message.content + ({before_answer} if loop.last else {after_question}) }}}}
  {{%- elif message.role == "assistant" and not message.tool_calls -%}}
    {{{{ message.content + ({ending} if loop.last else {after_reply}) }}}}
  {{%- else -%}}
    {{{{ raise_exception("This template has only a system prompt, questions and answers.") }}}}
  {{%- endif -%}}
{{%- endfor -%}}
"""


def is_ours(template: Template | None) -> bool:
    return template is not None and template.source == TRAINED


def for_prompt(subject: Subject, examples: list[Example]) -> Iterator[Change]:
    """Yield changes, those that keep most of the served template first."""
    given = subject.cell.template
    if is_ours(given):
        return
    text = (given or template_of(subject.model)).variants.get("default", "")
    if given:
        yield Change("Serve it with its own template.", cell={"template": None})
    if "enable_thinking" in text:
        for is_on in (False, True):
            yield Change(request={"chat_template_kwargs": {"enable_thinking": is_on}})
    trained = {example.name: example.trained[0] for example in examples}
    single, with_system, several = (trained.get(name) for name in list(OURS)[:3])
    assert single is not None
    start, _, rest = (single["prompt"] or single["text"]).partition(QUESTION)
    before_system, after_system = start, "\n\n"
    if with_system and SYSTEM in with_system["text"]:
        before_system = with_system["text"].partition(SYSTEM)[0]
        after_system = _between(with_system["text"], SYSTEM, QUESTION)
    system = start.removeprefix(before_system).removesuffix(after_system)
    if text and system and start == before_system + system + after_system:
        summary = f"which is the served one with the trainer's system prompt, {system[:80]!r}"
        yield _with_template(WITH_SYSTEM_PROMPT.format(system=_quoted(system)) + text, summary)
    if several:
        parts = {
            "start": start,
            "before_system": before_system,
            "after_system": after_system,
            # Unless the trainer sets the prompt apart, its last space is the answer's first.
            "before_answer": rest
            if single["prompt"]
            else rest.partition(ANSWERS[0])[0].rstrip(" "),
            "after_question": _between(several["text"], QUESTION, REPLY),
            "after_reply": _between(several["text"], REPLY, FOLLOW_UP),
            "ending": single["ending"],
        }
        written = FROM_EXAMPLES.format(**{name: _quoted(part) for name, part in parts.items()})
        yield _with_template(written, "which writes what the trainer did, and has no tools")


def for_stop(model: Model, trained: Trained, served: ServedChat) -> Iterator[Change]:
    if (token := trained["ending_token"]) is not None and token < served["size"]:
        name, stops = "generation_config.json", [*served["stops"], token]
        edited = {name: {**model.optional_json(name), "eos_token_id": stops}}
        yield Change(f'Set "eos_token_id": {stops} in {name}.', files=edited)
    elif trained["ending"].strip():
        yield Change(request={"stop": [trained["ending"].strip()]})


def _with_template(text: str, description: str) -> Change:
    summary = f"Serve it with {TRAINED}, {description}. That file lies beside the script."
    return Change(summary, cell={"template": Template(TRAINED, {"default": text})})


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
