"""The page in real Chromium."""

import pytest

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
        "uv run repro/",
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
    expect(page.get_by_role("dialog").locator("h3")).to_contain_text(HOSTILE)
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
    page.get_by_label("Model or client").fill("m399")
    assert names(page) == ["m399"]
