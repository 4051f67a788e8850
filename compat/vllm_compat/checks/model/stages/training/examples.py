"""Conversations, and what a model's trainer makes of them."""

import dataclasses
from dataclasses import dataclass

from vllm_compat.checks.attempt import Attempt
from vllm_compat.core.errors import Untested
from vllm_compat.core.files import digest
from vllm_compat.inputs.trainers import LLAMAFACTORY, SWIFT, TRL, Training
from vllm_compat_worker import protocol
from vllm_compat_worker.protocol import Call, Json, Trained
from ...libraries import find_library
from ...miniature.reference import stated_writer
from ...stage import Subject

MODULES = {
    LLAMAFACTORY: ["llamafactory.data.template"],
    SWIFT: ["swift.llm", "swift.template"],
    TRL: ["trl.trainer.sft_trainer"],
}
SYSTEM, QUESTION, REPLY, FOLLOW_UP = "Be brief today.", "Who hunts mice?", "Owls do.", "And when?"
ANSWERS = ["Mostly overnight.", "<think>\nThey see well.\n</think>\n\nMostly overnight."]
TOOL = {
    "name": "find_bird",
    "description": "Look a bird up.",
    "parameters": {"type": "object", "properties": {"name": {"type": "string"}}},
}


def _turns(*contents: str) -> list[Json]:
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]


OURS: dict[str, Json] = {
    "a single question": {"messages": _turns(QUESTION)},
    "a system prompt": {"messages": [{"role": "system", "content": SYSTEM}, *_turns(QUESTION)]},
    "several turns": {"messages": _turns(QUESTION, REPLY, FOLLOW_UP)},
    "tools": {"messages": _turns(QUESTION), "tools": [{"type": "function", "function": TOOL}]},
}


@dataclass(frozen=True)
class Example:
    name: str
    request: Json
    # With a plain answer, and with one that reasons first.
    trained: tuple[Trained, Trained | None]

    @property
    def is_users(self) -> bool:
        return self.name not in OURS


class Trainer:
    """Installs the trainer, and has it encode the examples. Raises `Untested` if it cannot."""

    def __init__(self, subject: Subject, training: Training) -> None:
        self._server, self.training = subject.server, training
        server, name = subject.server, training.trainer
        if server.author.has_own_code and not server.trust:
            raise Untested("Its trainer would run its own code, which needs --trust-remote-code.")
        writer = stated_writer(subject.model)
        self.library = find_library(subject, name, MODULES[name], training.version, writer)
        users, self.passed_over = _users_requests(subject.cell.conversations)
        key = "trained", server.author.fingerprint, digest(training, users)
        self.training, self.examples = subject.workspace.remembered(key, lambda: self._ask(users))
        named = self.training.template
        self.name = self.library.name + (f" with the template {named}" if named else "")

    def encoding(self, requests: list[Json], answers: list[str]) -> Call[list[Trained | None]]:
        terms = self._server.saved, self._server.trust, dataclasses.asdict(self.training)
        return protocol.encode_as_trained(*terms, requests, answers)

    def _ask(self, users: dict[str, Json]) -> tuple[Training, list[Example]]:
        requests = {**OURS, **users}
        with Attempt() as attempt:
            if self.training.trainer == LLAMAFACTORY and not self.training.template:
                self.training = dataclasses.replace(self.training, template=self._marked_template())
            found = self.library.call(self.encoding(list(requests.values()), ANSWERS))
        if attempt.crash:
            raise Untested(f"{self.library.name} does not encode a conversation ({attempt.crash}).")
        each = zip(requests.items(), found[::2], found[1::2], strict=True)
        return self.training, [Example(*named, (a, b)) for named, a, b in each if a]

    def _marked_template(self) -> str | None:
        """Return the template that the files show. Without one, LLaMA-Factory reads the tokenizer's."""
        finding = protocol.find_llamafactory_template(self._server.saved, self._server.trust)
        if (name := self.library.call(finding)) or self.training.is_stated:
            return name
        raise Untested(
            "LLaMA-Factory trained it, and does not record its template; name that with "
            "--trained-with llamafactory:TEMPLATE."
        )


def _users_requests(conversations: list[Json]) -> tuple[dict[str, Json], int]:
    """Return one of each shape of the user's conversations, up to its last question.

    The number is that of the conversations whose shape is not among them. Every trainer spells
    tool calls and images in a way of its own, so only turns of plain text are given to one.
    """
    shapes: dict[object, tuple[str, Json]] = {}
    passed_over = 0
    for number, conversation in enumerate(conversations, 1):
        messages = list(conversation["messages"])
        while messages and messages[-1].get("role") == "assistant":
            messages.pop()
        roles = [message.get("role") for message in messages]
        turns = roles[roles[:1] == ["system"] :]
        is_plain = all(isinstance(m.get("content"), str) and len(m) == 2 for m in messages)
        alternates = turns == ["user", "assistant"] * (len(turns) // 2) + ["user"]
        shape = len(turns) < len(roles), min(len(turns), 3), bool(conversation.get("tools"))
        if is_plain and alternates:
            request = {**conversation, "messages": messages, "add_generation_prompt": True}
            shapes.setdefault(shape, (f"your conversation {number}", request))
        else:
            passed_over += 1
    return dict(shapes.values()), passed_over
