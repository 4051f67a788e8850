"""What a checkpoint's files say of its quantization, and how a fix changes that.

Nothing here decides a verdict. It only words causes, and proposes changes for the release to try.
"""

import fnmatch
import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from vllm_compat.checks.change import Change
from vllm_compat.inputs.models import QUANTIZATION_FILES, Model

TABLES = ("quantization_config", "compression_config")
# The keys that list the modules which stay in 16 bits. A fix that starts a list takes the first.
IGNORE_KEYS = {
    "fp8": ("ignored_layers", "modules_to_not_convert"),
    "compressed-tensors": ("ignore",),
    "modelopt": ("ignore", "exclude_modules"),
    "bitsandbytes": ("llm_int8_skip_modules",),
    "gptq": ("dynamic",),
}
USUAL_IGNORE_KEYS = ("modules_to_not_convert",)
# In GPTQ's table of rules, this begins a pattern of modules to leave alone.
GPTQ_SKIP = "-:"


@dataclass(frozen=True)
class Settings:
    file: str
    path: tuple[str, ...]  # Within config.json.
    whole: dict[str, Any]

    @property
    def is_nested(self) -> bool:
        """Whether the keys are a level down, as in ModelOpt's own file."""
        return isinstance(self.whole.get("quantization"), dict)

    @property
    def table(self) -> dict[str, Any]:
        table: dict[str, Any] = self.whole["quantization"] if self.is_nested else self.whole
        return table

    @property
    def method(self) -> str:
        if "quant_algo" in self.table:
            return "modelopt"
        by_file = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
        return str(self.whole.get("quant_method") or by_file.get(self.file, "")).lower()

    @property
    def name(self) -> str:
        return ".".join(self.path) or self.file

    def name_of(self, key: str) -> str:
        return ".".join([*self.path, *(["quantization"] if self.is_nested else []), key])

    @property
    def ignore_key(self) -> str:
        keys = self._ignore_keys
        return next((key for key in keys if self.table.get(key)), keys[0])

    @functools.cached_property
    def ignored(self) -> list[str]:
        entries = self.table.get(self.ignore_key)
        if isinstance(entries, dict):
            return [entry for entry in entries if entry.startswith(GPTQ_SKIP)]
        return [e for e in entries if isinstance(e, str)] if isinstance(entries, list) else []

    def ignores(self, module: str) -> bool:
        return any(covers(entry, module) for entry in self.ignored)

    def with_ignored(self, added: list[str], removed: list[str]) -> Change:
        """Return the change of the ignore list. Releases read different keys, so each key gets it."""
        key, steps = self.ignore_key, list[str]()
        entries: Any = [entry for entry in self.ignored if entry not in removed]
        entries = list(dict.fromkeys([*entries, *added]))
        if key == "dynamic":
            added = [f"{GPTQ_SKIP}.*{re.escape(module)}$" for module in added]
            rules = self.table.get(key) or {}
            entries = {e: rule for e, rule in rules.items() if e not in removed}
            entries = {**{entry: {} for entry in added}, **entries}
        first = self._ignore_keys[0]
        if first != key and entries:
            steps.append(f"copy {key} to {first}")
        keys = dict.fromkeys([key, first] if steps else [key])
        if new := [entry for entry in added if entry not in self.ignored]:
            steps.insert(0, f"add {_listed(new)} to {key}")
        if removed:
            steps.insert(0, f"take {_listed(removed)} out of {key}")
        return self.with_values(dict.fromkeys(keys, entries), ", and ".join(steps))

    def with_values(self, values: dict[str, Any], words: str) -> Change:
        whole = {"quantization": {**self.table, **values}} if self.is_nested else values
        return self._placed(whole, words)

    def with_method(self) -> Change:
        """Return the change that names the method in the place where every release looks."""
        named: dict[str, Any] = {"quant_method": self.method}
        if self.is_nested:
            named = {"producer": {"name": self.method}, **named}
        return self._placed(named, f"set {json.dumps(named)[1:-1]}")

    def removal(self) -> Change | None:
        if not self.path:
            return None
        return Change(f"Remove {self.name} from config.json.", config=_nested(self.path, None))

    @property
    def _ignore_keys(self) -> tuple[str, ...]:
        if self.is_nested:
            return ("exclude_modules",)
        return IGNORE_KEYS.get(self.method, USUAL_IGNORE_KEYS)

    def _placed(self, whole: dict[str, Any], words: str) -> Change:
        if self.path:
            return Change(
                f"In config.json's {self.name}, {words}.", config=_nested(self.path, whole)
            )
        summary = f"Copy {self.file} into config.json as {TABLES[0]}, and there {words}."
        return Change(summary, config={TABLES[0]: {**self.whole, **whole}})


def settings_of(model: Model) -> Settings | None:
    """Return what its files say, or None if only an option asks for quantization."""
    if model.is_unquantized:
        return None
    text = model.config.get("text_config")
    for above, config in (((), model.config), (("text_config",), text or {})):
        for key in (*TABLES, "quantization"):
            if config.get(key):
                table = config[key] if isinstance(config[key], dict) else {}
                return Settings("config.json", (*above, key), table)
    files = (Settings(name, (), model.optional_json(name)) for name in QUANTIZATION_FILES)
    return next((settings for settings in files if model.has(settings.file)), None)


def covers(entry: str, module: str) -> bool:
    """Return whether an entry of an ignore list covers `module`, by any method's reading."""
    if entry.startswith(("re:", GPTQ_SKIP)):
        try:
            return bool(re.match(entry.partition(":")[2], module))
        except re.error:
            return False
    if "*" in entry:
        return any(fnmatch.fnmatchcase(module, entry + rest) for rest in ("", ".*"))
    return f".{entry}." in f".{module}."


def _nested(path: tuple[str, ...], value: Any) -> dict[str, Any]:
    return {path[0]: _nested(path[1:], value) if path[1:] else value}


def _listed(entries: list[str]) -> str:
    shown = ", ".join(map(json.dumps, entries[:6]))
    return f"{shown} and {len(entries) - 6} more, which the script has," if entries[6:] else shown
