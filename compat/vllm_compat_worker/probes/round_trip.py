"""Have the release's server read a turn that a script writes in the model's place."""

from __future__ import annotations

import ast
import hashlib
import logging
from pathlib import Path
from typing import Any, cast
from unittest import mock

import vllm

from .. import protocol
from ..crashes import describe
from ..protocol import Json, Reply, Tokens, Written, implements
from ..releases.server_api import MANAGERS, argument_parser, has_second_engine, parser_names
from ..serving.client import read_reply
from ..serving.grammars import within_grammar

PROMPT_END_TOKENS = 400
MAX_MARKER = 48


class LastException(logging.Handler):
    """Keeps the last exception that is logged, since parsers catch theirs and only log them."""

    error: BaseException | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self.error = record.exc_info[1]


@implements(protocol.describe_parsers)
def describe_parsers() -> Json:
    facts: Json = {kind: parser_names(kind) for kind in MANAGERS}
    actions = argument_parser()._option_string_actions if any(facts.values()) else {}
    switch = actions.get("--enable-reasoning")
    # Later releases still take it for a while, and say that it does nothing.
    facts["needs_switch"] = switch is not None and "deprecated" not in switch.help.lower()
    facts["can_be_scripted"] = has_second_engine()
    return facts


@implements(protocol.parser_strings)
def parser_strings() -> list[str]:
    """Return the short strings in the parsers' sources, which include their markers."""
    package = Path(vllm.__file__).parent
    files = [*package.glob("reasoning/*.py"), *package.glob("**/*parser*/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    return sorted({v for v in values if isinstance(v, str) and len(v) <= MAX_MARKER})


@implements(protocol.open_scripted_server)
def open_scripted_server() -> Any:
    from ..serving.server import ScriptedServer

    return ScriptedServer()


@implements(protocol.start_scripted_server)
def start_scripted_server(server: Any, folder: Path, template: str, flags: list[str]) -> None:
    # vLLM remembers a template by its path.
    file = folder / f"served-{hashlib.sha256(template.encode()).hexdigest()[:16]}.jinja"
    file.write_bytes(template.encode())
    server.start(folder, [f"--chat-template={file}", "--max-model-len=65536", *flags])


@implements(protocol.send_turn)
def send_turn(server: Any, request: Json, written: Written, chunk: int | None) -> Reply:
    """Have the model write the turn, and return the reply.

    It is whole without `chunk`, and else streamed with that many tokens at a time, or all for 0.
    """
    from ..serving.core import stop_tokens  # Only releases with V1 can import it.

    seen: Json = {"prompt_end": None, "skips_special_tokens": False, "text": written["text"]}

    def write(asked: Any) -> Tokens:
        end = [int(token) for token in asked.prompt_token_ids[-PROMPT_END_TOKENS:]]
        seen["prompt_end"] = server.tokenizer.decode(end, clean_up_tokenization_spaces=False)
        seen["skips_special_tokens"] = asked.sampling_params.skip_special_tokens
        ending, unended = "", written.copy()
        for stop in (server.tokenizer.decode([token]) for token in stop_tokens(asked)):
            if stop and stop in unended["text"]:  # No grammar has the token that ends the turn.
                unended["text"], ending, _ = unended["text"].partition(stop)
        text = within_grammar(asked.sampling_params, unended, server.parses_reasoning)
        seen["text"] = None if text is None else text + ending
        return _following(server.tokenizer, seen["prompt_end"], seen["text"] or "")

    server.core.write, server.core.chunk, server.core.received = write, chunk or 0, []
    log = LastException()
    with mock.patch.object(logging.getLogger("vllm"), "handlers", [log]):
        reply = server.loop.run_until_complete(
            read_reply(server.client, request, chunk is not None)
        )
    if server.core.failure:
        raise server.core.failure
    return cast(Reply, {**reply, **seen, "logged": log.error and describe(log.error)})


def _following(tokenizer: Any, prompt: str, text: str) -> Tokens:
    """Return the tokens of `text` after `prompt`. Alone, it may get a space ahead of it."""
    before, both, alone = (
        tokenizer.encode(part, add_special_tokens=False) for part in (prompt, prompt + text, text)
    )
    return list(both[len(before) :] if both[: len(before)] == before else alone)
