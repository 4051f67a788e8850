"""Gather judged cells, and keep the output folder up to date."""

from __future__ import annotations

import json
import shutil
import threading
import time
from pathlib import Path
from typing import Any

from .errors import HarnessError, UsageError
from .files import write_atomically
from .reports import markdown, sarif
from .results import Results
from .session import Judged

RESULTS_FILE = "results.json"
MARKDOWN_FILE = "results.md"
SARIF_FILE = "results.sarif"
# Saving may take this share of a run, however many cells it has.
SAVING_SHARE = 0.05


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.triage: dict[str, Any] | None = None
        self._judged: list[tuple[int, Judged]] = []
        self._lock = threading.Lock()
        self._next_save = 0.0
        self._written: dict[str, str] = {}
        self._claim()

    def _claim(self) -> None:
        """Fail now rather than after an hour, and never write over somebody else's file."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            openings = {
                RESULTS_FILE: '{\n "schema":',
                MARKDOWN_FILE: markdown.TITLE,
                SARIF_FILE: sarif.OPENING,
            }
            for name, opening in openings.items():
                path = self.folder / name
                if path.exists() and not path.read_bytes().startswith(opening.encode()):
                    raise UsageError(
                        f"{str(path)!r} was not written by vllm-compat; choose another --out."
                    )
        except OSError as error:
            raise UsageError(f"Cannot write to {str(self.folder)!r}: {error.strerror}.") from None

    def add(self, position: int, judged: Judged) -> None:
        """`position` is the cell's place in the plan, so the order of finishing leaves no trace."""
        with self._lock:
            self._judged.append((position, judged))
            started = time.monotonic()
            if started >= self._next_save:
                self.save()
                self._next_save = started + (time.monotonic() - started) / SAVING_SHARE

    def save(self) -> Results:
        results = Results(triage=self.triage)
        files: dict[str, str] = {}
        copies: dict[str, str] = {}
        for _, judged in sorted(self._judged, key=lambda entry: entry[0]):
            results.add(judged.result, judged.outcome.findings)
            if judged.environment and judged.environment not in results.environments:
                results.environments.append(judged.environment)
            for kept, new in ((files, judged.outcome.files), (copies, judged.outcome.copies)):
                kept.update({name: value for name, value in new.items() if name not in kept})
        files[MARKDOWN_FILE] = markdown.render(results)
        if any(cell.check == "signature" for cell in results.cells):
            files[SARIF_FILE] = sarif.render(results)
        files[RESULTS_FILE] = json.dumps(results.as_json(), indent=1) + "\n"
        try:
            for name, source in copies.items():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, self.folder / name)
            for name, text in files.items():
                if self._written.get(name) != text:
                    write_atomically(self.folder / name, text)
            self._written = files
        except OSError as error:
            raise HarnessError(
                f"Cannot write the results to {str(self.folder)!r}: {error.strerror}."
            ) from None
        return results
