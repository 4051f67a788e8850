"""Find where a release wants a field's value, by trying the fields that it declares."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_compat.core.errors import nearest
from vllm_compat.inputs.requests import bodies
from vllm_compat.inputs.requests.bodies import Path, name_of
from vllm_compat.inputs.requests.fields import NEAR
from vllm_compat_worker.protocol import Json
from .server import Server


@dataclass(frozen=True)
class Rewrite:
    moves: tuple[tuple[Path, Path], ...]
    body: Json

    @property
    def summary(self) -> str:
        steps = (f"`{name_of(old)}` as `{name_of(new)}`" for old, new in self.moves)
        return f"Send {', and '.join(steps)}."

    def undone(self, body: Json) -> Json:
        """Return the body without the values in their new places."""
        for _, new in self.moves:
            body = bodies.without(body, new)
        return body

    def beside(self, body: Json) -> Json:
        """Return the body with each value in both places."""
        for old, new in self.moves:
            body = bodies.copied(body, old, new)
        return body


def near_miss(server: Server, route: str, path: Path) -> Path | None:
    """Return the declared field of which this one may be a misspelling."""
    beside = {p[-1].replace("_", ""): p for p in _declared(server, route) if p[:-1] == path[:-1]}
    found = nearest(re.sub(r"[\s_-]", "", path[-1]), beside, NEAR)
    return beside[found] if found and beside[found] != path else None


def rewrite(server: Server, route: str, body: Json, path: Path, hint: str = "") -> Rewrite | None:
    """Move the value, or else each value within it, to a place where it has an effect.

    `hint` is the release's refusal, which may name that place.
    """
    within = [] if path[1:] else bodies.paths_within(body, path[0])
    for parts in ([path], within):
        moves, rest = list[tuple[Path, Path]](), bodies.without(body, path)
        for old in parts:
            for new in _places(server, route, old, hint):
                if old[0] == "messages":
                    changed = bodies.without(bodies.copied(body, old, new), old)
                elif bodies.value_at(rest, new) in (None, value := bodies.value_at(body, old)):
                    changed = bodies.with_value(rest, new, value)
                else:
                    continue
                if not server.send(route, changed)["error"] and server.effect(route, changed, new):
                    moves, rest = [*moves, (old, new)], changed
                    break
        if moves and len(moves) == len(parts):
            return Rewrite(tuple(moves), rest)
    return None


def _declared(server: Server, route: str) -> list[Path]:
    return [tuple(name.split(".")) for name in server.fields(route) if "._" not in name]


def _places(server: Server, route: str, old: Path, hint: str) -> Iterator[Path]:
    """Yield the fields that may have taken this one's place, the likeliest first."""
    name, declared = old[-1], [path for path in _declared(server, route) if path != old]
    if old[0] == "messages":  # Their keys are not declared.
        yield from [(old[0], name.partition("_")[0])] * ("_" in name)
        return
    yield from (path for path in declared if path[-1] == name)
    yield from filter(None, [near_miss(server, route, old)])
    # A prefix and a level stand for each other, as in `guided_json` and `structured_outputs.json`.
    yield from (path for path in declared if path[1:] and name.partition("_")[2] == path[-1])
    yield from (path for path in declared if old[1:] and path[0].partition("_")[2] == name)
    yield from (path for path in declared if f"`{name_of(path)}`" in hint.replace("'", "`"))


def is_same_effect(ours: Json, theirs: Json) -> bool:
    """Return whether two engines got the same, as far as both have the same names for it."""

    def named(effect: Json) -> Json:
        start = r"^engine(\[\d+\])\.(params\.(\w+\.)?)?"
        given = {path: v for path, v in effect.items() if path.startswith("engine")} or effect
        return {re.sub(start, r"\1", path): value for path, value in given.items()}

    first, second = named(ours), named(theirs)
    shared = first.keys() & second.keys()
    return bool(shared) and all(first[name] == second[name] for name in shared)
