"""Make the changes in the user's text, and hand them back as a diff.

How a word must be quoted depends on all that encloses it. So each way is tried, and the one counts
after which the file reads as the rewritten command.
"""

import contextlib
import dataclasses
import difflib
import itertools
import json
import re
import shlex
from collections.abc import Callable, Iterator

from vllm_compat.core.errors import UsageError
from vllm_compat.core.secrets import HIDDEN, LOGIN, NAMED_SECRET, scrub_stranger, without_tokens
from vllm_compat.inputs.deployments.launches import IMAGE
from vllm_compat.inputs.deployments.options import Option
from vllm_compat.inputs.deployments.reading import Deployment, deployments_in
from vllm_compat.inputs.deployments.words import UNKNOWN, Source, Word
from vllm_compat_worker.protocol import SERVE
from . import rewriting
from .faults import Change
from .review import Review

Quote = Callable[[str], str]
QUOTES: tuple[Quote, ...] = (
    shlex.quote,
    json.dumps,
    lambda text: json.dumps(shlex.quote(text))[1:-1],
    lambda text: shlex.quote(text).replace("'", "''"),
    lambda text: shlex.quote(text).replace("'", "'\\''"),
)
# None stands for a line of its own, which begins as the last one does.
SEPARATORS = (" ", ", ", None)
GONE = "\0"
# What is left of a line that held nothing but the word.
EMPTIED = re.compile(rf"(?m)^[ \t,-]*{GONE}[{GONE} \t,]*(\\?)[ \t]*(?:#.*)?(?:\n|\Z)")
SHORTEST_SECRET = 4


@dataclasses.dataclass
class Edit:
    word: Word
    texts: list[str]  # What takes its place, or follows it.
    is_addition: bool = False
    is_verbatim: bool = False


def diff_of(review: Review) -> str | None:
    """Return the changes as a diff of the user's files, or None if they cannot be placed there."""
    deployment = review.deployment
    edits = list(_edits(deployment, review.changes))
    if any(remedy.entry == SERVE for remedy in review.remedies):
        edits += _for_serve(deployment)
    sources = list(dict.fromkeys(edit.word.source for edit in edits))
    for quote, separator in itertools.product(QUOTES, SEPARATORS):
        texts = {
            s: _edited(s, [e for e in edits if e.word.source is s], quote, separator)
            for s in sources
        }
        if texts and _reads_as(deployment, texts, review.rewritten):
            return "".join(_diff(deployment, source, text) for source, text in texts.items())
    return None


def _edits(deployment: Deployment, changes: list[Change]) -> Iterator[Edit]:
    launch = deployment.launch
    gone = [word for c in changes if c.old and not c.new for word in c.old.words]
    yield from (Edit(word, []) for word in gone)
    last = next((word for word in reversed(launch.words) if word not in gone), launch.head[-1])
    for change in changes:
        old, new = change.old, change.new
        if old and new and old.setting:
            yield Edit(old.words[0], [new.flag[2:]], is_verbatim=True)
            if new.setting != old.setting:
                yield Edit(
                    old.words[1], [json.dumps(json.loads(new.setting or ""))], is_verbatim=True
                )
        elif old and new:
            yield from _replacing(old, new)
        elif new:
            yield Edit(last, new.typed, is_addition=True)


def _replacing(old: Option, new: Option) -> Iterator[Edit]:
    first = old.words[0]
    if new.flag != old.flag:
        yield Edit(first.part(0, len(old.flag)), [new.flag], is_verbatim=True)
    if new.values == old.values:
        return
    if not old.values:
        yield Edit(first, list(new.values), is_addition=True)
    elif old.is_joined:
        yield Edit(first, new.typed)
    else:
        yield Edit(old.words[1], list(new.values))
        yield from (Edit(word, []) for word in old.words[2:])


def _for_serve(deployment: Deployment) -> Iterator[Edit]:
    launch, model = deployment.launch, deployment.last("--model")
    if len(launch.head) == 3 and launch.entry != SERVE:
        python, switch, module = launch.head
        yield Edit(python.part(python.text.rfind("/") + 1), ["vllm"], is_verbatim=True)
        yield Edit(switch, [])
        yield Edit(module.part(0), ["serve"], is_verbatim=True)
    if model is None or model.setting:
        return
    if model.words[0] is not launch.words[0]:
        if launch.entry != IMAGE and model.is_known:
            yield from (Edit(word, []) for word in model.words)
            yield Edit(launch.head[-1], list(model.values), is_addition=True)
    elif model.is_joined:
        yield Edit(model.words[0].part(0, len("--model=")), [""], is_verbatim=True)
    else:
        yield Edit(model.words[0], [])


def _edited(source: Source, edits: list[Edit], quote: Quote, separator: str | None) -> str:
    text = source.text
    for edit in sorted(
        edits, key=lambda e: (e.word.extent[e.is_addition], e.is_addition), reverse=True
    ):
        start, end = edit.word.extent
        between = separator or "\n" + source.text[source.text.rfind("\n", 0, start) + 1 : start]
        words = edit.texts if edit.is_verbatim else list(map(quote, edit.texts))
        if edit.is_addition:
            text = text[:end] + "".join(between + word for word in words) + text[end:]
        elif words:
            text = text[:start] + between.join(words) + text[end:]
        else:
            end = start + len(text[start:end].rstrip())
            text = text[:start] + GONE + text[end:]
    return _tidied(text)


def _tidied(text: str) -> str:
    text = re.sub(rf"{GONE}:\s*{GONE}", GONE, text)
    for found in reversed(list(EMPTIED.finditer(text))):
        found = EMPTIED.match(text, found.start()) or found
        before, after = text[: found.start()], text[found.end() :]
        if not found[1]:  # The line before is now the command's last.
            before = re.sub(r"[ \t]*\\\n\Z", "\n", before)
            before = re.sub(r",\n\Z", "\n", before) if after.lstrip().startswith("]") else before
        text = before + after
    text = re.sub(rf",\s*{GONE}(?=[\s,\]])", "", text)
    return re.sub(rf"{GONE}, *|(?<=\S)[ \t]*{GONE}|{GONE}[ \t]*", "", text)


def _reads_as(deployment: Deployment, texts: dict[Source, str], rewritten: list[Option]) -> bool:
    def essence(read: Deployment, options: list[Option]) -> list[list[str]]:
        typed = (option.typed for option in rewriting.for_entry(options, SERVE))
        return sorted([read.shown(word)] for words in typed for word in words)

    edited = {source.name: text for source, text in texts.items()}
    original = deployment.source
    source = dataclasses.replace(
        original, text=edited.get(original.name, original.text), unknowns=[], edited=edited
    )
    with contextlib.suppress(UsageError, IndexError):
        again = deployments_in(source, deployment.given)[deployment.number]
        return essence(again, list(again.options)) == essence(deployment, rewritten)
    return False


def _diff(deployment: Deployment, source: Source, text: str) -> str:
    """Return a diff without lines of context, which could hold secrets that we do not recognize."""
    secrets = sorted(deployment.secrets, key=len, reverse=True)

    def shown(line: str) -> str:
        for secret in secrets:
            if len(secret) >= SHORTEST_SECRET and not UNKNOWN.search(secret):
                line = line.replace(secret, HIDDEN)
        line = NAMED_SECRET.sub(lambda m: m[0] if "$" in m[0] else scrub_stranger(m[0]), line)
        line = without_tokens(LOGIN.sub(f"{HIDDEN}@", line))
        if line.endswith("\n"):
            return line[:-1] + source.line_ending
        return f"{line}\n\\ No newline at end of file\n"

    old, new = (re.findall(r".*\n|.+", whole) for whole in (source.text, text))
    lines = list(difflib.unified_diff(old, new, source.name, source.name, n=0))
    return "".join(
        lines[:2] + [line if line.startswith("@@") else shown(line) for line in lines[2:]]
    )
