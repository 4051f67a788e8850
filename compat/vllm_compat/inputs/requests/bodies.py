"""A request's body: its shape, its parts by path, and what a report may show of it."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from vllm_compat.core.errors import nearest
from vllm_compat.core.secrets import HIDDEN, SECRET_NAME, without_tokens
from vllm_compat_worker.protocol import Json

# A field, a key within it, or a key of each item of its list.
Path = tuple[str, ...]
PLACEHOLDER = "Hello."
# Whatever stands under these is somebody's text.
TEXTS = re.findall(
    r"\w+",
    """messages prompt input inputs instructions system query queries documents items text_1 text_2
    data_1 data_2 tokens suffix prediction context metadata user safety_identifier cache_salt""",
)
# These say how the answer is to be formed. Prose in any other field is taken for a prompt.
RULES = re.compile(r"regex|pattern|grammar|_tag|choice|stop|enum|const|json$|^chat_template$")
# These hold one of a few words, even among texts.
KINDS = ("role", "type", "detail", "format", "status")
MAX_WORD = 64
# A grey square of 64 pixels.
IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAAAAACPAi4CAAAAKUlEQVR42u3M"
    "QREAAAwCIKMb3RD77SAA6VEEAoFAIBAIBAKBQCAQfA8G320AeXC6efoAAAAASUVORK5CYII="
)


def shape_of(value: Any, key: str = "", depth: int = 0, is_text: bool = False) -> object:
    """Return what is equal for bodies that differ only in their texts, or a little in their numbers."""
    if isinstance(value, str):
        is_word = key in KINDS or (
            depth == 1 and not is_text and (key == "model" or value.isalpha())
        )
        return value[:MAX_WORD] if is_word or not value else str
    if isinstance(value, list):
        return (
            frozenset(shape_of(item, "", depth + 1, is_text) for item in value)
            if depth < 5
            else list
        )
    if isinstance(value, dict):
        # Deeper down, and among numbers, keys are data: a schema's properties, or token ids.
        if depth > (4 if is_text else 2) or key == "metadata":
            return dict
        return frozenset(
            (name.isdigit() or name, shape_of(inner, name, depth + 1, is_text or name in TEXTS))
            for name, inner in value.items()
        )
    if isinstance(value, bool) or value is None or depth > 1:
        return str(value) if depth <= 2 and type(value) is bool else type(value)
    return type(value), value < 0, value == 0, value <= 1, value <= 2, value < 4096


def name_of(path: Path) -> str:
    return ".".join(path)


def paths_within(body: Json, key: str) -> list[Path]:
    """Return the settings inside a field: the keys of an object, or further keys of messages."""
    value = body[key]
    if key == "messages" and isinstance(value, list):
        names = (name for item in value if isinstance(item, dict) for name in item)
        return [(key, name) for name in dict.fromkeys(names) if name not in ("role", "content")]
    is_settings = isinstance(value, dict) and key not in TEXTS and not RULES.search(key)
    return [(key, name) for name in value if name.isidentifier()] if is_settings else []


def value_at(body: Any, path: Path) -> Any:
    for key in path:
        holders = (item for item in (body if type(body) is list else [body]) if type(item) is dict)
        body = next((item[key] for item in holders if item.get(key) is not None), None)
    return body


def without(body: Any, path: Path, keeps_holder: bool = False) -> Any:
    """Return the body without a field. An object that this empties goes too, unless it is kept."""
    if isinstance(body, list):
        return [without(item, path) for item in body]
    if not isinstance(body, dict) or path[0] not in body:
        return body
    if path[1:] and ((rest := without(body[path[0]], path[1:])) or keeps_holder):
        return {**body, path[0]: rest}
    return {key: value for key, value in body.items() if key != path[0]}


def with_value(body: Json, path: Path, value: Any) -> Json:
    inner = body.get(path[0]) if isinstance(body.get(path[0]), dict) else {}
    return {**body, path[0]: with_value(inner or {}, path[1:], value) if path[1:] else value}


def copied(body: Json, old: Path, new: Path) -> Json:
    """Return the body with the value at `old` also at `new`."""
    if isinstance(items := body[old[0]], list) and old[1:]:
        return {**body, old[0]: [copied(i, old[1:], new[1:]) if old[1] in i else i for i in items]}
    return with_value(body, new, value_at(body, old))


def with_own_images(value: Any, key: str = "") -> Any:
    """Return the body with an image of ours for each image, so that no server fetches an address."""
    if key == "image_url":
        return {**value, "url": IMAGE} if isinstance(value, dict) else IMAGE
    if isinstance(value, dict):
        return {name: with_own_images(inner, name) for name, inner in value.items()}
    return [with_own_images(item) for item in value] if isinstance(value, list) else value


def media_in(body: Json) -> set[str]:
    """Return the keys under which a body has anything but text."""
    return set(re.findall(r'(?<!\\)"(\w+_embeds|\w+_url|input_audio|file_data)":', _texts(body)))


def _texts(body: Json) -> str:
    return json.dumps({k: v for k, v in body.items() if k in TEXTS or k.endswith("_embeds")})


def shown(body: Json) -> Json:
    """Return the body with a placeholder for each prompt, and without keys."""
    return {
        key: value if key == "model" else _shown(value, key, bool(nearest(key, TEXTS, 0.85)), False)
        for key, value in with_own_images(body).items()
    }


def _shown(value: Any, key: str, is_text: bool, is_rule: bool) -> Any:
    is_rule = not is_text and (is_rule or bool(RULES.search(key)))
    if isinstance(value, dict):
        texts = () if is_rule else ("content", *TEXTS)
        inner = ((k, v, is_text or k in ("description", *texts)) for k, v in value.items())
        return {without_tokens(k): _shown(v, k, text, is_rule) for k, v, text in inner}
    if isinstance(value, list):
        is_ids = is_text and value and all(type(item) is int for item in value)
        return [1, 2, 3] if is_ids else [_shown(item, key, is_text, is_rule) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # A report is strict JSON.
    if not isinstance(value, str) or not value or value == IMAGE:
        return value
    if re.search(r"(?i)(key|authorization)$", key) or SECRET_NAME.search(key):
        return HIDDEN
    is_word = len(value) <= MAX_WORD and value.isascii() and " " not in value
    if is_rule or (is_word and (key in KINDS or not is_text)):
        return without_tokens(value)
    return "{}" if key == "arguments" else PLACEHOLDER


def quotes(message: str, body: Json) -> bool:
    """Return whether a server's message has a piece of what `shown` leaves out of the body."""
    hidden = {*_strings(body)} - {*_strings(shown(body))}
    pieces = {message[at : at + 8] for at in range(len(message))}
    return any(
        text[at : at + 8] in pieces if len(text) >= 8 else f"'{text}'" in message
        for text in hidden
        for at in range(max(len(text) - 7, 1))
    )


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
    elif isinstance(value, str):
        yield value
