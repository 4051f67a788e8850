"""The folder that results go to, in every format."""

import json
import shutil
from pathlib import Path

from vllm_compat.core.errors import HarnessError, UsageError
from vllm_compat.core.files import write_atomically
from vllm_compat.core.results import PATCHES, RESULTS_FILE, Results
from vllm_compat.core.secrets import without_tokens
from . import content, html, junit, markdown, sarif
from .downloads import Downloads

MARKDOWN_FILE = "results.md"
HTML_FILE = "results.html"
JUNIT_FILE = "results.junit.xml"
SARIF_FILE = "results.sarif"
TEXT_SUFFIXES = (".json", ".py", ".jinja", ".txt", ".yaml", ".yml", ".toml", ".md")
# How each file of ours begins.
OPENINGS = {
    RESULTS_FILE: '{\n "schema":',
    MARKDOWN_FILE: markdown.TITLE,
    HTML_FILE: html.OPENING,
    JUNIT_FILE: junit.OPENING,
    SARIF_FILE: sarif.OPENING,
}


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        """Make the folder. One that cannot be written, or has somebody else's results, is refused now."""
        self.path = path
        self._written: dict[str, str] = {}
        self._copied: dict[str, str] = {}
        try:
            path.mkdir(parents=True, exist_ok=True)
            for name, opening in OPENINGS.items():
                if (path / name).exists() and not _begins_with(path / name, opening):
                    raise UsageError(
                        f"{str(path / name)!r} was not written by vllm-compat; choose another --out."
                    )
        except OSError as error:
            raise UsageError(f"Cannot write to {str(path)!r}: {error.strerror}.") from None

    def write(self, results: Results, files: dict[str, str], copies: dict[str, str]) -> None:
        """Write every format, the texts in `files` and the files in `copies`, each under its path."""
        try:
            # First, so that a full disk costs a report before it costs a verdict.
            self._put(RESULTS_FILE, json.dumps(results.as_json(), indent=1) + "\n")
            for name, source in copies.items():
                self._copy(name, source)
            for name, text in files.items():
                self._put(name, text)
            self._put(MARKDOWN_FILE, markdown.render(results))
            self._put(HTML_FILE, html.render(results, Downloads(self.path, {*files, *copies})))
            self._put(JUNIT_FILE, junit.render(results))
            # One from an earlier run must not outlive its findings.
            if any(map(content.has_places, results.cells)) or (self.path / SARIF_FILE).exists():
                self._put(SARIF_FILE, sarif.render(results))
        except OSError as error:
            raise HarnessError(
                f"Cannot write the results to {str(self.path)!r}: {error.strerror}."
            ) from None

    def _put(self, name: str, text: str) -> None:
        if self._written.get(name) != text:
            is_patch = name.startswith(f"{PATCHES}/")
            write_atomically(self.path / name, text if is_patch else without_tokens(text))
            self._written[name] = text

    def _copy(self, name: str, source: str) -> None:
        target = self.path / name
        if self._copied.get(name) != source and not (target.exists() and target.samefile(source)):
            if target.suffix in TEXT_SUFFIXES:
                # Latin-1 keeps every byte.
                text = without_tokens(Path(source).read_bytes().decode("latin-1"))
                write_atomically(target, text.encode("latin-1"))
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
            self._copied[name] = source


def _begins_with(path: Path, opening: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(opening)) == opening.encode()
