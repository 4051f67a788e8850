"""Hold the server's reading of a text against that of the checkpoint's author."""

import difflib
import enum
import functools
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from packaging.version import Version

from vllm_compat.checks.attempt import NO_ANSWER, Attempt
from vllm_compat.checks.script import Script, assertion, literal
from vllm_compat.checks.shrinking import shrink
from vllm_compat.core.errors import HarnessError, Killed, Untested
from vllm_compat.runtime.workers import Worker
from vllm_compat_worker import protocol
from vllm_compat_worker.comparing import differing_part
from vllm_compat_worker.protocol import HANDLER, Call, Reading
from ...miniature import reference
from ...miniature.scripts import overlay_line
from ...serving import Server
from .samples import smaller_texts

T = TypeVar("T")
DIFFERS = "AssertionError: vLLM and the saved tokenizer disagree"
TOKENIZER_FILE = "tokenizer.json"
MAX_SHRINKING_TRIES = 200
# As it is in a text, in a vocabulary of bytes, and in SentencePiece's.
WHITE_SPACE = " \t\r\n" + "ĠĉčĊ" + "▁"
# The last transformers that takes tokenizer.json as it is, and reads SentencePiece models itself.
# Later ones always save that file, and their version.
LAST_PLAIN_READER = Version("4.57.1")
# Earlier ones need a build of tokenizers that is not published for today's Pythons.
FIRST_INSTALLABLE = Version("4.34.0")


class Weight(enum.IntEnum):
    """How much a difference matters."""

    NONE = 0
    # The same text, with a few of its tokens split otherwise.
    SLIGHT = 1
    # The same text and words, with the white space between them grouped otherwise.
    WHITE_SPACE = 2
    SERIOUS = 3


@dataclass(frozen=True)
class Author:
    """A tokenizer that the checkpoint's author may have had: a file, or their transformers."""

    name: str
    reading: Callable[[list[str]], Call[list[Reading]]]
    # The worker with that transformers. A file is read in the server's own process.
    worker: Worker | None = None


@dataclass(frozen=True)
class Comparison:
    """One text, as it is served and as one author reads it."""

    # Models bear an odd split here and there. A rebuilt tokenizer splits a whole kind of text anew.
    SERIOUS_SHARE: ClassVar[float] = 0.05

    text: str
    served: Reading
    author: Author
    meant: Reading
    # Whether every token of it matters.
    is_strict: bool

    @property
    def part(self) -> str | None:
        return differing_part(self.served, self.meant)

    @property
    def loses_words(self) -> bool:
        return not _has_same_words(self.served, self.meant)

    @property
    def weight(self) -> Weight:
        if self.part != "ids":
            return Weight.SERIOUS if self.part else Weight.NONE
        texts = {_composed(reading["text"]).strip() for reading in (self.served, self.meant)}
        is_rewritten = self.served["text"] and self.meant["text"] and len(texts) > 1
        ours, theirs = Counter(self.served["pieces"]), Counter(self.meant["pieces"])
        missing, allowed = theirs - ours, self.SERIOUS_SHARE * theirs.total()
        visible = sum(count for piece, count in missing.items() if piece.strip(WHITE_SPACE))
        # With no piece missing, there are further ones, or the same ones under other ids.
        if self.is_strict or is_rewritten or not missing or visible >= allowed:
            return Weight.SERIOUS
        return Weight.WHITE_SPACE if missing.total() >= allowed else Weight.SLIGHT

    @property
    def is_finding(self) -> bool:
        return self.weight >= Weight.WHITE_SPACE

    @property
    def first_differing_pieces(self) -> tuple[list[str], list[str]]:
        ours, theirs = self.served["pieces"], self.meant["pieces"]
        steps = difflib.SequenceMatcher(None, ours, theirs).get_opcodes()
        _, start, end, first, last = next((s for s in steps if s[0] != "equal"), steps[0])
        return ours[start : end + 1], theirs[first : last + 1]


class Comparer:
    def __init__(self, server: Server) -> None:
        self._server, self._writes_text = server, server.model.kind == "generate"
        self.saved = server.call(protocol.describe_saved_tokenizer(server.saved))
        self._files = [
            Author(name, functools.partial(protocol.read_with_file, server.saved, name))
            for name in self.saved["files"]
        ]
        self.writers_asked: list[Author] = []

    def compare(self, texts: list[str], is_strict: bool = False) -> list[Comparison]:
        """Return each text's comparison with the author nearest to the server.

        The files come first. Their transformers has to be installed, and is asked only where it
        may decide: where the files do not say all, or where it may explain a difference.
        """
        if not texts:
            return []
        served = self._server.call(protocol.read_as_served(HANDLER, texts, self._writes_text))

        def with_each(authors: list[Author]) -> list[list[Comparison]]:
            read = [(author, self.call(author, author.reading(texts))) for author in authors]
            return [
                [Comparison(text, served[n], who, meant[n], is_strict) for who, meant in read]
                for n, text in enumerate(texts)
            ]

        of_files = with_each(self._files)
        nearest = [_nearest(some) for some in of_files if some]
        # No transformers that the author used can have lost words that tokenizer.json keeps.
        is_lost = any(one.loses_words and one.author.name == TOKENIZER_FILE for one in nearest)
        is_settled = not (self.saved["disputes_ends"] or any(one.is_finding for one in nearest))
        if nearest and (is_settled or (is_lost and not is_strict)):
            return nearest
        both = zip(of_files, with_each(self._writers), strict=True)
        return [_nearest(self._counting(files, writers)) for files, writers in both]

    def shrunk(self, failing: Comparison) -> Comparison:
        def same_fault(text: str) -> Comparison | None:
            (found,) = self.compare([text], failing.is_strict)
            is_alike = (found.part, found.loses_words) == (failing.part, failing.loses_words)
            return found if is_alike and found.weight == failing.weight else None

        return shrink(failing.text, failing, smaller_texts, same_fault, MAX_SHRINKING_TRIES)[1]

    def call(self, author: Author, call: Call[T]) -> T:
        if author.worker is None:
            return self._server.call(call)
        seconds = self._server.workspace.settings.timeout
        with author.worker.shared_job(seconds, "tokens", uses_vllm=False) as job:
            return job.call(call)

    def script(self, author: Author, texts: list[str]) -> Script:
        """Return a script that fails if the server and this author read one of the texts differently."""
        script, overlay = self._server.script(), author.worker and author.worker.overlay
        reading = protocol.read_as_served(HANDLER, [], self._writes_text)
        serving = script.call(reading, texts="texts")
        meaning = script.call(author.reading([]), via="newer" if overlay else "", texts="texts")
        return script.add(
            overlay_line(overlay) if overlay else "",
            f"texts = {literal(texts)}",
            f"for served, meant in zip({serving}, {meaning}):",
            "    if part := differing_part(served, meant):",
            "        print('vLLM:', served, '\\nas saved:', meant)",
            f"    {assertion('not part', DIFFERS)}",
        )

    def _counting(self, files: list[Comparison], writers: list[Comparison]) -> list[Comparison]:
        """Return the comparisons of one text whose authors may be the real one, the likeliest first."""
        writers = [w for w in writers if not files or _has_same_words(w.meant, files[0].meant)]
        return (writers or files) if self.saved["disputes_ends"] else [*files, *writers]

    @functools.cached_property
    def _writers(self) -> list[Author]:
        """The tokenizers that the checkpoint's transformers makes of its files. Raises `Untested`."""
        server, has_file = self._server, TOKENIZER_FILE in self.saved["files"]
        version = max(reference.stated_writer(server.model) or LAST_PLAIN_READER, FIRST_INSTALLABLE)
        version = version if has_file else min(version, LAST_PLAIN_READER)
        unknown = f"Its tokens depend on transformers {version}, which could not be asked"
        try:  # It runs without torch, and so may have an older numpy than torch's.
            worker = reference.writers_worker(server.workspace.worker, version, "numpy")
        except Killed:
            raise
        except HarnessError as error:
            raise Untested(f"{unknown}. {error}", NO_ANSWER) from None
        for is_fast in [True] if has_file else [False, True]:
            terms = server.saved, server.trust, is_fast
            reading = functools.partial(protocol.read_with_transformers, *terms)
            writer = Author(f"transformers {version}", reading, worker)
            with Attempt() as attempt:
                self.call(writer, reading([]))
                self.writers_asked.append(writer)
        # One that refuses these files was not used with them, so tokenizer.json stands alone.
        crash = attempt.crash
        is_refusal = crash and any(frame.function == "from_pretrained" for frame in crash.frames)
        if not (self.writers_asked or (has_file and is_refusal)):
            raise Untested(f"{unknown} ({crash}).")
        return self.writers_asked


def _nearest(comparisons: list[Comparison]) -> Comparison:
    return min(comparisons, key=lambda one: one.weight)


def _has_same_words(first: Reading, second: Reading) -> bool:
    texts = [reading["text"] for reading in (first, second)]
    return None in texts or len({tuple(_composed(text).casefold().split()) for text in texts}) == 1


def _composed(text: str | None) -> str:
    """Return the text with each accent joined to its letter, which Unicode counts as the same."""
    return unicodedata.normalize("NFC", text or "")
