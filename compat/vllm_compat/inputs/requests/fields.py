"""The fields of requests and replies that each release's source declares.

This dates a field, and installs nothing. What a release does with one is for its server to show.
"""

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..history import names_read_by, releases_with
from ..trees import SourceTree, parse_source

PROTOCOL_FILES = re.compile(r"vllm/entrypoints/(?!anthropic).*protocol[\w/]*\.py")
HANDLER_FILES = re.compile(r"vllm/(entrypoints|renderers)/.*\.py")
# By the last part of a route, the classes that read its bodies.
CLASSES = {
    "chat/completions": "ChatCompletionRequest",
    "completions": "CompletionRequest",
    "responses": "ResponsesRequest",
    "embeddings": "Embedding(Completion|Chat)?Request",
    "pooling": "Pooling(Completion|Chat)Request",
    "classify": "Classification(Completion|Chat)?Request",
    "score": r"Score\w*Request",
    "rerank": "RerankRequest",
    "tokenize": "Tokenize(Completion|Chat)?Request",
    "detokenize": "DetokenizeRequest",
}
# Close enough for a slip of the finger or another library's spelling, and not for another word.
NEAR = 0.82
REPLY_CLASS = re.compile(r"\w*(Response(Data|\w*Choice)?|Message|UsageInfo|ErrorInfo|Result)")


@dataclass(frozen=True)
class Elsewhere:
    """Another release that reads a field."""

    release: str
    sentence: str
    default: str  # As its source has it.

    def is_default(self, value: object) -> bool | None:
        """Return whether the value is the default there, or None if the source does not tell."""
        if repr(value) == self.default or (value is not True and f"{value}.0" == self.default):
            return True
        # The handler then chooses, and such values are what it usually chooses.
        is_neutral = value in (0, 1, "", "auto")
        return None if self.default == "None" and is_neutral else False


def endpoint_of(route: str) -> str | None:
    """Return the key of `CLASSES` in which a path ends."""
    return next((name for name in CLASSES if f"/{route}".endswith(f"/{name}")), None)


def fields_in(tree: SourceTree) -> Iterator[str]:
    """Yield "endpoint name default" for each request field, and "reply name" for each of a reply."""
    files = [path for path in tree.names if PROTOCOL_FILES.fullmatch(path)]
    nodes = (node for path in files for node in parse_source(tree.read(path)).body)
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}

    def declared(node: ast.ClassDef) -> Iterator[tuple[str, str]]:
        for base in map(ast.unparse, node.bases):
            yield from declared(classes[base]) if base in classes and base != node.name else ()
        for field in (n for n in node.body if isinstance(n, ast.AnnAssign)):
            name, value = ast.unparse(field.target), field.value
            if isinstance(value, ast.Call):
                given = [k.value for k in value.keywords if k.arg == "default"]
                value = next(iter([*value.args, *given]), None)
            if name[0] != "_" and "ClassVar" not in ast.unparse(field.annotation):
                yield name, ast.unparse(value) if value else "None"

    for title, node in classes.items():
        for endpoint in (key for key, pattern in CLASSES.items() if re.fullmatch(pattern, title)):
            yield from (
                f"{endpoint} {name} {value}" for name, value in dict(declared(node)).items()
            )
        if REPLY_CLASS.fullmatch(title) and node.bases:  # One without a base is never sent.
            yield from (f"reply {name} None" for name, _ in declared(node))


@functools.cache
def declared_by(release: str, endpoint: str) -> dict[str, str]:
    """Return the default of each field of an endpoint's requests, or of the replies for "reply"."""
    entries = (entry.split(" ", 2) for entry in names_read_by(fields_in, release))
    return {name: default for where, name, default in entries if where == endpoint}


@functools.cache
def elsewhere(release: str, endpoint: str, name: str) -> Elsewhere | None:
    """Return another release that declares and reads this field. Raises `HarnessError` offline."""
    history = releases_with(name, lambda other, _: name in declared_by(other, endpoint))
    if last := history.last_before(release):
        found, newest, sentence = last, last, f"The last release that has it is {last}."
    elif first := history.first_after(release):
        found, sentence = first, f"The first release that has it is {first}."
        newest = history.last_before(None) or first
    else:
        return None
    # Some are declared only so that OpenAI's clients may send them.
    is_read = name in names_read_by(_attributes_in, newest)
    return Elsewhere(found, sentence, declared_by(found, endpoint)[name]) if is_read else None


def _attributes_in(tree: SourceTree) -> set[str]:
    """Return the names that the handlers read from a request."""
    use = re.compile(rb"""(?:\b(?:self|\w*request)\.|getattr\(\s*\w*request, ")(\w+)""")
    files = filter(HANDLER_FILES.fullmatch, tree.names)
    return {name.decode() for path in files for name in use.findall(tree.read(path))}
