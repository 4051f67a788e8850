"""Compare how two versions of transformers read one config."""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from .. import protocol
from ..protocol import implements

Config = dict[str, Any]
KeyPath = tuple[str, ...]


@implements(protocol.read_config)
def read_config(folder: Path, trust: bool) -> dict[str, Any]:
    """The "values" that this transformers arrives at, and the paths of the file's "unknown" keys."""
    loaded = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    written = json.loads((folder / "config.json").read_bytes())
    unknown = [
        (*scope, key)
        for scope, part in _parts(loaded)
        for key in sorted(set(_at(written, scope) or ()) - _known_keys(part))
    ]
    return {"values": _values(loaded), "unknown": unknown}


@implements(protocol.find_lost_keys)
def find_lost_keys(folder: Path, trust: bool, older: dict[str, Any]) -> list[dict[str, Any]]:
    """Run by the transformers that wrote the config. `older` is another's answer to `read_config`.

    What the older one understood is read back here. Where that differs from the file's meaning,
    a key was lost. Its "spelling" has the older keys that bring the meaning back, if any do.
    """
    loaded = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    current = read_config(folder, trust)
    meant, understood = current["values"], older["values"]
    for new in set(map(tuple, older["unknown"])) - set(current["unknown"]):
        (_at(understood, new[:-1]) or {}).pop(new[-1], None)
    search = _Search(type(loaded), meant, understood)
    scopes = [scope for scope, _ in _parts(loaded)]
    lost: dict[KeyPath, list[KeyPath]] = {}
    for path in search.gaps(understood):
        scope = max((s for s in scopes if path[: len(s)] == s), key=len)
        lost.setdefault(path[: len(scope) + 1], []).append(path)
    return [{"path": key, **search.respell(key, paths)} for key, paths in lost.items()]


class _Search:
    def __init__(self, config_class: Any, meant: Config, understood: Config) -> None:
        self.config_class, self.meant, self.understood = config_class, meant, understood

    def gaps(self, config: Config) -> list[KeyPath]:
        """The paths at which `config` does not say what was meant."""
        got = _values(self.config_class.from_dict(copy.deepcopy(config)))
        return [path for path, value in _leaves(self.meant) if _at(got, path) != value]

    def respell(self, key: KeyPath, paths: list[KeyPath]) -> dict[str, Any]:
        """Single values first, so that a table keeps only what has no key of its own."""
        spelling: Config = {}
        older = _at(self.understood, key[:-1]) or {}
        placed = [p for p in paths if self._place(key, _at(self.meant, p), spelling)]
        tables = {path[:depth] for path in paths for depth in range(len(key), len(path))}
        for table in sorted(tables, key=lambda path: (-len(path), path)):
            rest = {k: v for k, v in _at(self.meant, table).items() if (*table, k) not in placed}
            self._place(key, {k: v for k, v in rest.items() if older.get(k) != v}, spelling)
        is_whole = not set(paths).intersection(self.gaps(self.understood))
        return {"spelling": spelling, "is_whole": is_whole}

    def _place(self, key: KeyPath, value: Any, spelling: Config) -> bool:
        """Put `value` under the older key that closes the most gaps, and opens none."""
        older, newer = _at(self.understood, key[:-1]) or {}, _at(self.meant, key[:-1])
        best, fewest = None, set(self.gaps(self.understood))
        before = fewest
        for name in [n for n in older if n not in spelling and (n == key[-1] or n not in newer)]:
            kept, older[name] = older[name], value
            with contextlib.suppress(Exception):  # Most keys refuse most values.
                gaps = set(self.gaps(self.understood))
                if gaps < before and len(gaps) < len(fewest):
                    best, fewest = name, gaps
            older[name] = kept
        if best is not None:
            older[best] = spelling[best] = value
        return best is not None


def _values(config: Any) -> Config:
    return dict(json.loads(config.to_json_string(use_diff=False)))


def _parts(config: Any, scope: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield scope, config
    for key, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            yield from _parts(value, (*scope, key))


def _known_keys(config: Any) -> set[str]:
    """A config keeps any other key too, as an attribute that nothing may ever read."""
    known = {*config.attribute_map, *transformers.PretrainedConfig().to_dict()}
    for base in type(config).__mro__:
        known.update(inspect.signature(base.__init__).parameters)  # type: ignore[misc]
    with contextlib.suppress(Exception):  # Some have no defaults.
        known.update(type(config)().to_dict())
    return known


def _leaves(config: Config, scope: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*scope, key))
        elif key != "transformers_version" and not key.startswith("_"):
            yield (*scope, key), value


def _at(config: Any, path: KeyPath) -> Any:
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config
