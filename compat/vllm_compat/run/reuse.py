"""Keep a cell's verdict, and give it back while nothing that it rests on has changed."""

import dataclasses
import json

from vllm_compat.checks.base import HINDERED
from vllm_compat.checks.context import Context
from vllm_compat.core import cache
from vllm_compat.core.files import digest
from vllm_compat.core.results import Outcome
from vllm_compat.matrix.cells import Cell, Needs


class KeptVerdict:
    """One cell's stored verdict. Neither it nor its key has a local path, so a cache can be moved."""

    def __init__(self, cell: Cell, context: Context) -> None:
        self._cell, given = cell, context.settings
        settings = given.trust_remote_code, given.timeout, given.try_releases, repr(context.gpu())
        environment = context.environment(cell.environment).identity
        self._key = digest(cell.fingerprint, environment, settings, cache.harness_digest())
        # The user's own interpreter may hold an edited vLLM under an unchanged version, and their
        # script or test may import other files.
        is_script = cell.runnable is not None and cell.runnable.driver is None
        self._can_be_kept = not (cell.environment.python or is_script or cell.test)

    def load(self) -> Outcome | None:
        text = cache.load("verdicts", self._key) if self._can_be_kept else None
        if text is None:
            return None
        for placeholder, path in self._places():
            text = text.replace(placeholder, path)
        outcome = Outcome.from_json(json.loads(text))
        return outcome if outcome.has_its_files else None

    def store(self, outcome: Outcome) -> None:
        is_final = outcome.status in ("pass", "fail") or self._cell.needs is not Needs.ENGINE
        if (
            self._can_be_kept
            and is_final
            and not (outcome.timed_out or HINDERED in outcome.details)
        ):
            text = json.dumps(dataclasses.asdict(outcome))
            for placeholder, path in self._places():
                text = text.replace(path, placeholder)
            cache.store("verdicts", self._key, text)

    def _places(self) -> list[tuple[str, str]]:
        """Return a placeholder for each folder that a verdict may name, and the folder as JSON has it."""
        cell = self._cell
        models = [cell.model, cell.model and cell.model.own_adapter]
        models += [template.model if template else None for template in (cell.template, cell.base)]
        folders = [
            cache.root(),
            cache.worker_folder(),
            cell.runnable.path if cell.runnable else None,
        ]
        folders += [model.folder if model else None for model in models]
        # JSON text never holds a raw NUL.
        places = [(f"\0{n}\0", json.dumps(str(f))[1:-1]) for n, f in enumerate(folders) if f]
        return sorted(places, key=lambda place: -len(place[1]))
