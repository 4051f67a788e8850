"""Tool calls and reasoning come back out of the real server, or the check says why not."""

import json

import pytest

from vllm_compat.core.results import PACKED_FILE

MARKERS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
MAX_LINES = 60
QUICK = """
checks = "tools"
[[group]]
templates = "qwen2_5.jinja"
tool_parsers = ["hermes", "pythonic"]
[[group]]
templates = "qwen3_coder.jinja"
tool_parsers = ["hermes", "qwen3_coder", "auto"]
[[group]]
templates = ["gemma.jinja", "doubled.jinja", "unknown.jinja"]
tool_parsers = "hermes"
[[group]]
templates = "qwen3_thinking_2507.jinja"
reasoning_parsers = ["deepseek_r1", "granite", "none"]
[[group]]
templates = "trailing.jinja"
reasoning_parsers = "deepseek_r1"
"""


@pytest.fixture(scope="module")
def folder(trl_templates):
    folder = trl_templates("qwen2_5", "qwen3", "qwen3_coder", "qwen3_thinking_2507", "gemma")
    calling = (folder / "qwen2_5.jinja").read_text()
    own = {
        "doubled": calling.replace("arguments | tojson", "arguments | tojson | tojson"),
        "unknown": calling.replace("tool_call>", "invoke>").replace('"arguments": ', '"with": '),
        # It writes its reasoning ahead of the marker that opens it.
        "trailing": "{% for m in messages %}<|{{ m.role }}|>{% if m.reasoning %}{{ m.reasoning }}"
        "<think></think>{% endif %}{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}",
    }
    assert calling not in own.values()
    for name, text in own.items():
        (folder / f"{name}.jinja").write_text(text)
    (folder / "quick.toml").write_text(QUICK)
    return folder


@pytest.fixture(scope="module")
def quick(compat, folder):
    return compat("run", "quick.toml", "--vllm=0.8.5", "--vllm=latest", cwd=folder)


@pytest.fixture(params=["0.8.5", "newest"])
def release(request, newest):
    return newest if request.param == "newest" else request.param


def cell_of(run, release, template, tool=None, reasoning=None):
    parsers = {"tool_parser": tool, "reasoning_parser": reasoning}
    return run.cell(vllm=release, template=f"{template}.jinja", **parsers)


def errors(run, cell):
    return run.findings(cell, severity="error")


def test_the_right_tool_parser_passes(quick, release):
    cell = cell_of(quick, release, "qwen2_5", "hermes")
    assert (cell["status"], cell["covered"]) == ("pass", ["tool-calls"])
    assert any("generated" in note for note in cell["details"]["notes"])


def test_a_wrong_tool_parser_loses_the_call_and_the_fix_names_the_right_one(quick, release):
    (finding,) = errors(quick, cell_of(quick, release, "qwen2_5", "pythonic"))
    assert finding["code"] == "tools.lost"
    assert "get_weather" in finding["details"]["reply"]["content"]
    assert finding["fix"]["serve"] == "--enable-auto-tool-choice --tool-call-parser hermes"


def test_a_format_needs_a_release_that_has_its_parser(quick, newest):
    wrong = cell_of(quick, newest, "qwen3_coder", "hermes")
    assert [finding["code"] for finding in errors(quick, wrong)] == ["tools.lost"]
    assert cell_of(quick, newest, "qwen3_coder", "qwen3_coder")["status"] == "pass"
    old = cell_of(quick, "0.8.5", "qwen3_coder", "qwen3_coder")
    assert old["status"] == "unsupported"
    assert "the first release that has it is 0.10.0" in old["reason"]


def test_auto_finds_the_parser_or_says_that_there_is_none(quick, newest):
    found = cell_of(quick, newest, "qwen3_coder", "auto")
    assert found["details"]["serve"].endswith("--tool-call-parser qwen3_coder")
    assert "hermes" not in found["details"]["parsers"]["tool"]
    none = cell_of(quick, "0.8.5", "qwen3_coder", "auto")
    assert none["status"] == "fail"
    assert "None of this release's parsers" in none["reason"]


def test_a_format_that_no_parser_reads_gets_no_fix(quick, release):
    (finding,) = errors(quick, cell_of(quick, release, "unknown", "hermes"))
    assert (finding["code"], finding["fix"]) == ("tools.lost", None)


def test_arguments_that_are_encoded_twice_are_garbled(quick, release):
    codes = [f["code"] for f in errors(quick, cell_of(quick, release, "doubled", "hermes"))]
    assert "tools.garbled" in codes


def test_a_template_without_calls_is_untested(quick, release):
    cell = cell_of(quick, release, "gemma", "hermes")
    assert cell["status"] == "untested"
    assert "does not show how the model writes a tool call" in cell["reason"]


def test_a_fault_of_streaming_alone_is_found_only_where_the_release_has_it(quick, newest):
    def streamed(release):
        cell = cell_of(quick, release, "qwen2_5", "hermes")
        return [f["message"] for f in quick.findings(cell, code="tools.stream-differs")]

    assert any("a call with no arguments" in message for message in streamed("0.8.5"))
    assert streamed(newest) == []


def test_a_drawn_call_is_shrunk(quick):
    cell = cell_of(quick, "0.8.5", "qwen2_5", "hermes")
    drawn = [f["message"] for f in quick.findings(cell) if "a call with {" in f["message"]]
    assert drawn
    for message in drawn:
        arguments, _ = json.JSONDecoder().raw_decode(message.partition("a call with ")[2])
        assert len(arguments) == 1


def test_reasoning_ends_up_where_the_parser_puts_it(quick, release):
    right, wrong, none = (
        cell_of(quick, release, "qwen3_thinking_2507", reasoning=name)
        for name in ("deepseek_r1", "granite", "none")
    )
    assert (right["status"], right["findings"], right["covered"]) == ("pass", [], ["reasoning"])
    field = "reasoning_content" if release == "0.8.5" else "reasoning"
    assert right["details"]["reasoning_field"] == field
    (leak,) = quick.findings(wrong, code="reasoning.leaked", severity="error")
    assert "The user wants" in leak["details"]["reply"]["content"]
    assert leak["fix"]["verified"]
    (unparsed,) = quick.findings(none)
    assert (unparsed["code"], unparsed["severity"]) == ("reasoning.leaked", "warning")
    assert none["covered"] == []


def test_reasoning_that_the_parser_drops_is_lost(quick, release):
    cell = cell_of(quick, release, "trailing", reasoning="deepseek_r1")
    assert "reasoning.lost" in [finding["code"] for finding in errors(quick, cell)]


def test_a_reproduction_fails_and_its_fix_passes(quick):
    (finding,) = errors(quick, cell_of(quick, "0.8.5", "qwen2_5", "pythonic"))
    quick.assert_reproduces(finding)
    quick.assert_fix_works(finding)


@pytest.fixture(scope="module")
def with_markers(checkpoint, folder):
    def make(is_special):
        model = checkpoint()
        files = [model / name for name in ("tokenizer.json", "tokenizer_config.json")]
        tokenizer, settings = (json.loads(file.read_text()) for file in files)
        for token, marker in enumerate(MARKERS * (is_special is not None), 49152):
            own = {"content": marker, "special": is_special}
            tokenizer["added_tokens"].append({**tokenizer["added_tokens"][0], **own, "id": token})
            listed = settings["added_tokens_decoder"]
            listed[str(token)] = {**listed["0"], **own}
        settings["chat_template"] = (folder / "qwen3.jinja").read_text()
        for file, content in zip(files, (tokenizer, settings), strict=True):
            file.write_text(json.dumps(content))
        return str(model)

    return {"missing": make(None), "special": make(True), "ordinary": make(False)}


def run_own(compat, with_markers, release):
    models = [f"--model={model}" for model in with_markers.values()]
    parsers = ["--tool-parser=hermes", "--reasoning-parser=deepseek_r1"]
    return compat("run", "--check=tools", *models, *parsers, f"--vllm={release}")


@pytest.fixture(scope="module")
def own(compat, with_markers):
    return run_own(compat, with_markers, "0.8.5")


def test_a_marker_that_is_missing_or_special_is_the_checkpoints_fault(own, with_markers):
    cells = {name: own.cell(model=model) for name, model in with_markers.items()}
    assert cells["ordinary"]["status"] == "pass"
    assert not any("generated" in note for note in cells["ordinary"]["details"]["notes"])
    missing, special = (errors(own, cells[name])[0] for name in ("missing", "special"))
    assert (missing["code"], missing["layer"]) == ("tools.crash", "checkpoint")
    assert "has no token for <think>" in missing["message"]
    assert special["layer"] == "checkpoint"
    assert "as special, so it is dropped" in special["message"]


@pytest.mark.thorough
def test_special_markers_cost_the_reasoning_of_a_request_without_tools(
    compat, with_markers, newest
):
    run = run_own(compat, with_markers, newest)
    assert errors(run, run.cell(model=with_markers["missing"]))[0]["layer"] == "checkpoint"
    # Here hermes keeps special tokens, but only in a request that has tools.
    for name, is_lost in (("special", True), ("ordinary", False)):
        messages = [own["message"] for own in run.findings(run.cell(model=with_markers[name]))]
        assert any("without tools" in message for message in messages) == is_lost


@pytest.mark.thorough
@pytest.mark.parametrize(
    "code",
    [
        *("tools.lost", "tools.garbled", "tools.crash", "tools.stream-differs"),
        *("reasoning.lost", "reasoning.leaked"),
    ],
)
def test_each_code_has_a_short_reproduction(quick, own, code):
    run = own if code == "tools.crash" else quick
    finding = next(f for f in run.results["findings"] if f["code"] == code)
    run.assert_reproduces(finding)
    own, _, _ = (run.out / finding["repro"]).read_text().partition(PACKED_FILE)
    assert len(own.splitlines()) <= MAX_LINES


@pytest.mark.thorough
def test_other_releases(compat, folder):
    releases = [f"--vllm={release}" for release in ("0.5.4", "0.9.0", "0.11.0")]
    parsers = ["--tool-parser=hermes", "--tool-parser=pythonic"]
    run = compat("template", "qwen2_5.jinja", *parsers, *releases, cwd=folder)
    cells = [cell for cell in run.results["cells"] if cell["check"] == "tools"]
    assert [cell["status"] for cell in cells] == ["unsupported"] * 2 + ["pass", "fail"] * 2
