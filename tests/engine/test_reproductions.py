"""For every finding code, the reproduction fails with the finding's error and passes once mended."""

import functools
import json
import shutil

import pytest

from vllm_compat.checks.packing import packed
from vllm_compat.checks.registry import CODES
from vllm_compat.core.results import PACKED_FILE

TURNS = "{%% for m in messages %%}%s{%% endfor %%}"
SOUND = (
    TURNS
    % "<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% endif %}<|im_end|>"
)
# The fault is the part that the user then takes out, or the setting that they take back.
TEMPLATES = {
    "template.crash": ("{{ nothing.here }}" + SOUND, {}),
    "template.refused": ("{{ raise_exception('no') }}" + SOUND, {}),
    "template.runaway": ("{{ 'x' * 10000000000 }}" + SOUND, {}),
    "template.lost": (TURNS % "{{ m.role }}", {}),
    "template.garbled": ("{{ messages }}" + SOUND, {}),
    "template.doubled-bos": ("{{ bos_token }}" + SOUND, {}),
    "template.unknown-marker": (SOUND.replace("im_start", "turn"), {}),
    "template.no-stop": (SOUND, {"eos_token": "<|endoftext|>"}),
    "template.conflict": (SOUND + "!", {}),
    "template.missing": (None, {}),
}
# Each fits 0.8.5, and breaks on the newest release.
CLIENTS = {
    "signature.import": "from vllm.sampling_params import GuidedDecodingParams",
    "signature.call": "import vllm\nvllm.EngineArgs(use_v2_block_manager=True)",
    "signature.attribute": "import vllm\nvllm.SamplingParams.best_of",
    "signature.override": "import vllm\nclass Mine(vllm.LLM):\n"
    "    def _add_request(self, prompt, params, lora_request, prompt_adapter_request, priority): ...",
}
ENGINES = ("load.crash", "load.wrong-result", "pooling.crash", "pooling.wrong-result")
REHEARSALS = ("gpu.refused", "gpu.memory")  # In test_rehearsal.py.
PARSERS = (  # In test_tools.py.
    *("tools.lost", "tools.garbled", "tools.crash", "tools.stream-differs"),
    *("reasoning.lost", "reasoning.leaked"),
)
SERVERS = ("serve.flag", "serve.variable")  # In test_deployments.py.
# In test_tokens.py and test_training.py.
FINE_TUNES = ("tokens.differ", "sampling.defaults", "template.differs-from-training")
# In test_requests.py. That of a running server is the `curl` command in its details.
OVER_HTTP = ("request.refused", "request.ignored", "request.reply-changed")
OVER_HTTP += ("request.default-changed", "server.differs")
MAX_LINES = 70
# The test itself is its reproduction.
OWN_TEST = "test.failed"


def test_no_code_is_left_out():
    elsewhere = {*REHEARSALS, *PARSERS, *SERVERS, *FINE_TUNES, *OVER_HTTP}
    assert {*TEMPLATES, *CLIENTS, *ENGINES, *elsewhere, OWN_TEST} == set(CODES)


def failing(run, code, **cell):
    found = run.findings(run.cell(**cell), code=code)
    finding = min(found, key=lambda finding: finding["severity"] != "error")
    run.assert_reproduces(finding)
    own, _, _ = (run.out / finding["repro"]).read_text().partition(PACKED_FILE)
    assert len(own.splitlines()) <= MAX_LINES
    return finding


@pytest.fixture(scope="module")
def templates(compat, checkpoint):
    folders = {}
    for code, (template, settings) in {**TEMPLATES, "sound": (SOUND, {})}.items():
        folders[code] = folder = checkpoint()
        path = folder / "tokenizer_config.json"
        saved = {**json.loads(path.read_text()), "chat_template": template, **settings}
        path.write_text(json.dumps(saved))
    (folders["template.conflict"] / "chat_template.jinja").write_text(SOUND)
    return compat("template", *folders.values(), "--vllm=0.8.5"), folders


@pytest.mark.thorough
@pytest.mark.parametrize("code", TEMPLATES)
def test_a_template_finding(templates, code):
    run, folders = templates
    finding = failing(run, code, template=str(folders[code]))
    script = run.out / finding["repro"]
    if (own := script.with_name("model")).exists():
        shutil.copy(folders["sound"] / "tokenizer_config.json", own)
    else:
        text = script.read_text()
        script.write_text(text.replace("request = {", f"template = {SOUND!r}; request = {{"))
    ran = run.reproduce(finding)
    assert ran.returncode == 0, ran.stderr


@pytest.fixture(scope="module")
def engines(compat, samples):
    @functools.cache
    def run(*arguments):
        return compat("run", *arguments, "--device=cpu", cwd=samples("checkpoints"))

    return run


@pytest.fixture(scope="module")
def rewards(engines):
    scorer = ["--model=arch:Qwen2ForSequenceClassification", "--config=num_labels=1"]
    return engines(*scorer, "--vllm=0.8.5", "--vllm=latest")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("code", "model"),
    [("load.crash", "resized-embeddings"), ("load.wrong-result", "tied-flag-on-trained-head")],
)
def test_a_load_finding(engines, code, model):
    run = engines(f"--model={model}", "--vllm=0.8.5", "--check=load")
    run.assert_fix_works(failing(run, code))


@pytest.mark.thorough
def test_the_pooling_findings(rewards, newest):
    cell = {"check": "pooling", "vllm": "0.8.5"}
    rewards.assert_fix_works(failing(rewards, "pooling.wrong-result", **cell))
    ran = rewards.reproduce(failing(rewards, "pooling.crash", **cell), rewards.python(newest))
    assert ran.returncode == 0, ran.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("code", CLIENTS)
def test_a_signature_finding(compat, rewards, newest, tmp_path, code):
    (tmp_path / "client.py").write_text(CLIENTS[code])
    run = compat("api", "client.py", "--vllm=0.8.5", "--vllm=latest", cwd=tmp_path)
    assert run.cell(vllm="0.8.5")["status"] == "pass"
    (finding,) = run.findings(run.cell(vllm=newest), code=code)
    broken, release = run.reproduce(finding, rewards.python(newest)), "0.8.5"
    if code == "signature.override":  # The fix is to take whatever the caller passes.
        script, release = run.out / finding["repro"], newest
        source = b"class Mine:\n    def _add_request(self, *args, **kwargs): ...\n"
        script.write_text(script.read_text() + packed({"client_source.txt": source}))
    mended = run.reproduce(finding, rewards.python(release))
    assert (broken.returncode, finding["error"] in broken.stderr) == (1, True), broken.stderr
    assert mended.returncode == 0, mended.stderr
