"""The release reads the config as the transformers that wrote it meant it."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_compat.checks.attempt import NO_ANSWER
from vllm_compat.checks.change import Change
from vllm_compat.checks.fault import Fault
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, Killed
from vllm_compat.inputs.models import merged
from vllm_compat_worker import protocol
from ..answers import Answer, Gap, Held, Note
from ..checkpoint.faults import Cause, Sign, Symptom, fault_of
from ..checkpoint.full_size import FullSize
from ..miniature import reference
from ..stage import Stage, Subject

DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class LostKey:
    """A key that the writer of the config knows, and the release's transformers does not."""

    path: list[str]
    # The older keys that say the same, and whether they say all of it.
    spelling: dict[str, Any]
    is_whole: bool

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def changes(self) -> dict[str, Any]:
        changes = self.spelling
        for table in reversed(self.path[:-1]):
            changes = {table: changes}
        return changes if self.spelling else {}


def run(subject: Subject) -> Iterator[Answer]:
    """Its evidence is the change that says all lost keys in the release's words, if there is one."""
    writer = reference.newer_writer(subject.model, subject.workspace.environment)
    if not writer and reference.stated_writer(subject.model):
        yield Held()
        return
    full = subject.full
    lost = _lost_keys(full, is_newer=writer is not None)
    if isinstance(lost, Gap):
        yield lost
        return
    respelling = functools.reduce(merged, (key.changes for key in lost), dict[str, Any]())
    change = Change.in_config(respelling) if respelling else None
    as_saved = functools.cache(lambda: full.layer_settings({}))
    for key in lost:
        if key.path[-1] in DTYPE_KEYS and len(key.path) == 1:
            yield Note(
                f"this release's transformers does not read {key.name}, so on a GPU pass "
                f"--dtype {full.files.config.get(key.name)}, or vLLM may choose another"
            )
        # No layer is built from these.
        if key.path[-1] in DTYPE_KEYS or key.path[-1].endswith("_token_id"):
            continue
        cause = Cause(key.name, _sentence(subject, key), change if key.is_whole else None)
        if found := _consequence(full, key, cause, as_saved()):
            yield subject.layout.reproducing(found) if isinstance(found, Fault) else found
    yield Held(evidence=change)


def _lost_keys(full: FullSize, is_newer: bool) -> list[LostKey] | Gap:
    """Have both versions of transformers read the config, and return where they differ."""
    workspace, place = full.workspace, (full.files.folder, full.files.trust)
    older = workspace.ask(protocol.read_config(*place))
    if isinstance(older, Crash):  # The engine meets the same error, or has a class of its own.
        return Gap(f"This release's transformers cannot read the config ({older}).")
    if not (is_newer or older["unknown"]):
        return []
    found: list[protocol.Json] | Exception
    try:
        worker = reference.writers_worker(workspace.worker, reference.stated_writer(full.model))
    except Killed:
        raise
    except HarnessError as error:  # It cannot be installed here.
        found = error
    else:
        found = workspace.ask(protocol.find_lost_keys(*place, older), worker)
    if not isinstance(found, Exception):
        return [LostKey(**key) for key in found]
    reason = f"The transformers that wrote the config could not be asked what it means ({found})."
    if is_newer and older["unknown"]:
        unknown = ".".join(older["unknown"][0])
        return Gap(f"This release's transformers does not know {unknown}. {reason}", "untested")
    return Gap(reason, rule=NO_ANSWER if isinstance(found, HarnessError) else None)


def _consequence(
    full: FullSize, key: LostKey, cause: Cause, as_saved: dict[str, Any] | Crash
) -> Fault[Sign] | Gap | None:
    """Compare what vLLM builds from the config with what it builds from one that says it right.

    Where the older transformers has no words for the key, the other config is one without it.
    """
    config = full.files.config
    other = merged(config, key.changes) if key.is_whole else _without(config, key.path)
    if other == config:
        return None
    meant = full.layer_settings({"config.json": other})
    if isinstance(meant, Crash):
        is_needed = not key.is_whole and not isinstance(as_saved, Crash)
        return None if is_needed else Gap(f"What vLLM makes of {key.name} is unknown ({meant}).")
    if not key.is_whole:
        sign = Sign(Symptom.IGNORED_KEY, expected=other)
        consequence = "vLLM builds the same layers without it."
        return fault_of(sign, cause, consequence, "warning") if meant == as_saved else None
    if isinstance(as_saved, Crash):
        return fault_of(Sign(Symptom.CRASH), cause, "vLLM cannot build the model.", crash=as_saved)
    if not (differing := [name for name in meant if as_saved.get(name) != meant[name]]):
        return None
    # A setting that has the older key's own name is the one that the user will know.
    name = min(differing, key=lambda n: n.rpartition(".")[2] not in key.spelling)
    consequence = (
        f"vLLM starts all the same, with {name.rpartition('.')[2]} {as_saved.get(name)} "
        f"in place of {meant[name]}."
    )
    return fault_of(Sign(Symptom.MISREAD, expected=other), cause, consequence)


def _sentence(subject: Subject, key: LostKey) -> str:
    environment = subject.workspace.environment
    version = reference.newer_writer(subject.model, environment)
    writer = f"transformers {version}" if version else "a later transformers"
    sentence = (
        f"config.json has {key.name} as {writer} means it, and this release's "
        f"transformers {environment.packages['transformers']} does not read it so"
    )
    if key.is_whole:
        sentence += f": it needs {json.dumps(key.spelling)[1:-1]}"
    return f"{sentence}."


def _without(config: dict[str, Any], path: list[str]) -> dict[str, Any]:
    if len(path) > 1 and isinstance(config.get(path[0]), dict):
        return {**config, path[0]: _without(config[path[0]], path[1:])}
    return {key: value for key, value in config.items() if [key] != path}


STAGE = Stage("config-keys", run, applies=lambda subject: subject.has_users_files)
