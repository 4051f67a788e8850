"""Choose the tokenizer for given parsers, and find the parsers that fit a template."""

import contextlib
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_compat.core.errors import HarnessError, Untested
from vllm_compat.inputs.parsers import AUTO, series_having
from .faults import WHOLE, Exchange
from .server import Parsers
from .subject import Subject
from .trial import Trial

# With how many of the reasoning parsers that fit a tool parser is looked for.
REASONING_TRIES = 2
# A start with a real tokenizer takes seconds, so the search ends once this many parsers fit.
ENOUGH_WITH_REAL = 3


@dataclass
class Found:
    trial: Trial
    # By kind, the parsers that work in the place of the trial's, best first.
    fitting: dict[str, list[str]]


class Search:
    def __init__(self, subject: Subject, *, is_scouting: bool = False) -> None:
        """With `is_scouting`, generated tokenizers are used even where the model has one."""
        self.subject = subject
        self._tokenizers = subject.generated if is_scouting else subject.tokenizers
        needs_scout = subject.model_folder and not is_scouting
        self._scout = Search(subject, is_scouting=True) if needs_scout else None
        self.undecided: dict[Parsers, Untested] = {}
        self._trials: dict[tuple[Parsers, int], Trial] = {}

    def best(self, parsers: Parsers) -> Trial:
        """Return the trial with the tokenizer that suits best, since a generated one is a guess."""
        trials = []
        for number in range(len(self._tokenizers(parsers.tool is not None))):
            trials.append(trial := self._trial(parsers, number))
            if not (trial.error or _has_markup(trial)):
                break
        return min(trials, key=lambda t: (bool(t.error), is_broken(t), _has_markup(t)))

    def find(self, wanted: Parsers) -> Found | None:
        """Fill in each `auto` with the parser that has the fewest warnings."""
        names, fitting = self.subject.server.names, {}
        thinkers = [wanted.reasoning]
        if wanted.reasoning == AUTO:
            alone = self._fitting(Parsers(None, name) for name in names["reasoning"])
            thinkers = [trial.parsers.reasoning for trial in alone]
        tool = wanted.tool
        if tool == AUTO:
            callers: list[Trial] = []
            for reasoning in thinkers[:REASONING_TRIES]:
                callers = callers or self._fitting(
                    Parsers(name, reasoning) for name in names["tool"]
                )
            if not callers:
                return None
            tool, fitting["tool"] = callers[0].parsers.tool, [str(t.parsers.tool) for t in callers]
        if not (together := self._fitting(Parsers(tool, name) for name in thinkers)):
            return None
        if wanted.reasoning == AUTO:
            fitting["reasoning"] = [str(trial.parsers.reasoning) for trial in together]
        return Found(together[0], fitting)

    def nearest(self, wanted: Parsers) -> Trial:
        """Return the trial that came closest, of those that `find` made in vain."""
        failed = [
            (trial, trial.error.evidence)
            for (parsers, _), trial in self._trials.items()
            if parsers not in self.undecided and trial.error
            if wanted.reasoning == AUTO or parsers.reasoning == wanted.reasoning
        ]

        def closeness(trial: Trial, error: Exchange) -> tuple[int, ...]:
            is_read = error.aspect not in ("no-call", "swallowed-call", "leaked-reasoning")
            works_whole = error.chunk is not WHOLE
            progress = bool(trial.parsers.tool), not is_broken(trial), works_whole, is_read
            return *progress, *self._preference(trial.parsers)

        return max(failed, key=lambda pair: closeness(*pair))[0]

    def _fitting(self, choices: Iterable[Parsers]) -> list[Trial]:
        """Return the trials without an error, best first."""
        choices = list(choices)
        if self._scout is None or len(choices) <= ENOUGH_WITH_REAL:
            return self._ranked(choices)
        likely = [trial.parsers for trial in self._scout._ranked(choices)]
        fit = (trial for parsers in likely for trial in self._ranked([parsers]))
        return list(itertools.islice(fit, ENOUGH_WITH_REAL)) or self._ranked(choices)

    def _ranked(self, choices: list[Parsers]) -> list[Trial]:
        if not choices:
            return []
        count = len(self._tokenizers(choices[0].tool is not None))
        warnings: dict[Trial, int] = {}
        for number in range(count):
            for parsers in choices:
                try:
                    if not self._trial(parsers, number).error:
                        trial = self.best(parsers)
                        warnings[trial] = len(trial.fixed_faults)  # While its server runs.
                except Untested as stop:
                    self.undecided[parsers] = stop
            if warnings:
                break
        return sorted(
            warnings, key=lambda t: (-warnings[t], self._preference(t.parsers)), reverse=True
        )

    def _trial(self, parsers: Parsers, number: int) -> Trial:
        if (parsers, number) not in self._trials:
            tokenizer = self._tokenizers(parsers.tool is not None)[number]
            self._trials[parsers, number] = Trial(self.subject, parsers, tokenizer)
        return self._trials[parsers, number]

    def _preference(self, parsers: Parsers) -> tuple[int, int]:
        """Return a key that favours parsers named after the model, then those in most releases."""
        source = _letters(self.subject.source.rstrip("/").rpartition("/")[2])
        named = {kind: name for kind, name in vars(parsers).items() if name}
        likeness = sum(len(name) for name in named.values() if _letters(name) in source)
        with contextlib.suppress(HarnessError):
            return likeness, sum(series_having(*choice) for choice in named.items())
        return likeness, 0


def is_broken(trial: Trial) -> bool:
    """Return whether the parsers fail before they read anything."""
    return trial.error is not None and trial.error.evidence.aspect in ("start", "error")


def _has_markup(trial: Trial) -> bool:
    return not trial.error and any(f.evidence.aspect == "markup" for f in trial.plain_faults)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
