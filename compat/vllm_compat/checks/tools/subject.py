"""A template, and the tokenizers with which it may be served."""

import copy
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_compat.checks import blame
from vllm_compat.checks.model.miniature.folder import ModelFolder
from vllm_compat.core.crash import Crash
from vllm_compat.core.errors import HarnessError, Untested
from vllm_compat.core.results import Outcome
from vllm_compat.inputs.models import Model
from vllm_compat.inputs.templates import choose_variant, template_of
from vllm_compat.matrix.cells import Cell
from vllm_compat_worker.protocol import WORD, TokenizerDesign, Written
from vllm_compat_worker.serving.differences import reply_differences
from . import instructions, markers
from .server import BLANK, Parsers, Server, Setup
from .turns import ANSWER, PLAIN_CALL, QUESTION, REASONING, turn_of, unusual_calls
from .writing import Writer

CONTROL_TEMPLATE = "{{ messages[0].content }}:"


@dataclass(frozen=True, eq=False)
class Tokenizer:
    folder: Path
    design: TokenizerDesign | None = None  # None for the model's tokenizer.


class Subject:
    """What a cell judges. `outcome` gathers the notes and gaps of all its trials."""

    def __init__(self, cell: Cell, server: Server) -> None:
        self.server, self.outcome = server, Outcome("pass", "", details={"notes": []})
        model = cell.model or (cell.template.model if cell.template else None)
        owner = cell.template or model
        self.source = owner.source if owner else ""
        template = cell.template or (template_of(model) if model else None)
        self._variants = template.variants if template else {}
        if not self._variants:
            raise Untested("There is no chat template to show what the model writes.")
        # None where a generated tokenizer has to stand in.
        self.model_folder = self._lay_out(model) if model and model.has_tokenizer else None
        self.writer = functools.cache(self._writer)
        self.generated = functools.cache(self._generated)

    def copying_past_calls(self) -> "Subject":
        """Return the subject whose model writes calls as past ones are printed."""
        other = copy.copy(self)
        other.writer = functools.cache(functools.partial(other._writer, obeys_prompt=False))
        other.generated = functools.cache(other._generated)
        return other

    def _writer(self, with_tools: bool, obeys_prompt: bool = True) -> Writer:
        source = choose_variant(self._variants, {"tools": [] if with_tools else None}) or ""
        folder = self.model_folder.folder if self.model_folder else self.server.generated(BLANK)
        writer = Writer(source, functools.partial(self.server.render, folder), with_tools)
        if with_tools and obeys_prompt:
            writer.form = instructions.other_form(writer.prompt, writer.plain_call)
        return writer

    def tokenizers(self, with_tools: bool) -> list[Tokenizer]:
        if self.model_folder:
            return [Tokenizer(self.model_folder.folder)]
        return self.generated(with_tools)

    def _generated(self, with_tools: bool) -> list[Tokenizer]:
        """Return up to three guesses at the tokenizer.

        A template does not say which of its markers are special, or which others are tokens.
        """
        designs = _designs(self.writer(with_tools), self.server.parser_markers)
        return [Tokenizer(self.server.generated(design), design) for design in designs]

    def require_control(self, with_tools: bool) -> None:
        """Raise unless the server passes plain text on without parsers, which are else blameless."""
        folder = self.tokenizers(with_tools)[0].folder
        request = {"messages": [{"role": "user", "content": QUESTION}]}
        written: Written = {"text": ANSWER, "thinking": "", "turn": turn_of(text=ANSWER)}
        setup = Setup(folder, CONTROL_TEMPLATE, Parsers())
        try:
            reply = self.server.send(setup, request, written, 1)
            trouble = "; ".join(reply_differences(request, written, reply).values())
        except Crash as crash:
            if crash.ending:
                raise
            blame.rule_out_own_trouble(crash)
            trouble = str(crash)
        if trouble and self.model_folder is None:
            raise HarnessError(f"The server does not work here even without parsers ({trouble}).")
        if trouble:
            raise Untested(
                f"With this model's files the server does not work here, even without parsers "
                f"({trouble}). Name its template's file alone to use a generated tokenizer."
            )

    def _lay_out(self, model: Model) -> ModelFolder | None:
        try:
            laid_out = self.server.laid_out(model)
            self.server.open_tokenizer(laid_out.folder)
        except Crash as crash:
            if crash.ending:
                raise
            blame.rule_out_own_trouble(crash)
            self.outcome.add_gap("tokenizer", f"Its tokenizer does not load here ({crash}).")
            return None
        return laid_out


def _designs(writer: Writer, of_parsers: list[str]) -> Iterator[TokenizerDesign]:
    turns = [turn_of(text=ANSWER), turn_of(PLAIN_CALL)]
    turns += [{**turn, "reasoning": REASONING} for turn in turns]
    plain = [written for t in turns for mode in writer.modes if (written := writer.write(t, mode))]
    thought = REASONING if writer.must_think(None) else ""
    others = [writer.write({**case.turn, "reasoning": thought}) for case in unusual_calls(None)]
    sample = "\0".join(dict.fromkeys(w["text"] for w in [*plain, *filter(None, others)]))
    known = markers.tokens_in("\0".join([sample, writer.prompt_end(None) or "", writer.source]))
    stops = {
        last: None
        for written in plain
        if (last := markers.last_in(written["text"]))
        # A call's closing marker is not the turn's end.
        if not (written["turn"]["calls"] and markers.CLOSING.search(last))
    }
    tokens = list(dict.fromkeys([*known, *stops]))
    pieces = re.split(
        "|".join(map(re.escape, ["\0", *sorted(tokens, key=len, reverse=True)])), sample
    )
    words = (word for piece in pieces for word in re.findall(WORD, piece))
    first: TokenizerDesign = {
        "markers": tokens,
        "special": [],
        "stops": list(stops),
        "words": list(dict.fromkeys(words)),
    }
    yield first
    unwritten = [marker for marker in of_parsers if marker not in sample and marker not in known]
    yield {**first, "markers": [*first["markers"], *unwritten]}
    if special := [m for m in known if markers.is_barred(m) and m in sample and m not in stops]:
        yield {**first, "special": special}
