"""Whether a server renders, stops, and parses as the checkpoint's tokenizer and template call for."""

import json
import re
from collections.abc import Iterator

from vllm_compat.checks.model.answers import Answer, Gap, Held
from vllm_compat.checks.tools import markers, turns
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.servers import RunningServer, Unavailable
from vllm_compat_worker.protocol import Json, Tokens
from .asking import CHAT, COMPLETIONS, CONVERSATIONS, TEXTS, chat, differs
from .checkpoint import Checkpoint

WAYS = {False: "whole", True: "streamed"}
COLOURS = ["mauve", "taupe"]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"type": "string", "enum": COLOURS}},
    "required": ["colour"],
    "additionalProperties": False,
}
SHOWN = 60


def tokens(server: RunningServer, checkpoint: Checkpoint) -> Iterator[Answer]:
    for text in (*TEXTS[:2], CONVERSATIONS[1][-1]["content"]):
        ids = server.ask("/tokenize", prompt=text, add_special_tokens=True)["tokens"]
        meant = checkpoint.readings(text, with_ends=True)
        if checkpoint.model.optional_json("sentence_bert_config.json").get("do_lower_case"):
            meant = checkpoint.readings(text.lower(), with_ends=True) + meant
        if ids not in meant:
            message = f"The server reads {text!r} as {ids}, and the checkpoint as {meant[0]}."
            advice = "See that it serves this checkpoint, without another --tokenizer."
            yield differs("tokenizer", message, server.curl, advice)
            return
    yield Held()


def template(server: RunningServer, checkpoint: Checkpoint) -> Iterator[Answer]:
    if checkpoint.template is None:
        raise Untested("The checkpoint has no chat template.")
    for messages in CONVERSATIONS:
        try:
            text = checkpoint.render({"messages": messages})
        except Crash:
            if messages is CONVERSATIONS[0]:
                raise
            continue  # Some templates take no system message.
        meant, (ids, count) = (
            checkpoint.readings(text, with_ends=False),
            served_ids(server, messages),
        )
        if ids is None:
            yield Gap("Its /tokenize is closed, so only the prompts' lengths were compared.")
        if ids in meant or (ids is None and count in (len(one or ()) for one in meant)):
            continue
        if "strftime_now" in checkpoint.template or checkpoint.model.has("params.json"):
            yield Gap(
                "A prompt differs, as it may: it has the date, or Mistral's library writes it."
            )
            return
        curl, shown = server.curl, ""
        if ids and (served := text_of(server, ids)):
            shown = f" It has {' where the checkpoint has '.join(parting(served, text))}."
        message = (
            f"The server's prompt has {count} tokens, and the checkpoint's {len(meant[0] or ())}"
        )
        message += f", so it renders with another chat template.{shown}"
        yield differs("chat-template", message, curl, "Start it without --chat-template.")
        return
    yield Held()


def served_ids(server: RunningServer, messages: list[Json]) -> tuple[Tokens | None, int]:
    """Return the ids of a conversation, if the server tells them, and their number."""
    try:
        ids = server.ask("/tokenize", messages=messages, add_special_tokens=False)["tokens"]
    except Unavailable:
        raise
    except Untested:
        return None, server.ask(CHAT, messages=messages, max_tokens=1)["usage"]["prompt_tokens"]
    return ids, len(ids)


def text_of(server: RunningServer, ids: Tokens) -> str | None:
    reply = server.send("/detokenize", {"model": server.name, "tokens": ids})["reply"]
    return reply.get("prompt") if isinstance(reply, dict) else None


def parting(first: str, second: str) -> list[str]:
    """Return each text from shortly before the place where the two part."""
    at = max(markers.shared_start(first, second) - 10, 0)
    return [repr(text[at : at + SHOWN]) for text in (first, second)]


def stopping(server: RunningServer, checkpoint: Checkpoint) -> Iterator[Answer]:
    """Have the model write the token that ends its turn, which must end the answer."""
    added, writer = checkpoint.tokenizer["added"], checkpoint.writer(with_tools=False)
    written = writer and writer.write(turns.turn_of(text=turns.ANSWER))
    ending = written["text"].partition(turns.ANSWER)[2] if written else ""
    # Some templates close an answer with one token, and the turn with the next.
    known = [added[marker] for marker in markers.MARKER.findall(ending) if marker in added]
    eos = checkpoint.tokenizer["eos"]
    if not (ends := known[:3] or ([] if eos is None else [eos])):
        raise Untested("The checkpoint names no token that ends an answer.")
    for token in ends:
        asked = {
            "max_tokens": 3,
            "temperature": 0,
            "logprobs": 0,
            "return_tokens_as_token_ids": True,
        }
        reply = server.ask(COMPLETIONS, prompt=TEXTS[0], logit_bias={str(token): 100}, **asked)
        choice = reply["choices"][0]
        if choice["finish_reason"] == "stop":
            yield Held()
            return
        if choice["logprobs"]["tokens"][0] != f"token_id:{token}":
            raise Untested("The server could not be made to write the token that ends an answer.")
    message = f"The answer goes on after token {ends[0]}, with which the checkpoint ends a turn."
    advice = f"Add {ends[0]} to eos_token_id in the generation_config.json that is served."
    yield differs("stop-token", message, server.curl, advice)


def reasoning(server: RunningServer) -> Iterator[Answer]:
    """A plain answer comes back as the answer, and any thinking apart from it."""
    for stream, way in WAYS.items():
        reply = chat(server, stream)
        has_ended = reply["finish_reason"] == "stop"
        if has_ended and reply["reasoning"].strip() and not reply["content"].strip():
            message = f"A {way} answer comes back as reasoning, and `content` is empty."
            advice = (
                "Its --reasoning-parser does not fit; `template --reasoning-parser auto` finds one."
            )
            yield differs("reasoning-parser", message, server.curl, advice)
            return
        leaked = [m for m in markers.MARKER.findall(reply["content"]) if markers.THINKING.search(m)]
        if leaked:
            message = f"In a {way} answer the reasoning comes back in `content`, with {leaked[0]}."
            advice = "Give it the --reasoning-parser that `template --reasoning-parser auto` finds."
            yield differs("reasoning-parser", message, server.curl, advice, "warning")
            return
        if not (has_ended or reply["content"].strip()):
            raise Untested("The model was still thinking at the end of a short answer.")
    yield Held()


def tool_calls(server: RunningServer, checkpoint: Checkpoint) -> Iterator[Answer]:
    """A call that the model writes as its template does comes back as a call."""
    writer, turn = checkpoint.writer(with_tools=True), turns.turn_of(turns.PLAIN_CALL)
    if not (writer and (written := writer.write(turn, writer.modes[-1]))):
        return
    added, text = checkpoint.tokenizer["added"], written["text"].removeprefix(written["thinking"])
    last = markers.last_in(text) or ""
    text = (text.rstrip().removesuffix(last) if markers.is_barred(last) else text).strip()
    request = {**writer.request(turn, writer.modes[-1]), "tool_choice": "auto"}
    request["messages"] = [
        {"role": "user", "content": "Use the tool: what is the weather in Oslo?"}
    ]
    # A model that does not call by itself can be held to the text, unless that has tokens of its own.
    pattern = re.sub(r"[][\\.^$*+?{}()|]", r"\\\g<0>", text).replace("\n", r"\n")
    forced = {"guided_regex": pattern, "structured_outputs": {"regex": pattern}}
    can_be_forced = not any(marker in added for marker in markers.MARKER.findall(text))
    for rules in [{}, forced] if can_be_forced else [{}]:
        for stream, way in WAYS.items():
            reply = chat(server, stream, **request, **rules)
            if _bare(text) in _bare(reply["content"] + reply["reasoning"]) and not reply["calls"]:
                problem = f"comes back as text: {reply['content'][: 2 * SHOWN]!r}"
            elif not reply["calls"]:
                break
            elif (call := reply["calls"][0]["function"])["name"] != turns.PLAIN_CALL["name"]:
                problem = f"has the name {call['name'][:SHOWN]!r}"
            elif reply["finish_reason"] != "length" and not _is_object(call["arguments"]):
                problem = f"has arguments that are no JSON object: {call['arguments'][:SHOWN]!r}"
            else:
                continue
            advice = "Its --tool-call-parser does not fit; `template --tool-parser auto` finds one."
            yield differs("tool-call-parser", f"A {way} tool call {problem}.", server.curl, advice)
            return
        else:
            yield Held()
            return
    yield Gap("The model wrote no tool call in its template's form, whole and streamed.")


def structured_output(server: RunningServer) -> Iterator[Answer]:
    wanted = {"type": "json_schema", "json_schema": {"name": "colour", "schema": SCHEMA}}
    asked = [{"role": "user", "content": "Name a colour, as JSON."}]
    reply = chat(server, messages=asked, response_format=wanted, max_tokens=128)
    answer = "".join(reply["content"].split())
    allowed = [f'{{"colour":"{colour}"}}' for colour in COLOURS]
    if answer in allowed:
        yield Held()
    elif any(text.startswith(answer) for text in allowed):
        yield Gap("The answer ended before its JSON did, or came back as reasoning.")
    else:
        message = f"An answer does not keep to its JSON schema: {reply['content'][:SHOWN]!r}."
        advice = "See that nothing ahead of the server drops response_format."
        yield differs("structured-output", message, server.curl, advice)


def _bare(text: str) -> str:
    """Return the text without white space and markers, of which a server may drop the special ones."""
    return "".join(markers.MARKER.sub("", text).split())


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
