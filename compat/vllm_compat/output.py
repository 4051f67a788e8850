"""Gather judged cells, and keep the output folder up to date."""

from __future__ import annotations

import threading
import time
from pathlib import Path
from typing import Any

from .folder import ResultsFolder
from .results import Results, Shard
from .session import Judged

# Saving may take this share of a run, however many cells it has.
SAVING_SHARE = 0.05


class Output:
    def __init__(self, folder: Path, shard: Shard | None = None) -> None:
        self.folder = folder
        self.triage: dict[str, Any] | None = None
        self._shards = [shard] if shard else []
        self._judged: list[tuple[int, Judged]] = []
        self._lock = threading.Lock()
        self._next_save = 0.0
        self._folder = ResultsFolder(folder)

    def add(self, position: int, judged: Judged) -> None:
        """`position` is the cell's place in the plan, so the order of finishing leaves no trace."""
        with self._lock:
            self._judged.append((position, judged))
            started = time.monotonic()
            if started >= self._next_save:
                self.save()
                self._next_save = started + (time.monotonic() - started) / SAVING_SHARE

    def save(self) -> Results:
        results = Results(triage=self.triage, shards=self._shards, is_partial=bool(self._shards))
        files: dict[str, str] = {}
        copies: dict[str, str] = {}
        for _, judged in sorted(self._judged, key=lambda entry: entry[0]):
            results.add(judged.result, judged.outcome.findings)
            if judged.environment and judged.environment not in results.environments:
                results.environments.append(judged.environment)
            for kept, new in ((files, judged.outcome.files), (copies, judged.outcome.copies)):
                kept.update({name: value for name, value in new.items() if name not in kept})
        self._folder.write(results, files, copies)
        return results
