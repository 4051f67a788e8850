"""The advice that a message gives, or that a like message of the release gives, with its values."""

import json
import re
from collections.abc import Iterable

from vllm_compat.checks.model.stages.rehearsal.memory import LARGER_SHARE
from vllm_compat.inputs import parsers, server_options
from vllm_compat.inputs.server_options import as_flag
from . import source_messages, sources
from .message_origins import Origin
from .sentences import Text, listed, sentence

ADVISING = re.compile(
    r"(?i)\b(?:please|try|consider|you (?:can|must|should|need|may)|use|set|pass|specify"
    r"|upgrade|only enabled|decrease|increase)\b|instead\W*$|requires --"
)
# Addressed to vLLM's developers, or pointing elsewhere.
POINTS_ELSEWHERE = re.compile(r"(?i)\bissue\b|\breport\b|\blogs?\b|\babove\b|stack trace")
WRITTEN = re.compile(r"""--[a-z][\w.-]*\w(?:=[\w.]*\w| [\w.-]+(?=[`'"]))?""")
FILLERS = {"the", "this", "that", "doe", "not", "for", "model", "support", "supported", "only"}
LEAST_TELLING = 2
# For the flags that messages name without a value.
VALUES = {
    "--chat-template": "FILE",
    parsers.FLAGS["tool"]: "NAME",
    "--allowed-local-media-path": "FOLDER",
}
VALUES["--gpu-memory-utilization"] = str(LARGER_SHARE)


def wording(origin: Origin) -> str:
    """Return the message in the source's own words. A value is a stranger's, unless it has that too."""
    source = sources.text(origin.project, origin.release, origin.path)
    values = (origin.values.get(code, "") for code in origin.statement.fields)
    kept = [value if value and value in source else "..." for value in values]
    pairs = zip(origin.statement.pieces, [*kept, ""], strict=True)
    return " ".join("".join(piece + value for piece, value in pairs).split())


def of(origin: Origin, vllm: str, later: Iterable[Origin] = ()) -> list[Text]:
    """Return the advice for the release `vllm`. `later` has the message in later releases."""
    whole = wording(origin)
    parts = re.split(r"(?<=[a-z\d`)'.])[.!] +", whole)
    advice = [part for part in parts if ADVISING.search(part) and not POINTS_ELSEWHERE.search(part)]
    said = " ".join(advice)
    flags = WRITTEN.findall(said)
    if origin.project in ("vllm", "transformers"):
        flags = flags or _spelt_out(said, vllm) or _compared(origin, said)
    if not (flags or advice) and origin.project == "vllm":
        if blamed := _spelt_out(whole.partition("caused by")[2], vllm):
            return [sentence("change-blamed", flag=blamed[0])]
        flags = WRITTEN.findall(whole.partition(" without ")[2]) or _of_like_message(origin, whole)
        added = (
            flag for other in later for flag in WRITTEN.findall(" ".join(other.statement.pieces))
        )
        flags = flags or [flag for flag in added if server_options.has(vllm, flag)][:1]
    if not flags:
        return [sentence("do-as-asked", advice=part.rstrip(".")) for part in advice[-1:]]
    flags = list(dict.fromkeys(flags))[:2]
    found = [sentence("start-with", flags=listed(f"`{_valued(flag, origin)}`" for flag in flags))]
    if parsers.FLAGS["tool"] in flags:
        found.append(sentence("find-parser", release=vllm))
    return found + [sentence("use-completions")] * (flags[0] == "--chat-template")


def _spelt_out(text: str, vllm: str) -> list[str]:
    """Return the longest flag whose words stand in the text, as in "the chat template"."""
    words = re.findall(r"[a-z]+", text.lower())
    runs = (words[at : at + size] for size in (4, 3, 2) for at in range(len(words) - size + 1))
    return [flag for run in runs if server_options.has(vllm, flag := "--" + "-".join(run))][:1]


def _compared(origin: Origin, advice: str) -> list[str]:
    """Return the option that the condition compares, with the value that the advice names."""
    condition = " ".join(origin.statement.conditions[-1:])
    source = sources.text(origin.project, origin.release, origin.path)
    values = [w for w in re.findall(r"\w+", advice) if f'"{w}"' in source and w not in condition]
    names = re.findall(r"(\w+) == ", condition) if origin.project == "vllm" else []
    flags = [flag for flag in map(as_flag, names) if server_options.has(origin.release, flag)]
    return [f"{flag} {value}" for flag in flags for value in values][:1]


def _of_like_message(origin: Origin, message: str) -> list[str]:
    """Return the flag that the release names where it refuses the same thing in another place."""
    words = _telling(message)
    if len(words) < LEAST_TELLING:
        return []
    for path in sources.files_with("vllm", origin.release, "`--"):
        text = sources.text("vllm", origin.release, path).lower()
        if "/entrypoints/" in path and all(word in text for word in words):
            for other in source_messages.in_file("vllm", origin.release, path):
                said = " ".join(other.pieces)
                if other.conditions and not other.is_warning and words <= _telling(said):
                    if flags := WRITTEN.findall(said):
                        return flags[:1]
    return []


def _telling(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[a-z]{3,}", text.lower())} - FILLERS


def _valued(flag: str, origin: Origin) -> str:
    """Return the flag with a value: the message's own, one past a limit that it gives, or a blank."""
    if flag in VALUES:
        return f"{flag} {VALUES[flag]}"
    limit, *kind = sorted(origin.values.values(), key=lambda text: not text.isdigit()) or [""]
    if not ("limit" in flag and limit.isdecimal() and kind and kind[0].isidentifier()):
        return flag
    takes_pairs = "nullable_kvs" in sources.text("vllm", origin.release, "vllm/engine/arg_utils.py")
    more = int(limit) + 1
    return f"{flag} {kind[0]}={more}" if takes_pairs else f"{flag} '{json.dumps({kind[0]: more})}'"
