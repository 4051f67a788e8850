"""A script carries any text within itself, unchanged and without running it."""

import subprocess
import sys

import pytest

from vllm_compat.checks.script import Script
from vllm_compat.core.results import Outcome

TEXTS = {
    "empty": "",
    "a/b.jinja": "x \rraise SystemExit(7)\r\n#: other\n#|\\n\x00\x0c\u2028é 🦉\n\n",
    "odd\nname": "# /// script\n# ///",
}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_texts_come_back_whole_however_the_script_is_saved(tmp_path, newline):
    script, outcome = Script([], texts=TEXTS), Outcome("fail", "")
    script.add(
        f"print(ascii({{name: (PACKED / name).read_bytes().decode() for name in {[*TEXTS]!r}}}))"
    )
    (tmp_path / "s.py").write_text(
        outcome.files[script.write("f", "s", "", outcome)], newline=newline
    )
    printed = subprocess.check_output([sys.executable, "-I", tmp_path / "s.py"], text=True)
    assert (printed.strip(), [*outcome.files]) == (ascii(TEXTS), ["f/s.py"])


def test_a_token_is_hidden_before_the_text_is_escaped():
    script, outcome = Script([], texts={"a": "\tsk-" + "a" * 30}), Outcome("fail", "")
    assert "a" * 30 not in outcome.files[script.write("f", "s", "", outcome)]
