"""The report as a person sees it."""

import contextlib
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

from vllm_compat.core.results import CellResult, Finding, Results
from vllm_compat.report import terminal

COMMAND = "vllm serve m " + " ".join(f"--option-{n} [bold]{n}" for n in range(12))


def cell(check, status, vllm="0.8.5", **fields):
    return CellResult(f"{check}{vllm}", check, status, "Why.", vllm, "cpu", row="m", **fields)


@pytest.mark.parametrize(
    ("second", "label"),
    [("pass", "pass"), ("untested", "untested: template"), ("fail", "FAIL: template")],
)
def test_only_what_passed_every_check_is_called_a_pass(tmp_path, second, label):
    text = terminal.render(
        Results(cells=[cell("load", "pass"), cell("template", second)]), tmp_path
    )
    assert re.split(r"  +", text.splitlines()[1]) == ["m", "load, template", label]


def test_a_warning_takes_a_line_until_more_is_asked_for(tmp_path):
    results = Results()
    warning = Finding.of("load.crash", 1, "warning", "vllm", message="Odd.", repro="repro/a.py")
    results.add(cell("load", "pass", findings=[warning.id], covered=["arithmetic"]), [warning])
    brief, full = (terminal.render(results, tmp_path, is_verbose) for is_verbose in (False, True))
    assert "\nwarning: Odd. (m)\n\n" in brief
    for words in ("repro/a.py", "The passes cover"):
        assert (words in brief, words in full) == (False, True)


def test_what_a_pass_left_open_is_said_without_asking(tmp_path):
    undecided = {"undecided": 2, "undecided_at": ["a.py:3 mask"]}
    cells = [cell("signature", "pass", details=undecided)]
    text = terminal.render(Results(cells=cells), tmp_path)
    assert "up to 2 of its uses of vLLM could not be decided, such as a.py:3" in text


def test_the_ids_of_conversations_are_left_to_verbose(tmp_path):
    refusals = {"capabilities": {"no-call-id": "refused", "tools": "ok"}}
    results = Results(cells=[cell("template", "pass", details=refusals)])
    brief, full = (terminal.render(results, tmp_path, is_verbose) for is_verbose in (False, True))
    assert ("no-call-id" in brief, "refused: no-call-id" in full) == (False, True)


def test_releases_that_do_not_fit_across_become_ranges(tmp_path):
    cells = [
        cell("load", "pass" if n < 20 else "unsupported", f"0.{n}.0", follows=f"0.{n - 1}.0")
        for n in range(30)
    ]
    text = terminal.render(Results(cells=cells), tmp_path)
    assert re.search(r"pass +0.0.0 to 0.19.0\n +unsupported +0.20.0 to 0.29.0", text)


def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    variables = {**os.environ, "COLUMNS": "60", "TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=theirs, stderr=theirs, env=variables
    ):
        os.close(theirs)
        data = b""
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                data += chunk
    return re.sub(r"\x1b\[[\d;?]*\w", "", data.decode()).replace("\r", "")


def test_a_narrow_terminal_never_breaks_a_command(save, crash, tmp_path):
    fix = {"summary": "Set them. " * 20, "serve": COMMAND, "verified": True}
    folder, out = save({("m", "0.8.5"): crash(fix=fix)}), tmp_path / "a b"
    lines = on_terminal("-m", "vllm_compat", "report", folder, "--out", out).splitlines()
    serve, repro, _ = (line for line in lines if len(line) > 60)
    assert serve.endswith(COMMAND)
    assert os.path.exists(shlex.split(repro)[-1])


SLOW_STEP = """
import time
from vllm_compat.cli import bars
from vllm_compat.core import progress
with bars.drawing(), progress.showing(progress.Step("installing [x]", lambda: 1e9, 4e9, True)):
    bars.say("a line")
    time.sleep(1)
"""


def test_bars_are_drawn_only_on_a_terminal():
    assert "1.0 of about 4.0 GB installing [x]" in on_terminal("-c", SLOW_STEP)
    assert (
        subprocess.run([sys.executable, "-c", SLOW_STEP], capture_output=True).stderr == b"a line\n"
    )
