"""Text reaches the model as its author's tokenizer read it, and a plain request is sampled as saved."""

import json
import subprocess
import zipfile
from pathlib import Path

import pytest
import silent_faults

from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index import projects
from vllm_compat.runtime.index.wheels import RangeFile

OLD = "0.8.5"


@pytest.fixture(scope="module")
def run(compat, newest, tmp_path_factory):
    root = tmp_path_factory.mktemp("tokens")
    on_old = ["tokenizer-other-class", "added-token-lost", "settings-ignored", "settings-honoured"]
    groups = {OLD: [*on_old, "answers-capped"], newest: ["chat-sound", "normalizer-dropped"]}
    groups[newest].append("answers-capped")
    for name in {name for names in groups.values() for name in names}:
        silent_faults.write(root, name)
    tables = (f'[[group]]\nvllm = "{v}"\nmodels = {names}\n' for v, names in groups.items())
    (root / "matrix.toml").write_text('checks = "load"\n' + "".join(tables))
    return compat("run", root / "matrix.toml")


def test_a_real_tokenizer_and_its_defaults_pass(run, newest):
    for cell in (run.cell(model="chat-sound"), run.cell(model="settings-honoured")):
        assert (cell["status"], cell["findings"]) == ("pass", [])
        assert {"tokens", "sampling-defaults"} <= {*cell["covered"]}
    assert run.cell(model="settings-honoured")["details"]["sampling"]["temperature"] == 0.6


def test_a_tokenizer_that_is_rebuilt_otherwise_fails_with_a_short_text_and_a_copy(run):
    (finding,) = run.findings(run.cell(model="normalizer-dropped"))
    assert (finding["code"], finding["severity"]) == ("tokens.differ", "error")
    assert len(finding["details"]["text"]) <= 3
    assert finding["details"]["served"]["pieces"] != finding["details"]["saved"]["pieces"]
    run.assert_reproduces(finding)
    run.assert_fix_works(finding)
    assert finding["fix"]["serve"] == "vllm serve repaired"
    copy = (run.out / finding["fix"]["script"]).with_name("repaired")
    assert "PreTrainedTokenizerFast" in (copy / "tokenizer_config.json").read_text()
    assert (copy / "merges.txt").is_symlink()


@pytest.mark.parametrize(
    ("name", "code"),
    [("tokenizer-other-class", "load.crash"), ("added-token-lost", "tokens.differ")],
)
def test_a_tokenizer_that_does_not_load_or_lacks_a_token_is_mended(run, name, code):
    (finding,) = run.findings(run.cell(model=name))
    assert (finding["code"], finding["severity"], finding["fix"]["verified"]) == (
        code,
        "error",
        True,
    )


def test_a_cap_is_a_warning_that_says_whether_a_request_can_lift_it(run, newest):
    cells = [run.cell(model="answers-capped", vllm=release) for release in (OLD, newest)]
    (hard,), (soft,) = map(run.findings, cells)
    assert [cell["status"] for cell in cells] == ["pass", "pass"]
    assert "after 4 tokens, whatever" in hard["message"]
    assert "after 4 tokens, unless" in soft["message"]
    assert (hard["code"], soft["fix"]["verified"]) == ("sampling.defaults", True)
    run.assert_fix_works(hard)


def test_an_ignored_value_comes_with_the_request_that_sets_it_if_there_is_one(run):
    stop, suppressed = run.findings(run.cell(model="settings-ignored"), code="sampling.defaults")
    assert (stop["fix"]["request"], stop["fix"]["verified"]) == ({"stop": ["###"]}, True)
    assert (suppressed["name"], suppressed["fix"]["verified"]) == ("suppress_tokens", False)


@pytest.mark.thorough
def test_the_other_scripts_do_what_they_say(run):
    for name in ("tokenizer-other-class", "added-token-lost", "settings-ignored", "answers-capped"):
        finding = run.findings(run.cell(model=name, vllm=OLD))[0]
        run.assert_reproduces(finding)
        run.assert_fix_works(finding)


@pytest.mark.thorough
def test_two_releases_with_other_defaults_are_told_apart(compat, tmp_path):
    folder = silent_faults.write(tmp_path, "chat-sound")
    run = compat("run", "--model", folder, "--check", "load", "--vllm", "0.5.3", "--vllm", OLD)
    (finding,) = run.findings(run.cell(vllm=OLD))
    assert "temperature 0.7 on vLLM 0.5.3, and temperature 1.0 on 0.8.5" in finding["message"]


@pytest.mark.thorough
def test_text_that_only_the_user_has_is_compared_too(compat, newest, tmp_path):
    """Newer transformers drop this tokenizer's rule for digits, which our own texts barely touch."""
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "a½ ½ ½ ½"}]))
    folder = silent_faults.write(tmp_path, "chat-sound")
    given = "--messages", tmp_path / "chat.json"
    run = compat("run", "--model", folder, "--check", "load", "--vllm", newest, *given)
    (finding,) = run.findings(run.cell(), code="tokens.differ")
    assert "½" in finding["details"]["text"]


@pytest.mark.thorough
def test_an_adapter_s_own_tokenizer_is_the_one_that_counts(compat, newest, samples, tmp_path):
    adapter = samples("adapters") / "sound"
    base = Path(
        json.loads((adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    )
    for path in [*adapter.iterdir(), *base.glob("token*")]:
        (tmp_path / path.name).write_bytes(path.read_bytes())
    model = json.loads((tmp_path / "tokenizer.json").read_bytes())["model"]
    model["vocab"]["a"], model["vocab"]["e"] = model["vocab"]["e"], model["vocab"]["a"]
    silent_faults.edit(tmp_path / "tokenizer.json", model=model)
    run = compat("run", "--adapter", tmp_path, "--check", "load", "--vllm", OLD, "--vllm", newest)
    # The older release serves an adapter with its own tokenizer.
    assert run.cell(adapter=str(tmp_path), vllm=OLD)["status"] == "pass"
    (finding,) = run.findings(run.cell(adapter=str(tmp_path), vllm=newest), severity="error")
    assert (finding["code"], finding["fix"]["verified"]) == ("tokens.differ", True)


@pytest.mark.thorough
def test_the_tokenizers_of_mistral_and_llama_raise_no_alarm(compat, newest, tmp_path):
    wheel = list(projects.releases("llama-models").values())[-1].wheels[0]
    archive = zipfile.ZipFile(RangeFile(wheel.url, wheel.size))
    archive.extractall(tmp_path, [n for n in archive.namelist() if n.endswith("tokenizer.model")])
    with building.use(Request(OLD), print, "cpu") as environment:
        script = Path(__file__).parent / "samples/real_tokenizers.py"
        folders = tmp_path / "real", tmp_path / "llama_models"
        subprocess.run([environment.python, "-B", script, *folders], check=True)
    models = [f"--model={folder}" for folder in sorted(folders[0].iterdir())]
    releases = [f"--vllm={release}" for release in (OLD, "0.11.0", newest)]
    cells = compat("run", *models, *releases, "--check", "load").results["cells"]
    assert len(cells) == 24
    assert [c["id"] for c in cells if c["findings"] or "tokens" not in c["covered"]] == []
