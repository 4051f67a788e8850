"""Find the place in vLLM or transformers that a report's message comes from."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_compat.inputs.history import History
from . import source_messages, source_search, sources
from .reading.tracebacks import Failure
from .source_messages import Statement

LEAST_WORDS = 4
# Of a message that is cut short, this much must be there.
LEAST_WHEN_CUT = 6
MAX_FILES = 6
MAX_PHRASES = 14
MAX_SHORT_VALUE, MAX_VALUE = 60, 600
PROSE = re.compile(r"[a-z]+ [a-z]+ [a-z]+")


@dataclass(frozen=True)
class Origin:
    project: str
    release: str
    path: str
    statement: Statement
    values: dict[str, str]  # By the code of each placeholder, what the report has there.
    words: int  # How many of its fixed words the report has.
    start: int = 0  # Where it begins in the report's message.

    @property
    def place(self) -> str:
        return f"{self.path}:{self.statement.line}"

    @property
    def carries_another(self) -> bool:
        """Whether a placeholder holds a whole message."""
        return any(len(re.findall(r" [a-z]+(?= )", v)) > LEAST_WORDS for v in self.values.values())


def find(project: str, releases: list[str], failure: Failure) -> Origin | None:
    """Return the origin in the first of these releases that has it, trying the frames' files first."""
    assert failure.error is not None
    message = failure.error.message
    framed = [frame.file for frame in reversed(failure.within(project))][:2]
    wrapper = None
    for is_searched in (False, True):
        for release in releases:
            files = _files(project, message, release) if is_searched else framed
            paths = (path for path in files if path in sources.tree(project, release).names)
            found = filter(None, (_in_file(project, message, release, path) for path in paths))
            best = max(found, key=_rank, default=None)
            if best and (is_searched or not best.carries_another):
                return best
            wrapper = wrapper or best
    return wrapper


def _rank(origin: Origin) -> tuple[bool, int]:
    return not origin.carries_another, origin.words


def history_of(origin: Origin, message: str) -> History[Origin]:
    """Return the releases that can give this message in these very words."""

    def look(release: str, path: str) -> Origin | None:
        found = _in_file(origin.project, message, release, path)
        return found if found and found.words >= origin.words else None

    search = functools.partial(_files, origin.project, message)
    return source_search.trace(origin.project, [origin.path], look, search)


@functools.lru_cache(maxsize=16)
def _phrases(message: str) -> tuple[str, ...]:
    """Return the phrases to search for: short ones, since the source breaks its strings anywhere."""
    words = message.split()[:40]
    runs = (" ".join(words[at : at + 3]) for at in range(len(words) - 2))
    plain = [run for run in dict.fromkeys(runs) if re.fullmatch(r"[A-Za-z_ ,.:-]+", run)]
    # Two words alone, such as "must be", stand in too many files.
    names = [word for word in words if re.fullmatch(r"[a-z]+(?:_[a-z]+)+", word)]
    pairs = (" ".join(pair) for pair in itertools.pairwise(words) if "".join(pair).isalpha())
    return tuple((sorted(plain, key=len, reverse=True) or [*names, *pairs])[:MAX_PHRASES])


def _files(project: str, message: str, release: str) -> Sequence[str]:
    return sources.files_with(project, release, *_phrases(message))[:MAX_FILES]


def _in_file(project: str, message: str, release: str, path: str) -> Origin | None:
    data = sources.tree(project, release).read(path)
    if not any(phrase.encode() in data for phrase in _phrases(message)):
        return None
    words, found = set(re.findall(r"\w+", message)), []
    for statement in source_messages.in_file(project, release, path):
        is_likely = words.issuperset(re.findall(r"\w+", " ".join(statement.pieces))[:2])
        if is_likely and (fit := fitted(statement, message)):
            found.append(Origin(project, release, path, statement, *fit))
    # A function may build its message from parts, each of which fits too.
    whole = [one for one in found if one.carries_another]
    functions = {one.statement.function for one in whole}
    kept = whole + [one for one in found if one.statement.function not in functions]
    return max(kept, key=_rank, default=None)


def fitted(statement: Statement, message: str) -> tuple[dict[str, str], int, int] | None:
    """Return the placeholders' values, how many words agree and from where, if it gives the message.

    The report's copy may be cut short, run on into prose, or have lost its quotes to Markdown.
    """
    values, at, count, start = dict[str, str](), 0, 0, 0
    for index, piece in enumerate(statement.pieces):
        words = re.findall(r"\w+", piece)
        if not words:
            if index and index == len(statement.fields):
                values[statement.fields[-1]] = _bare(re.split(r"\.(?: |$)", message[at:])[0])
            elif index and (mark := piece.strip() or piece):
                if (sign := message.find(mark, at + 1, at + MAX_SHORT_VALUE)) > 0:
                    values[statement.fields[index - 1]] = _bare(message[at:sign])
                    at = sign + len(mark)
            continue
        found, taken = next(_occurrences(words, message, at), (None, 0))
        if found is None or found.start() - at > MAX_VALUE:
            is_cut = not PROSE.search(message, at)  # Inside a placeholder's value.
            values |= {statement.fields[index - 1]: _bare(message[at:])} if index else {}
            return (values, count, start) if is_cut and count >= LEAST_WHEN_CUT else None
        if index:
            values[statement.fields[index - 1]] = _bare(message[at : found.start()])
        else:
            start = len(message[: found.start()].rstrip("`'\""))
        at, count = found.end(), count + taken
        if taken < len(words):
            return (values, count, start) if count >= LEAST_WHEN_CUT else None
    # Behind a wrapper's words, a short message may be there by chance.
    least = LEAST_WHEN_CUT if len(message[:start].split()) > LEAST_WORDS else LEAST_WORDS
    return (values, count, start) if count >= least else None


def _occurrences(words: list[str], message: str, at: int) -> Iterator[tuple[re.Match[str], int]]:
    """Yield matches of all the words, or of as many as come before the message ends."""
    for taken in range(min(len(words), len(message) // 2), 0, -1):
        ending = r"(?!\w)" if taken == len(words) else r"\W*\w*\W*$"
        if words[taken - 1] in message:
            pattern = re.compile(r"(?<![A-Za-z])" + r"\W*".join(words[:taken]) + ending)
            if found := pattern.search(message, at):
                yield found, taken


def _bare(value: str) -> str:
    return value.strip(" `'\"().,:;=")
