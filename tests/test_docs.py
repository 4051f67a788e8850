"""What can be told about the docs without running them. `.ci/docs.py` runs them."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_compat.cli import _parse

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text()
    for block in re.findall(r"(?ms)^```sh\n(.*?)^```", text):
        for arguments in re.findall(r"(?m)(?:^|&& )vllm-compat (.*)", block):
            assert _parse(shlex.split(arguments.partition(" < ")[0], comments=True)).command
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_what_follows_from_the_code_is_up_to_date():
    """Run .ci/generate.py if this fails."""
    for path, content in runpy.run_path(ROOT / ".ci/generate.py")["generated"](ROOT).items():
        assert path.read_text() == content, path


def test_the_manual_builds_offline_with_every_page_in_its_menu(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert not re.search(r"""<(script|link)[^>]*=.https?:""", (tmp_path / "index.html").read_text())
