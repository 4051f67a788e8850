"""Keys that the transformers which wrote a config knows, and the release's own does not."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, Killed
from vllm_compat.inputs.models import merged
from vllm_compat.runtime.workers import Worker
from vllm_compat_worker import protocol
from ..engine import reference_workers
from .faults import Cause, Fault, Symptom
from .full_size import FullSize
from .tensor_causes import set_in_config

DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class LostKey:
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


class Reading:
    """How the release reads the config, beside how it was meant."""

    def __init__(self, full: FullSize) -> None:
        self.full, self.lost = full, list[LostKey]()
        # Why keys that the release's transformers does not know were left unjudged.
        self.doubt: str | None = None
        self._writer = reference_workers.newer_writer(full.model, full.worker.environment)
        if self._writer or not reference_workers.stated_writer(full.model):
            self._compare()

    @property
    def respelling(self) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for key in self.lost:
            changes = merged(changes, key.changes)
        return changes

    def faults(self, notes: list[str]) -> Iterator[Fault]:
        config, as_it_is = self.full.subject.config, None
        for key in self.lost:
            if key.path[-1] in DTYPE_KEYS:
                if len(key.path) == 1:
                    notes.append(
                        f"this release's transformers does not read {key.name}, so on a GPU pass "
                        f"--dtype {config.get(key.name)}, or vLLM may choose another"
                    )
                continue
            if key.path[-1].endswith("_token_id"):  # No layer is built from these.
                continue
            as_it_is = as_it_is or self.full.layer_settings(config)
            if key.is_whole:
                yield from self._misread(key, as_it_is)
            elif (without := _without(config, key.path)) != config:
                if self.full.layer_settings(without) == as_it_is:
                    consequence = "vLLM builds the same layers without it."
                    cause = Cause(key.name, self._sentence(key))
                    yield Fault(
                        Symptom.IGNORED_KEY, cause, consequence, "warning", evidence=without
                    )

    def cause(self, key: LostKey) -> Cause:
        return Cause(key.name, self._sentence(key), set_in_config(self.respelling))

    def _misread(self, key: LostKey, as_it_is: dict[str, Any] | Crash) -> Iterator[Fault]:
        respelt = merged(self.full.subject.config, key.changes)
        meant = self.full.layer_settings(respelt)
        if isinstance(meant, Crash):
            return
        if isinstance(as_it_is, Crash):
            yield Fault(
                Symptom.CRASH, self.cause(key), "vLLM cannot build the model.", crash=as_it_is
            )
            return
        if differing := [name for name in meant if as_it_is.get(name) != meant[name]]:
            # A setting that has the older key's own name is the one that the user will know.
            name = min(differing, key=lambda n: n.rpartition(".")[2] not in key.spelling)
            consequence = (
                f"vLLM starts all the same, with {name.rpartition('.')[2]} {as_it_is.get(name)} "
                f"in place of {meant[name]}."
            )
            yield Fault(Symptom.MISREAD, self.cause(key), consequence, evidence=respelt)

    def _sentence(self, key: LostKey) -> str:
        installed = self.full.worker.environment.packages["transformers"]
        writer = f"transformers {self._writer}" if self._writer else "a later transformers"
        sentence = (
            f"config.json has {key.name} as {writer} means it, "
            f"and this release's transformers {installed} does not read it so"
        )
        if key.is_whole:
            sentence += f": it needs {json.dumps(key.spelling)[1:-1]}"
        return f"{sentence}."

    def _compare(self) -> None:
        full = self.full
        place = full.subject.folder, full.subject.trust
        with full.worker.job(full.settings.timeout) as job:
            try:
                older = job.call(protocol.read_config(*place))
            except Crash:  # The engine meets the same error, or has a config class of its own.
                return
        if not (self._writer or older["unknown"]):
            return
        try:
            with self._writers_worker().job(full.settings.timeout) as job:
                found = job.call(protocol.find_lost_keys(*place, older))
            self.lost = [LostKey(**key) for key in found]
        except Killed:
            raise
        except (Crash, HarnessError) as error:
            if self._writer and older["unknown"]:
                self.doubt = (
                    f"This release's transformers does not know {'.'.join(older['unknown'][0])}, "
                    f"and transformers {self._writer}, which wrote it, could not be asked ({error})."
                )

    def _writers_worker(self) -> Worker:
        return reference_workers.writers_worker(self.full.worker, self.full.model)


def _without(config: dict[str, Any], path: list[str]) -> dict[str, Any]:
    if len(path) > 1 and isinstance(config.get(path[0]), dict):
        return {**config, path[0]: _without(config[path[0]], path[1:])}
    return {key: value for key, value in config.items() if [key] != path}
