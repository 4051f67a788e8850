"""Show progress on standard error: as bars on a terminal, and as plain lines elsewhere."""

import contextlib
import sys
from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from vllm_compat.core import progress
from vllm_compat.report.content import inert, printable

BAR_WIDTH = 24


def are_drawn() -> bool:
    return sys.stderr.isatty() and not Console(stderr=True).is_dumb_terminal


def say(text: str) -> None:
    print(inert(printable(text)), file=sys.stderr, flush=True)


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Draw the running steps as bars, beneath any lines that are said, and erase them at the end."""
    if not are_drawn():
        yield
        return
    console = Console(stderr=True)
    with Live(console=console, get_renderable=_bars, transient=True, redirect_stdout=False):
        yield


def _bars() -> RenderableType:
    table = Table.grid(padding=(0, 1))
    table.add_column(width=BAR_WIDTH)
    table.add_column(no_wrap=True)
    table.add_column(overflow="ellipsis")
    for step in progress.running():
        table.add_row(*_row(step))
    return table


def _row(step: progress.Step) -> Iterable[RenderableType]:
    done, total = step.measure(), step.total
    amount = f"{done:.0f}/{total:.0f}" if total else ""
    if step.is_bytes:
        amount = f"{done / 1e9:.1f}" + (f" of about {total / 1e9:.1f}" if total else "") + " GB"
    bar = ProgressBar(total or None, done, BAR_WIDTH)
    return bar, Text(amount), Text(printable(step.title), no_wrap=True)
