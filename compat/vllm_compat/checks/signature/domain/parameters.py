"""Bind arguments to parameters as Python does, and word the error as it would."""

import ast
import functools
from dataclasses import dataclass, field

from .values import ABSENT, MAYBE, NEVER, UNKNOWN, Value, atoms, presence


@dataclass
class Arguments:
    positional: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    more_positional: bool = False
    more_keywords: bool = False
    written_at: dict[str, tuple[str, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, call: ast.Call) -> "Arguments":
        """Return the arguments as the call writes them, with no value known."""
        return cls(
            [UNKNOWN for argument in call.args if not isinstance(argument, ast.Starred)],
            {keyword.arg: UNKNOWN for keyword in call.keywords if keyword.arg},
            any(isinstance(argument, ast.Starred) for argument in call.args),
            any(keyword.arg is None for keyword in call.keywords),
        )

    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values()]

    def atoms(self) -> list[Value]:
        return [atom for value in self.values() for atom in atoms(value)]

    def get(self, index: int, keyword: str = "", default: Value = UNKNOWN) -> Value:
        if index < len(self.positional):
            return self.positional[index]
        return self.keywords.get(keyword, default)


@dataclass(eq=False)
class Partial(Value):
    function: Value
    arguments: Arguments


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]
    keyword_only: tuple[str, ...] = ()
    optional: frozenset[str] = frozenset()
    positional_only: int = 0
    star: str | None = None
    double_star: str | None = None
    style: str = "python"  # Or "msgspec" or "pydantic", which word their errors differently.

    @functools.cached_property
    def keywords(self) -> tuple[str, ...]:
        return (*self.positional[self.positional_only :], *self.keyword_only)


@dataclass(frozen=True)
class Mismatch:
    kind: str  # "keyword", "twice", "missing" or "count".
    name: str
    text: str
    undecided: bool = False
    certain: bool = True


@functools.lru_cache(maxsize=2**14)
def signature_of(node: ast.arguments) -> Signature:
    positional = tuple(p.arg for p in (*node.posonlyargs, *node.args))
    optional = [p.arg for p, d in zip(node.kwonlyargs, node.kw_defaults, strict=True) if d]
    return Signature(
        positional,
        tuple(p.arg for p in node.kwonlyargs),
        frozenset((*positional[len(positional) - len(node.defaults) :], *optional)),
        len(node.posonlyargs),
        node.vararg.arg if node.vararg else None,
        node.kwarg.arg if node.kwarg else None,
    )


def mismatches(signature: Signature, name: str, arguments: Arguments, bound: int) -> list[Mismatch]:
    """Return every reason why the call fails. `bound` counts an implicit `self` or `cls`."""
    found = []
    given = len(arguments.positional) + bound
    filled = signature.positional[:given]
    for keyword, value in arguments.keywords.items():
        there, missing = presence(value)
        if keyword in signature.keywords and keyword in filled:
            kind, text = "twice", f"{name}() got multiple values for argument {keyword!r}"
        elif keyword not in signature.keywords and not signature.double_star:
            kind, text = "keyword", f"{name}() got an unexpected keyword argument {keyword!r}"
            if signature.style == "msgspec":
                text = f"Unexpected keyword argument {keyword!r}"
        else:
            continue
        found.append(Mismatch(kind, keyword, text, there == MAYBE, missing == NEVER))
    if given > len(signature.positional) and not signature.star:
        found.append(Mismatch("count", "", _too_many(signature, name, given)))
    # A renamed parameter is one break, not an unexpected keyword and a missing one too.
    if not arguments.more_keywords and not any(m.kind == "keyword" for m in found):
        unfilled = () if arguments.more_positional else signature.positional[given:]
        for kind, names in (("positional", unfilled), ("keyword-only", signature.keyword_only)):
            lacking = [
                parameter
                for parameter in names
                if parameter not in signature.optional
                if arguments.keywords.get(parameter, ABSENT) is ABSENT
            ]
            text = _missing(signature, name, kind, lacking) if lacking else ""
            found += [Mismatch("missing", parameter, text) for parameter in lacking]
    return found


def _too_many(signature: Signature, name: str, given: int) -> str:
    if signature.style == "msgspec":
        return "Extra positional arguments provided"
    most = len(signature.positional)
    least = most - len(signature.optional.intersection(signature.positional))
    takes = f"from {least} to {most}" if least < most else str(most)
    noun = "argument" if takes == "1" else "arguments"
    verb = "was" if given == 1 else "were"
    return f"{name}() takes {takes} positional {noun} but {given} {verb} given"


def _missing(signature: Signature, name: str, kind: str, lacking: list[str]) -> str:
    if signature.style == "msgspec":
        return f"Missing required argument {lacking[0]!r}"
    *first, last = map(repr, lacking)
    listed = f"{', '.join(first)}{',' * (len(first) > 1)} and {last}" if first else last
    noun = "arguments" if first else "argument"
    return f"{name}() missing {len(lacking)} required {kind} {noun}: {listed}"
