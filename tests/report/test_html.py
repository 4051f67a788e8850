"""The page in real Chromium."""

import subprocess
import sys

import pytest

from browser_fixtures import assert_usable, download_reproduction, on_each_screen
from vllm_compat.checks.script import Script
from vllm_compat.core.results import CellResult, Outcome, Results
from vllm_compat.report import downloads
from vllm_compat.report.folder import ResultsFolder

pytestmark = pytest.mark.slow

# `pytest -m cpu` collects this file too, and needs no test extras.
expect = pytest.importorskip("playwright.sync_api").expect

HOSTILE = "</script><img src=x onerror=alert(1)> <!-- $data `x` & #a=b"


@pytest.fixture(scope="module")
def small(save, crash):
    fix = {"summary": "Pass a task.", "verified": True, "serve": "vllm serve m --task classify"}
    cause = crash(fix=fix, details={"diff": "-tools\n+nothing"})
    releases = ("0.8.5", "0.10.1", "0.11.0", "0.35.0")
    table = {("reward", release): cause if release == "0.8.5" else "pass" for release in releases}
    table.update({("chat", release): "pass" for release in releases})
    return save(
        {
            **table,
            ("later", "0.35.0"): "untested",
            (HOSTILE, "0.8.5"): crash(HOSTILE, message=HOSTILE),
        }
    )


def names(page):
    return page.locator("tbody th").all_text_contents()


def test_it_opens_on_ranges_and_causes(visit, small):
    page = visit(small)
    expect(page.locator("tbody tr").first).to_contain_text("works 0.10.1, 0.11.0, 0.35.0")
    expect(page.locator("#causes article")).to_have_count(2)
    assert page.locator("tbody tr").first.locator("a").all_inner_texts()[:2] == ["✕ fail", "✓ pass"]


def test_a_partial_pass_and_an_unsupported_cells_fix_are_shown(visit, save):
    gaps = [{"name": "images", "reason": "No processor could be made."}]
    page = visit(save({("m", "0.8.5"): "pass"}, not_covered=gaps))
    expect(page.locator("tbody tr")).to_contain_text("works in part 0.8.5")
    page.get_by_label("m, load, vLLM 0.8.5: partial").click()
    expect(page.get_by_role("dialog")).to_contain_text("images: No processor could be made.")
    fix = {"summary": "Use 0.9.2.", "verified": True}
    page = visit(save({("m", "0.8.5"): "unsupported"}, details={"fix": fix}, named=True))
    expect(page.locator("#answer")).to_contain_text("is unsupported")
    page.get_by_label("m, load, vLLM 0.8.5").click()
    expect(page.get_by_role("dialog")).to_contain_text("Verified fixUse 0.9.2.")


@on_each_screen
def test_filters(visit, small):
    page = visit(small)
    page.get_by_label("Model or client").fill("CHAT")
    assert (names(page), page.locator("#causes article").count()) == (["chat"], 0)
    page.get_by_label("Model or client").fill("")
    page.locator("#check").select_option("load")
    page.locator("#status").select_option("untested")
    assert names(page) == ["later"]
    page.locator("#status").select_option("")
    page.get_by_label("Only rows that differ").check()
    assert names(page) == ["reward"]


def test_a_cell_opens_its_evidence_and_has_a_link(visit, small):
    page = visit(small)
    page.get_by_label("reward, load, vLLM 0.8.5").click()
    panel = page.get_by_role("dialog")
    for text in (
        "KeyError: 'score'",
        "run on the CPU",
        "+nothing",
        "Verified fix",
        "uv run repro.py",
    ):
        expect(panel).to_contain_text(text)
    panel.locator(".block", has_text="vllm serve").get_by_role("button").click()
    assert page.evaluate("navigator.clipboard.readText()") == "vllm serve m --task classify"
    expect(visit(page.url).get_by_role("dialog")).to_contain_text("reward: load on vLLM 0.8.5")


def test_the_keyboard_reaches_a_cell_and_comes_back(visit, small):
    page = visit(small)
    page.get_by_label("Only rows that differ").focus()
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_contain_text("chat: load on vLLM 0.10.1")
    page.keyboard.press("Escape")
    expect(page.get_by_label("chat, load, vLLM 0.10.1")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_visible()


def test_users_text_stays_text(visit, small):
    page = visit(small)
    page.locator("tbody tr").last.locator("a").click()
    expect(page.get_by_role("dialog").locator("article h3")).to_contain_text(HOSTILE)
    assert (names(page)[-1], page.locator("img").count()) == (HOSTILE, 0)


def test_it_follows_the_colour_scheme(visit, small):
    page, colours = visit(small), set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


def test_ten_thousand_cells_are_shown_a_page_at_a_time_and_searched_whole(visit, save):
    page = visit(
        save({(f"m{row}", f"0.{minor}.0"): "pass" for row in range(400) for minor in range(25)})
    )
    first = len(names(page))
    page.get_by_role("button", name="Show more").click()
    assert len(names(page)) == 2 * first < 400
    assert len(names(visit(page.url))) == 2 * first
    page.get_by_label("Model or client").fill("m399")
    assert names(page) == ["m399"]


@on_each_screen
def test_the_address_holds_the_view_and_going_back_restores_it(visit, small):
    page = visit(small)
    page.get_by_label("Model or client").press_sequentially("rew")
    page.locator("#status").select_option("fail")
    page.locator("#on").select_option("0.8.5")
    page.get_by_label("reward, load, vLLM 0.8.5").click()
    copy = visit(page.url)
    expect(copy.get_by_role("dialog")).to_contain_text("reward: load on vLLM 0.8.5")
    copy.keyboard.press("Escape")
    expect(copy.locator("tbody td.cell")).to_have_count(1)
    expect(copy.get_by_label("Model or client")).to_have_value("rew")
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator("#on")).to_have_value("0.8.5")
    for _ in range(2):
        page.go_back()
    expect(page.locator("#status")).to_have_value("")
    assert names(page) == ["reward"]
    page.go_back()
    expect(page.locator("tbody th")).to_have_count(4)
    page.go_forward()
    expect(page.get_by_label("Model or client")).to_have_value("rew")


@on_each_screen
def test_the_verdicts_are_in_view_at_once(visit, small, screen):
    page = visit(small)
    cell = page.get_by_label("reward, load, vLLM 0.35.0")
    expect(cell).to_be_in_viewport(ratio=1)
    assert ("0.35.0" in cell.inner_text()) == (screen["width"] < 600)
    assert_usable(page)
    page.get_by_label("reward, load, vLLM 0.8.5").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    assert_usable(page)


@on_each_screen
def test_why_there_is_no_verdict_is_said_whole_and_its_terms_are_explained(visit, save):
    reason = (
        "No faithful miniature can be made, " + "since the reason is long, " * 30 + "so pin one."
    )
    page = visit(save({("m", "0.8.5"): "untested", ("n", "0.8.5"): "pass"}, reason=reason))
    page.locator("#status").select_option("no verdict")
    assert (names(page), page.locator("#reasons p").first.inner_text()) == (
        ["m"],
        f"untested{reason}",
    )
    expect(page.locator("#terms")).to_contain_text("own config with smaller sizes")
    page.get_by_label("m, load, vLLM 0.8.5").click()
    for text in (reason, "It could not be checked here", "own config with smaller sizes"):
        expect(page.get_by_role("dialog")).to_contain_text(text)
    expect(page.get_by_role("dialog")).not_to_contain_text("plain PyTorch")
    assert_usable(page)


@pytest.fixture
def with_script(tmp_path, crash):
    """Write a page whose finding has a script that imports the worker's code, and return both."""

    def write(needs_model):
        (finding,), outcome, results = crash(), Outcome("fail", "Why."), Results()
        script = Script(["dependencies = []"], texts={"note.txt": "within"})
        script.add("new_folder()", "text = (PACKED / 'note.txt').read_text()")
        if needs_model:
            (tmp_path / "vocabulary").write_bytes(b"\xff beside")
            script.copies["model/vocabulary"] = tmp_path / "vocabulary"
            script.add("text += (BESIDE / 'model/vocabulary').read_text('latin-1')")
        script.add("sys.exit(ascii(text))").attach(finding, outcome)
        cell = CellResult(
            "a", "load", "fail", "Why.", "0.8.5", "cpu", row="m", findings=[finding.id]
        )
        results.add(cell, [finding])
        ResultsFolder(tmp_path / "out").write(results, outcome.files, outcome.copies)
        (tmp_path / "empty").mkdir()
        return tmp_path / "out", {"id": finding.id}

    return write


def errors_of(script):
    return subprocess.run([sys.executable, "-IS", script], capture_output=True, text=True).stderr


@on_each_screen
def test_a_copied_script_runs_by_itself(visit, with_script, tmp_path):
    out, finding = with_script(needs_model=False)
    page = visit(out)
    script = download_reproduction(page, finding, tmp_path / "empty")
    assert (script.name, errors_of(script)) == ("repro.py", "'within'\n")
    page.get_by_role("button", name="Copy the script").click()
    page.get_by_text("The script", exact=True).click()
    expect(page.locator("details pre").last).to_contain_text("def new_folder")
    shown = page.locator("details pre").last.text_content()
    assert page.evaluate("navigator.clipboard.readText()") == script.read_text() == shown


@on_each_screen
def test_a_script_that_needs_model_files_comes_as_one_archive(visit, with_script, tmp_path):
    out, finding = with_script(needs_model=True)
    page = visit(out)
    assert (
        errors_of(download_reproduction(page, finding, tmp_path / "empty"))
        == "'within\\xff beside'\n"
    )
    expect(page.get_by_role("button", name="Copy the script")).to_have_count(0)


def test_what_is_too_large_for_the_page_is_left_in_the_folder(visit, with_script, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_BYTES", 100)
    out, finding = with_script(needs_model=True)
    page = visit(f"{(out / 'results.html').as_uri()}#finding={finding['id']}")
    expect(page.get_by_role("dialog")).to_contain_text(f"uv run repro/{finding['id']}/repro.py")
    expect(page.get_by_role("button", name="Download")).to_have_count(0)
