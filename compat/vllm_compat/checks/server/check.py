"""A running server answers as its checkpoint's files call for, and as another server does."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from vllm_compat.checks import blame
from vllm_compat.checks.base import Check, Code
from vllm_compat.checks.context import Context
from vllm_compat.checks.fault import Fault
from vllm_compat.checks.model.answers import Answer, Gap, Held
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.core.results import Outcome
from vllm_compat.inputs.servers import RunningServer
from vllm_compat.matrix.axes import Axes
from vllm_compat.matrix.cells import Cell, Needs
from vllm_compat_worker.protocol import Json
from . import answering, asking, comparing, computing
from .checkpoint import Checkpoint

Questions = dict[str, Callable[[], Iterable[Answer]]]


class ServerCheck(Check):
    name = "server"
    needs = Needs.SERVER
    codes = (
        Code("server.differs", "a running server differs from its checkpoint, or from another"),
    )

    def cells(self, axes: Axes) -> Iterator[Cell]:
        return iter(())  # A matrix names no server. The `server` command makes the one cell.

    def run(self, cell: Cell, context: Context) -> Outcome:
        assert cell.server is not None
        server, outcome = cell.server, Outcome("pass", "It answers as it should.")
        with contextlib.ExitStack() as stack:
            checkpoint = Checkpoint(cell.model, context) if cell.model else None
            if checkpoint:
                stack.callback(checkpoint.worker.close)
            else:
                root = next((entry.get("root") for entry in server.models), None)
                outcome.add_gap("files", f"Name its checkpoint with --model; it serves {root}.")
            for name, question in _questions(cell, server, checkpoint).items():
                # The later questions would only repeat that, and send ids that it may not have.
                if not any(finding.name == "tokenizer" for finding in outcome.findings):
                    _ask(name, question, outcome)
        stop = server.obstacle or (cell.against and cell.against.obstacle)
        compared = not cell.against or "against-numbers" in outcome.covered
        if outcome.status == "pass" and (stop or not (outcome.covered and compared)):
            outcome.status, outcome.reason = "untested", stop or outcome.not_covered[-1]["reason"]
        outcome.details |= {"served": [entry["id"] for entry in server.models], "sent": server.sent}
        return outcome


def _questions(cell: Cell, server: RunningServer, checkpoint: Checkpoint | None) -> Questions:
    """Return the questions that apply, in order, by the name under which they are covered."""
    kind = cell.model.kind if cell.model else _kind_of(server)
    other, bind = cell.against, functools.partial
    found: Questions = {}
    if checkpoint:
        found["tokens"] = bind(answering.tokens, server, checkpoint)
    if checkpoint and kind == "generate":
        found["chat-template"] = bind(answering.template, server, checkpoint)
        found["stopping"] = bind(answering.stopping, server, checkpoint)
        found["tool-calls"] = bind(answering.tool_calls, server, checkpoint)
    if kind == "generate":
        found["reasoning"] = bind(answering.reasoning, server)
        found["structured-output"] = bind(answering.structured_output, server)
        found["adapters"] = bind(computing.adapters, server, checkpoint)
    if checkpoint and kind == "embed":
        found["embedding-size"] = bind(computing.embedding_size, server, checkpoint)
    if checkpoint and kind in asking.TOLERANCE:
        found["arithmetic"] = bind(computing.arithmetic, server, checkpoint)
    if other and kind == "generate":
        found["against-prompts"] = bind(comparing.prompts, server, other)
    if cell.requests:
        found["your-requests"] = bind(comparing.requests, server, other, cell.requests)
    if other:
        found["against-numbers"] = bind(comparing.arithmetic, server, other, kind)
    return found


def _kind_of(server: RunningServer) -> str:
    """Return what the server does, by the first route that answers."""
    tries: dict[str, tuple[str, Json]] = {
        "generate": (asking.CHAT, {"messages": asking.CONVERSATIONS[0], "max_tokens": 1}),
        "embed": ("/v1/embeddings", {"input": "Hello"}),
        "classify": ("/v1/rerank", {"query": "Hello", "documents": ["Hello"]}),
    }
    for kind, (route, body) in tries.items():
        if not server.send(route, {"model": server.name, **body})["error"]:
            return kind
    return "generate"


def _ask(name: str, question: Callable[[], Iterable[Answer]], outcome: Outcome) -> None:
    """Add a question's answers to the outcome. Whatever cuts it short is a gap."""
    try:
        for answer in question():
            if isinstance(answer, Fault):
                finding = answer.report(outcome)
                finding.file, finding.line = (
                    finding.details.pop(k, None) for k in ("file", "line")
                )
            elif isinstance(answer, Gap):
                outcome.add_gap(name, answer.reason)
            elif isinstance(answer, Held):
                outcome.covered.append(name)
                outcome.details.setdefault("notes", []).extend(filter(None, [answer.sentence]))
    except Untested as stop:
        outcome.add_gap(name, str(stop))
    except Crash as crash:
        blame.rule_out_own_trouble(crash)
        outcome.add_gap(name, f"transformers cannot give the right answer ({crash}).")
    except (LookupError, TypeError, AttributeError) as error:
        outcome.add_gap(name, f"A reply is not in the form that vLLM's have ({error!r}).")
