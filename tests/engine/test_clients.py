import zipfile

import pytest

from vllm_compat.inputs.clients import find_client

DIMENSIONS = "AttributeError: 'NoneType' object has no attribute 'dimensions'"
SCRIPT = """
import importlib.metadata, json, os
assert importlib.metadata.version("vllm") == "0.8.5", "a client must see the real version"
import vllm
llm = vllm.LLM(os.environ["VLLM_COMPAT_MODEL"], **json.loads(os.environ["VLLM_COMPAT_OPTIONS"]))
llm.generate("Hello", vllm.SamplingParams(max_tokens=2, {}))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With llamafactory as it was for two days in git, and two scripts."""
    folder = tmp_path_factory.mktemp("clients")
    with zipfile.ZipFile(find_client("llamafactory==0.9.0", folder).location) as wheel:
        wheel.extractall(folder / "altered")
    engine = folder / "altered/llamafactory/chat/vllm_engine.py"
    before, chat, after = engine.read_text().partition("async def chat(")
    engine.write_text(before + chat + after.replace('video: Optional["VideoInput"] = None,', "", 1))
    (folder / "fine.py").write_text(SCRIPT.format("temperature=0"))
    (folder / "stale.py").write_text(SCRIPT.format("use_beam_search=False"))
    return folder


@pytest.fixture(scope="module")
def run(compat, folder):
    (folder / "matrix.toml").write_text("""
        checks = ["load", "pooling"]

        [[group]]
        vllm = "0.8.5"
        clients = "ms-swift==3.4.0"
        models = { name = "reward", id = "arch:Qwen2ForSequenceClassification", config = { num_labels = 1 } }

        [[group]]
        vllm = "0.8.5"
        clients = ["ms-swift==3.4.0", "llamafactory==0.9.0", "fine.py", "stale.py"]
        models = { name = "chat", id = "arch:Qwen2ForCausalLM" }
    """)
    return compat("run", folder / "matrix.toml", "--device", "cpu")


def client_python(run, package):
    return next(e["python"] for e in run.results["environments"] if package in e["packages"])


def test_a_client_that_hangs_on_a_dead_engine_is_reported_with_the_engines_error(run):
    (finding,) = run.findings(run.cell(name="reward", client="ms-swift==3.4.0"))
    assert (finding["code"], finding["layer"], finding["error"]) == (
        "pooling.crash",
        "client",
        DIMENSIONS,
    )
    ran = run.reproduce(finding, client_python(run, "ms-swift"))
    assert (ran.returncode, ran.stderr.strip().endswith(DIMENSIONS)) == (1, True), ran.stderr


def test_the_score_can_be_had_without_the_client(run):
    (finding,) = run.findings(run.cell(name="reward", client="ms-swift==3.4.0"))
    assert finding["fix"]["verified"]
    assert finding["fix"]["python"].endswith("PoolerConfig(softmax=False)).classify(texts)")


@pytest.mark.parametrize(
    "client",
    ["ms-swift==3.4.0", "fine.py"],
)
def test_controls_pass(run, client):
    cell = run.cell(name="chat", client=client)
    assert (cell["status"], cell["findings"]) == ("pass", []), cell


@pytest.mark.thorough
def test_an_override_that_lacks_an_argument_raises_the_real_error(compat, folder):
    # The fix is the control: the published release, run in the same way.
    arguments = ["--vllm", "0.5.4", "--check", "load", "--device", "cpu", "--try-releases", "1"]
    run = compat(
        "run", "--model", "arch:Qwen2ForCausalLM", "--client", "altered", *arguments, cwd=folder
    )
    (finding,) = run.findings(run.cell(client="altered"))
    assert "takes from 2 to 5 positional arguments but 6 were given" in finding["error"]
    place = finding["layer"], finding["file"], finding["line"]
    assert place == ("client", "llamafactory/chat/chat_model.py", 91)
    assert (finding["fix"]["verified"], finding["fix"]["install"]) == (
        True,
        "pip install llamafactory==0.9.0",
    )
    assert not list(folder.rglob("__pycache__"))


def test_a_pair_that_cannot_be_installed_gives_the_resolvers_reason(run):
    cell = run.cell(client="llamafactory==0.9.0", vllm="0.8.5")
    assert (cell["status"], "transformers" in cell["reason"]) == ("unsupported", True)


def test_the_users_script_fails_with_its_own_error(run):
    (finding,) = run.findings(run.cell(client="stale.py"))
    assert (finding["layer"], "use_beam_search" in finding["error"]) == ("client", True)
