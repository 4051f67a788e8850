"""Texts on which tokenizers tend to part ways, and smaller versions of one that shows a difference."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

from vllm_compat_worker.protocol import SavedTokenizer

# Each is about one kind of text, so that a fault of that kind touches much of it.
# None begins or ends with white space, about which SentencePiece and its conversions disagree.
TEXTS = (
    "The owls' nest isn't empty; I'M SURE they'Ve 3 eggs (or 4?), aren't they...",
    "def addOne(xValue):\n    if xValue is None:\n\t\treturn {'a': [1, 2]}  # why?!\n\n\n}/\n/* */",
    "In 1987 it cost $1234567890.25, or 12,000 and 0.0001% more: 7*81=567, and 4096 - 512 = 3584.",
    "Steps:\n\n1. Take ½ cup of the flour, and sift it over 20 m² of the kitchen floor.\n"
    "2. Wait until the owls have left, then sweep it all up and start again from the top.\n"
    "- Some cooks skip the second step, and say that they cannot taste the difference.\n"
    "- Others do it twice (see page ٣٤), and serve the result with a little butter and salt.\n\n"
    "## Notes\n\n**Never** use the *same* broom for both steps, unless `clean` is true.",
    "one  two   three" + " " * 9 + "four" + " " * 35 + "five \n six\r\nseven\u00a0eight\u3000nine",
    "你好，世界！猫头鹰在夜里捕食。こんにちは、カタカナ 안녕하세요 ＡＢＣ１２３ 𠮷",
    "Emoji 🙂🦉 👩‍👩‍👧 🇫🇷 ❤️ and signs → ∑ ™ …",
    "Café naïve Ärger İstanbul Straße e\u0301 ﬁn Привет Γειά नमस्ते สวัสดี مَرْحَبًا Tiếng",
    "See https://example.org/a_b?q=1&x=%20, <b>bold</b> and \\frac{a}{b} . Yes , do n't",
)
MIXED_PARTS = 120
TOKENS_PER_TEXT = 200
MAX_USERS_CHARACTERS = 50_000


def seeded_texts() -> list[str]:
    """Return our texts, and one in which their parts meet at random."""
    generator, whole = random.Random(0), " ".join(TEXTS)
    starts = generator.sample(range(len(whole)), MIXED_PARTS)
    return [*TEXTS, "".join(whole[start : start + 4] for start in starts).strip()]


def texts_of_added_tokens(saved: SavedTokenizer) -> list[str]:
    # Special ones are left out of answers, so they must not share a text with the others.
    return [*_among_words(saved["special"]), *_among_words(saved["ordinary"])]


def _among_words(tokens: list[str]) -> Iterator[str]:
    # White space beside an added token is stripped or added by settings of that token.
    for start in range(0, len(tokens), TOKENS_PER_TEXT):
        some = tokens[start : start + TOKENS_PER_TEXT]
        yield " ".join(f"a{token}b {token} c" for token in some) + f"{some[0]}\nd"


def users_texts(conversations: list[dict[str, Any]]) -> tuple[list[str], bool]:
    """Return the start of what the conversations say, as one text, and whether that is all of it."""
    contents = (message.get("content") for one in conversations for message in one["messages"])
    parts = (part for c in contents for part in (c if isinstance(c, list) else [{"text": c}]))
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    text = "\n".join(dict.fromkeys(text for text in texts if isinstance(text, str)))
    # Half of a surrogate pair is valid in JSON, and no text to a tokenizer.
    start = text[:MAX_USERS_CHARACTERS].encode(errors="ignore").decode().strip()
    return [start] if start else [], len(text) <= MAX_USERS_CHARACTERS


def smaller_texts(text: str) -> Iterable[str]:
    """Yield the text without ever shorter stretches of it."""
    size = len(text) // 2
    while size:
        cuts = (text[:start] + text[start + size :] for start in range(0, len(text), size))
        yield from (cut for cut in cuts if cut and cut == cut.strip())
        size //= 2
