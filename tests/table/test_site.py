"""The site in real Chromium."""

import json
import re

import pytest
from test_families import HUB_IDS

from browser_fixtures import assert_usable, on_each_screen
from vllm_compat.table import answers, comparison, records, search, site

pytestmark = pytest.mark.slow

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture
def address(table, tmp_path):
    site.write(table, tmp_path)
    return (tmp_path / "index.html").as_uri()


def test_a_name_is_found_however_it_is_spelt(visit, address):
    page = visit(address)
    expect(page.locator("tbody tr")).to_have_count(3)
    page.get_by_label("Name", exact=True).fill("HOOT=1")
    expect(page.locator("tbody th")).to_have_text(["--hootserver flag, in: 0.1, 0.2"])
    page.locator("#only").select_option("variable")
    expect(page.locator("#count")).to_have_text("0 names")


def test_each_cell_has_a_link_with_its_evidence(visit, address):
    page = visit(address)
    page.get_by_label("Owl on 0.5: failed").click()
    panel = visit(page.url).get_by_role("dialog")
    for text in ("</script><b>No head.", "--task x", "ran on the CPU on 2026-01-01", "--vllm 0.5"):
        expect(panel).to_contain_text(text)
    panel.get_by_label("Owl on 0.3: not run").click()
    expect(panel).to_contain_text("Whether it runs right is not recorded")
    panel.get_by_role("button", name="Close").click()
    expect(panel).to_be_hidden()


def test_what_is_unknown_is_never_drawn_as_a_no(visit, address):
    page = visit(address)

    def look(label):
        cell = page.get_by_label(label)
        return cell.evaluate("e => getComputedStyle(e).color"), cell.inner_text()[0]

    colours, signs = zip(look("Owl on 0.5: failed"), look("--hoot on 0.4: lacks it"), strict=True)
    for label in ("Wren on 0.2: not run", "Wren on 0.4: not listed", "Wren on 0.5: no verdict"):
        colour, sign = look(label)
        assert (colour in colours, sign in signs) == (False, False), label


@pytest.fixture(scope="module")
def shipped():
    return records.load()


@pytest.fixture(scope="module")
def published(shipped, tmp_path_factory):
    site.write(shipped, folder := tmp_path_factory.mktemp("site"))
    return (folder / "index.html").as_uri()


def ask(page, text):
    page.get_by_label("Name", exact=True).fill(text)
    return page.locator("tbody th a").all_text_contents()


@on_each_screen
def test_a_model_is_found_by_its_name_or_hub_id(visit, published):
    page = visit(published)
    for text, architecture, said in (
        ("Llama-3.1-8B-Instruct", "LlamaForCausalLM", "A guess by family"),
        ("Qwen3.5", "Qwen3_5ForConditionalGeneration", "A guess by family"),
        ("https://huggingface.co/Qwen/Qwen3-8B", "Qwen3ForCausalLM", "as an example"),
        ("Qwen/Qwen3-8B", "Qwen3ForCausalLM", "as an example"),
    ):
        assert ask(page, text)[0] == architecture
        expect(page.locator("tbody th").first).to_contain_text(said)
    cell = page.get_by_label("Qwen3ForCausalLM on 0.11.0: ran right", exact=True)
    expect(cell).to_be_in_viewport()
    assert_usable(page)
    cell.click()
    for text in ("first release0.8.4", "--tool-call-parser hermes", "Qwen/Qwen3-8B --vllm 0.11.0"):
        expect(page.get_by_role("dialog")).to_contain_text(text)
    assert_usable(page)


@on_each_screen
def test_models_come_before_a_parser_of_their_name(visit, published):
    found = ask(visit(published), "Qwen3")
    assert (found[:2], "qwen3" in found) == (["Qwen3ForCausalLM", "Qwen3MoeForCausalLM"], True)


@on_each_screen
def test_a_flag_is_found_in_any_spelling(visit, published):
    page = visit(published)
    for text in (
        "--max-model-len=4096",
        "--max-model-len 4096",
        "max_model_len=4096,",
        '- "--max-model-len"',
    ):
        assert ask(page, text)[0] == "--max-model-len", text
    assert ask(page, "--chat-template ./a/b.jinja")[0] == "--chat-template"
    assert ask(page, "export VLLM_USE_V1=0")[0] == "VLLM_USE_V1"
    assert ask(page, "-O3") == ["-O"]
    expect(page.get_by_label("-O on 0.36.0: has it")).to_be_visible()
    assert ask(page, "--config")[0] == "--config"
    page.get_by_role("link", name="--config", exact=True).click()
    for release in ("0.6.3", "0.7.2"):
        expect(page.get_by_label(f"--config on {release}: has it")).to_be_attached()


@on_each_screen
def test_a_config_stands_for_its_architecture_and_stays_out_of_the_address(
    visit, published, tmp_path
):
    page, config = (
        visit(published),
        {"_name_or_path": "/secret", "architectures": ["GPT2LMHeadModel"]},
    )
    assert ask(page, json.dumps(config, indent=2))[0] == "GPT2LMHeadModel"
    assert page.url.endswith("#q=GPT2LMHeadModel")
    (tmp_path / "config.json").write_text('{"architectures": ["OwlForCausalLM"]}', "utf-8-sig")
    page.locator("#file").set_input_files(tmp_path / "config.json")
    expect(page.locator("#notice")).to_contain_text("may still run through")
    assert ask(page, '{"model_type": "llama"}')
    expect(page.locator("#notice")).to_contain_text("names no architectures")


@on_each_screen
def test_what_changed_and_what_fails_are_one_link_away(visit, published, shipped):
    page, newest = visit(published), list(shipped.runs)[-1]
    page.get_by_role("link", name="Compare two releases").click()
    page.locator("#from").select_option("0.11.0")
    expect(page.locator("#changes h2")).to_have_text(list(comparison.TITLES))
    expect(visit(page.url).locator("#changes")).to_contain_text(
        "guided_json → structured_outputs.json"
    )
    assert_usable(page)
    page.get_by_role("link", name=f"What fails on {newest}").click()
    failing = [name for name, one in shipped.runs[newest].verdicts.items() if one.status == "fail"]
    expect(page.locator("tbody th a")).to_have_text(sorted(failing, key=str.lower))
    page.go_back()
    expect(page.locator("#from")).to_have_value("0.11.0")


@on_each_screen
def test_why_there_is_no_verdict_is_a_whole_sentence_with_its_terms(visit, published, shipped):
    reasons = {one.reason for run in shipped.runs.values() for one in run.verdicts.values()}
    assert [reason for reason in reasons if reason.endswith("...")] == []
    page = visit(f"{published}#q=MolmoForCausalLM")
    page.get_by_label("MolmoForCausalLM on 0.36.0: no verdict").click()
    for text in ("showed nothing either way", "name a checkpoint.", "a model's folder: its config"):
        expect(page.get_by_role("dialog")).to_contain_text(text)


def test_the_keyboard_reaches_a_cell(visit, address):
    page = visit(address)
    page.get_by_text("What the marks mean").focus()
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_contain_text("On vLLM 0.2")
    page.keyboard.press("Escape")
    expect(page.get_by_role("link", name="Wren on 0.2: not run")).to_be_focused()


def test_the_site_and_the_command_find_the_same_models(visit, published, shipped):
    page = visit(published)
    for model in [
        *HUB_IDS,
        *list(shipped.models)[::40],
        "Qwen3.5",
        "llama",
        "constructor",
        "my-model",
    ]:
        found = search.by_name(shipped, model)
        theirs = page.evaluate(
            "model => [Object.fromEntries(modelsFor(model)), closestRecipe(model)]", model
        )
        ours = {
            m.name: {"model": model, "example": m.example, "isGuess": m.is_guess} for m in found
        }
        assert theirs[0] == ours, model
        for match in found[:1]:
            assert (theirs[1] or "advises none") in answers.about_model(shipped, match)[-1].text


@pytest.mark.parametrize("pair", ["0.8.5..latest", "0.36.0..0.11", "0.3.0..0.10.1", "v0.35.0.."])
def test_the_site_and_the_command_show_the_same_changes(visit, published, shipped, pair):
    sections = comparison.between(shipped, *comparison.releases_in(shipped, pair))
    ours = [f"{line.label} {line.text}".strip() for lines in sections.values() for line in lines]
    theirs = visit(f"{published}#q={pair}").locator("#changes li").all_text_contents()
    assert theirs == [re.sub(" -> ", " → ", line) for line in ours]
