"""The prompts that a server is given, and the reading of its answers."""

import collections
import statistics
from dataclasses import dataclass
from typing import Any

from vllm_compat.checks.fault import Fault
from vllm_compat.core.errors import Untested
from vllm_compat.inputs.servers import RunningServer
from vllm_compat_worker.comparing import direction, largest_gap
from vllm_compat_worker.protocol import Json
from vllm_compat_worker.serving.exchanges import joined_reply

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "user", "content": "What is 12 + 345?"},
        {"role": "assistant", "content": "It is 357."},
        {"role": "user", "content": "用中文说一遍 🙂"},
    ],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}],
]
# It refers back, so that the next word depends on where the earlier ones stand.
STORY = """\
The ferry to Norrholm leaves at six, and Captain Ilse Varga has never once been late. On Monday she \
carried forty sheep, a piano, and a dentist named Tobias Quill. On Tuesday she carried twelve barrels \
of herring, a bicycle, and a teacher named Marta Okafor. On Wednesday the fog was so thick that the \
lighthouse keeper rang his bell all morning, and the ferry carried nothing but the post. The harbour \
master writes every crossing into a green book, which he keeps beside the stove. At the end of the \
week he reads it aloud. The captain's name was Ilse Varga. The dentist's name was Tobias Quill, and \
he travelled with forty sheep and a piano. The teacher's name was Marta Okafor, and she travelled \
with twelve barrels of herring and a bicycle. The book beside the stove is green."""
# Each is scored for its next token, so no choice of the model's changes what follows. Scoring a
# whole prompt at once would be one request, but has crashed engines that cache prefixes.
PREFIXES = [" ".join(STORY.split()[:words]) for words in range(104, 141, 5)]
TEXTS = [
    "A ferry crosses the bay.",
    "def add(a, b): return a + b",
    STORY.partition(" On Wednesday")[0],
]
# Well above what half precision changes: in log-probability, in a vector's values, and in a score.
TOLERANCE = {"generate": 0.2, "embed": 0.15, "classify": 0.1}
NOISE_FACTOR = 3


@dataclass(frozen=True)
class Measured:
    """A server's numbers for our texts, and how far it is from itself when it is asked again."""

    kind: str
    values: list[Any]
    noise: float
    curl: str

    def distance(self, other: list[Any]) -> float:
        if self.kind == "generate":
            return statistics.median(map(_apart, self.values, other))
        if self.kind == "embed":
            return largest_gap(direction(self.values), direction(other))
        return largest_gap(self.values, other) / max(1, *(abs(one[0]) for one in other))

    def tolerance(self, noise: float = 0) -> float:
        usual, noise = TOLERANCE[self.kind], max(noise, self.noise)
        if noise > usual:
            raise Untested(
                f"A server differs from itself by {noise:.2g}, which would hide a fault."
            )
        return usual + NOISE_FACTOR * noise


def _apart(first: dict[str, float], second: dict[str, float]) -> float:
    """Return the mean gap of two lists. A token that one lacks has at most its least value there."""
    pairs = (
        [one.get(t, min(one.values())) for one in (first, second)] for t in {**first, **second}
    )
    return statistics.mean(abs(a - b) for a, b in pairs)


def measure(server: RunningServer, kind: str, name: str | None = None) -> Measured:
    """Ask twice. The second answer is kept, since a server's cache then holds the prompts."""
    first, second = (numbers(server, kind, name) for _ in range(2))
    return Measured(kind, second, Measured(kind, second, 0, "").distance(first), server.curl)


def numbers(server: RunningServer, kind: str, name: str | None = None) -> list[Any]:
    named = {"model": name} if name else {}
    if kind == "generate":
        # A server's own penalties and cut-offs must not reach the numbers.
        plain = {
            "temperature": 1,
            "top_p": 1,
            "top_k": -1,
            "repetition_penalty": 1,
            "max_tokens": 1,
        }
        asked = {"prompt": PREFIXES, "logprobs": 5, "return_tokens_as_token_ids": True}
        choices = server.ask(COMPLETIONS, **plain, **asked, **named)["choices"]
        # The token that was drawn comes too, however unlikely it is.
        steps = (collections.Counter(one["logprobs"]["top_logprobs"][0]) for one in choices)
        return [dict(step.most_common(5)) for step in steps]
    if kind == "embed":
        return [one["embedding"] for one in server.ask("/v1/embeddings", input=TEXTS)["data"]]
    ranked = server.ask("/v1/rerank", query=TEXTS[0], documents=TEXTS)["results"]
    return [[one["relevance_score"]] for one in sorted(ranked, key=lambda one: one["index"])]


def chat(server: RunningServer, stream: bool = False, **fields: Any) -> Json:
    """Return the joined reply to a short, greedy request."""
    fields = {"messages": CONVERSATIONS[0], "max_tokens": 256, "temperature": 0, **fields}
    reply = server.ask(CHAT, stream=stream, **fields)
    return joined_reply(reply if stream else [reply])


def differs(
    name: str, message: str, curl: str, advice: str | None, severity: str = "error"
) -> Fault[None]:
    details = {"curl": curl}
    return Fault(
        "server.differs", name, message, severity, "server", name, advice=advice, details=details
    )
