import json

import pytest

TRL = ("qwen2_5", "qwen3", "llama3_1", "gemma", "smollm2", "deepseekv3")
TURNS = "{%% for m in messages %%}%s{%% endfor %%}"
CHATML = TURNS % "<|im_start|>{{ m.role }}\n{{ m.content or '' }}<|im_end|>"
FAULTY = {
    "syntax": "Hello\n{% for m in messages %}{{ m.content }\n",
    "undefined": "Hello\n" + TURNS % "{{ mesage.content }}",
    "no-system": TURNS % "{% if m.role != 'system' %}{{ m.content or '' }}{% endif %}",
    "repr": TURNS % "{{ '{{' }}\n{{ m }}",
    "twice": "{{ tools | tojson }}"
    + TURNS
    % "{{ m.content or '' }}{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson | tojson }}{% endfor %}",
    "endless": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "enormous": "{{ 'x' * 10000000000 }}",
    "escaping": "{{ messages.__class__.__mro__[1].__subclasses__() }}",
    # Looping over content makes vLLM hand over parts, which the system turn then prints raw.
    "parts": "{% for message in messages %}{% if message.role == 'system' or message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message['content'] %}{{ part.text }}{% endfor %}"
    "{% endif %}{% endfor %}",
    "empty": "\n",
}


@pytest.fixture(scope="module")
def trl(compat, trl_templates):
    folder = trl_templates(*TRL)
    files = [f"{name}.jinja" for name in TRL]
    return compat("template", *files, "--vllm", "0.8.5", "--vllm", "latest", cwd=folder)


@pytest.fixture(params=["0.8.5", "newest"])
def release(request, newest):
    return newest if request.param == "newest" else request.param


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_working_templates_pass(trl, release, name):
    cell = trl.cell(template=f"{name}.jinja", vllm=release)
    assert cell["status"] == "pass", cell["reason"]
    states = cell["details"]["capabilities"]
    assert {states[c] for c in ("system", "multi-turn", "text-parts", "tool-result")} == {"ok"}


@pytest.mark.parametrize(
    ("name", "capability", "state"),
    [
        ("gemma", "system", "refused"),
        ("gemma", "tool-result", "refused"),
        ("smollm2", "tools", "lost"),
    ],
)
def test_what_a_template_never_claimed_is_no_error(trl, release, name, capability, state):
    cell = trl.cell(template=f"{name}.jinja", vllm=release)
    assert (cell["status"], cell["details"]["capabilities"][capability]) == ("pass", state)


def test_a_crash_that_happens_only_behind_vllm(trl, release):
    (finding,) = trl.findings(trl.cell(template="deepseekv3.jinja", vllm=release), severity="error")
    assert finding["error"] == 'TypeError: can only concatenate str (not "dict") to str'
    if release != "0.8.5":  # Other tests run the scripts of that one.
        assert finding["error"] in trl.reproduce(finding, trl.python(release)).stderr[-1000:]


@pytest.fixture(scope="module")
def faulty(compat, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    for name, text in {**FAULTY, "control": CHATML}.items():
        (folder / f"{name}.jinja").write_text(text)
    files = [f"{name}.jinja" for name in (*FAULTY, "control")]
    return compat("template", *files, "--vllm", "0.8.5", cwd=folder)


@pytest.mark.parametrize(
    ("name", "code", "words", "line"),
    [
        ("syntax", "template.crash", "unexpected '}'", 2),
        ("undefined", "template.crash", "'mesage' is undefined", 2),
        ("escaping", "template.crash", "SecurityError", 1),
        ("no-system", "template.lost", "system text", None),
        ("repr", "template.garbled", "Python repr", 2),
        ("twice", "template.garbled", "encoded twice", 1),
        ("endless", "template.runaway", "TimeoutError", None),
        ("enormous", "template.runaway", "MemoryError", None),
        ("empty", "template.missing", "empty.jinja", None),
    ],
)
def test_each_fault_is_named_with_its_place(faulty, name, code, words, line):
    finding = faulty.findings(faulty.cell(template=f"{name}.jinja"), severity="error")[0]
    assert (finding["code"], finding["line"]) == (code, line)
    assert words in finding["message"] + finding["error"]


def test_the_other_content_format_is_offered_only_where_it_helps(faulty):
    (finding,) = faulty.findings(faulty.cell(template="parts.jinja"), severity="error")
    assert finding["fix"]["serve"] == "--chat-template-content-format string"
    faulty.assert_fix_works(finding)
    assert not any(f["fix"] for f in faulty.findings(faulty.cell(template="no-system.jinja")))


def test_the_run_goes_on_past_runaway_templates(faulty):
    assert faulty.cell(template="control.jinja")["status"] == "pass"
    assert "without a tokenizer" in faulty.stdout


@pytest.mark.parametrize(
    "name", ["no-system", pytest.param("enormous", marks=pytest.mark.thorough)]
)
def test_faults_reproduce(faulty, name):
    faulty.assert_reproduces(
        faulty.findings(faulty.cell(template=f"{name}.jinja"), severity="error")[0]
    )


def test_a_required_capability_makes_a_gap_an_error(compat, tmp_path):
    (tmp_path / "chat.jinja").write_text(CHATML)
    run = compat("template", tmp_path / "chat.jinja", "--vllm", "0.5.3", "--require", "tools")
    (finding,) = run.findings(run.cell(), severity="error")
    assert (run.status, finding["name"]) == (1, "tool definitions")
    run.assert_reproduces(finding)


@pytest.mark.thorough
def test_an_export_is_compared_with_its_base_on_both_paths(compat, root):
    folder = root / "matrices/templates"
    arguments = ["--base", "base.jinja", "--vllm", "0.8.5", "--vllm", "latest"]
    run = compat("template", "exported.jinja", *arguments, cwd=folder)
    behind_vllm = run.findings(run.cell(via="vllm", vllm="0.8.5"), severity="error")
    assert {f["name"] for f in behind_vllm} >= {"tool definitions", "tool calls", "tool results"}
    assert all("-" in finding["details"]["diff"] for finding in behind_vllm)
    run.assert_fix_works(behind_vllm[0])
    crashes = run.findings(
        run.cell(via="transformers", vllm="0.8.5"), code="template.crash", severity="error"
    )
    assert [
        len(f["details"]["request"]["messages"]) for f in crashes if "NoneType" in f["error"]
    ] == [1]
    # From 5.23, transformers drops None keys, and the crash becomes a silent loss.
    (later,) = [
        c for c in run.results["cells"] if c["via"] == "transformers" and c["vllm"] != "0.8.5"
    ]
    assert not any("NoneType" in finding["error"] for finding in run.findings(later))
    assert run.findings(later, name="tools inside a system message", severity="error")


@pytest.fixture(scope="module")
def tokenized(compat, checkpoint):
    def with_template(template, separate=None, **settings):
        folder = checkpoint()
        path = folder / "tokenizer_config.json"
        path.write_text(
            json.dumps({**json.loads(path.read_text()), "chat_template": template, **settings})
        )
        if separate:
            (folder / "chat_template.jinja").write_text(separate)
        return str(folder)

    folders = {
        "control": with_template(CHATML),
        "template.doubled-bos": with_template("{{ bos_token }}" + CHATML),
        "template.unknown-marker": with_template(CHATML.replace("im_start", "turn")),
        "template.no-stop": with_template(CHATML, eos_token="<|endoftext|>"),
        "template.conflict": with_template(CHATML, separate=CHATML + "!"),
        "template.missing": with_template(None),
        "separate": with_template(None, separate=CHATML),
    }
    return compat("template", *folders.values(), "--vllm", "0.8.5"), folders


@pytest.mark.parametrize(
    "code", ["doubled-bos", "unknown-marker", "no-stop", "conflict", "missing"]
)
def test_faults_that_need_the_tokenizer(tokenized, code):
    run, folders = tokenized
    code = f"template.{code}"
    (finding,) = run.findings(run.cell(template=folders[code]), code=code)
    assert not run.findings(run.cell(template=folders["control"]), code=code)
    if code == "template.doubled-bos":  # test_reproductions.py has the others.
        run.assert_reproduces(finding)


def test_a_template_file_that_old_transformers_cannot_read(compat, tokenized, tmp_path):
    run, folders = tokenized
    assert run.cell(template=folders["separate"])["status"] == "pass"
    (tmp_path / "chat_template.jinja").write_text(CHATML)  # Without a tokenizer.
    old = compat("template", folders["separate"], tmp_path, "--vllm=0.5.3", "--via=transformers")
    assert (old.status, len(old.results["findings"])) == (1, 2)
    for finding in old.results["findings"]:
        assert (finding["code"], finding["layer"]) == ("template.missing", "transformers")
        old.assert_reproduces(finding)
        assert old.reproduce(finding, run.python("0.8.5")).returncode == 0


def test_our_generated_template_is_blameless_and_a_bypassed_one_is_not_judged(compat):
    models = ["--model", "arch:Qwen2ForCausalLM", "--model", "arch:GptOssForCausalLM"]
    run = compat("run", *models, "--check", "template", "--via", "vllm", "--via", "transformers")
    assert {finding["severity"] for finding in run.results["findings"]} <= {"note"}
    assert run.cell(model="arch:GptOssForCausalLM", via="vllm")["status"] == "untested"


def test_a_folder_is_checked_with_whatever_it_has(compat, checkpoint):
    folders = {}
    for name, absent in {
        "no-config": ["config.json"],
        "bare": ["config.json", "tokenizer.json"],
        "broken": [],
    }.items():
        folders[name] = folder = checkpoint()
        (folder / "chat_template.jinja").write_text("{{ bos_token }}" + CHATML)
        for file in absent:
            (folder / file).unlink()
    (folders["broken"] / "tokenizer.json").write_text("{}")
    run = compat("template", *folders.values(), "--vllm", "0.8.5")
    for name, folder in folders.items():
        cell = run.cell(template=str(folder))
        assert run.findings(cell, code="template.conflict"), cell
        assert bool(run.findings(cell, code="template.doubled-bos")) == (name == "no-config")
        assert ("without a tokenizer" in str(cell["details"]["notes"])) == (name != "no-config")
        assert [gap["name"] for gap in cell["not_covered"]] == ["tokenizer"] * (name == "broken")
