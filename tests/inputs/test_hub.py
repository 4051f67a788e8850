"""The real hub client, against a hub on loopback."""

import json
import shutil
from pathlib import Path

import pytest

from mock_hub import TOKEN

pytestmark = pytest.mark.slow

CONFIG = {"architectures": ["LlamaForCausalLM"]}
SMALL = {"config.json": CONFIG, "tokenizer_config.json": {}}
WHOLE = {**SMALL, "model.safetensors": b"weights"}
OFFLINE = {"HF_HUB_OFFLINE": "1"}
REAL = "find_model('org/model', Path(), real_weights=True).folder_with_weights()"
# What the user's own server does as it starts.
USERS_DOWNLOAD = "__import__('huggingface_hub').snapshot_download('org/model')"
PLAN = """
from vllm_compat.cli import main
sys.exit(main(["run", "--list-shards", "--model", *sys.argv[1:]]))
"""
CELLS = """
from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import plan
cells = plan(sys.argv[1:], {}, Settings())
cells = [c for c in cells if c.check == "load"]
print(json.dumps([[c.model.name, c.obstacle or c.model.config, c.fingerprint] for c in cells]))
"""


@pytest.fixture
def hub(index, mock_hub):
    return mock_hub


@pytest.fixture
def plan(hub):
    def run(*arguments, failures=()):
        hub.failures = list(failures)
        ran = hub.python(PLAN, *(arguments or ["org/model"]))
        assert "Traceback" not in ran.stderr
        return ran.returncode, ran.stderr

    return run


@pytest.fixture
def cells(hub):
    def of(matrix):
        Path("matrix.toml").write_text(f'vllm = "0.8.5"\n{matrix}')
        ran = hub.python(CELLS, "matrix.toml")
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    return of


def contents(folder):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("failure", [429, 503, "cut", "slow"])
def test_a_lasting_fault_is_our_trouble_a_passing_one_is_retried_and_a_warm_cache_needs_no_hub(
    hub, plan, failure
):
    hub.publish(SMALL)
    status, said = plan(failures=[failure] * 50)
    assert (status, "from the hub" in said) == (3, True)
    assert plan(failures=[failure] * 2)[0] == 0
    assert plan(failures=[failure] * 50)[0] == 0


def test_a_part_of_a_model_is_not_taken_for_the_whole(hub, plan):
    hub.publish(SMALL)
    hub.value("__import__('huggingface_hub').hf_hub_download('org/model', 'config.json')")
    status, said = plan(failures=[503] * 50)
    assert (status, "only a part" in said) == (3, True)
    assert plan()[0] == 0
    assert plan(failures=[503] * 50)[0] == 0


def test_a_cached_model_that_lacks_a_shard_is_not_judged_offline(hub):
    hub.publish({**SMALL, "model-1-of-2.safetensors": b"1", "model-2-of-2.safetensors": b"2"})
    Path(hub.value(USERS_DOWNLOAD), "model-2-of-2.safetensors").unlink()
    assert "HarnessError: Cannot list" in hub.python(REAL, **OFFLINE).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["org/gated"], "hf auth login"),
        (["org/absent"], "neither a folder nor a model"),
        (["org/a b"], "nor a valid hub id"),
        ([f"https://me:{TOKEN}@host/a"], "exist"),
        (["org/model", "--option", "revision=v9"], "has no revision 'v9'"),
        (["org/model", "--option", "revision=1.10"], "put it in quotes"),
        (["org/gguf"], "GGUF files are not checked"),
        (["org/model", "--real-weights"], "GGUF files are not checked"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(hub, plan, arguments, words):
    hub.publish({**SMALL, "q4.gguf": b"GGUF"})
    hub.publish({"q4/model.gguf": b"GGUF"}, repository="org/gguf")
    status, said = plan(*arguments)
    assert (status, words in said) == (2, True), said


def test_a_check_leaves_the_users_cache_as_it_was_and_downloads_nothing_twice(hub, plan):
    hub.publish(WHOLE)
    served = hub.value(USERS_DOWNLOAD)
    before, hub.downloads = hub.users_files(), []
    newer = hub.publish({**WHOLE, "config.json": {**CONFIG, "vocab_size": 9}})
    assert plan()[0] == 0
    assert contents(folder := hub.value(REAL)) == hub.commits[newer]
    # vLLM refuses a settings file that leads out of the model's folder.
    assert not Path(folder, "tokenizer_config.json").is_symlink()
    assert hub.downloads == ["config.json"]
    assert hub.users_files() == before
    assert hub.value(USERS_DOWNLOAD, **OFFLINE) == served
    # Without the hub, the model that the user's server would load is the one to judge.
    assert contents(hub.value(REAL, **OFFLINE)) == contents(served)


def test_the_users_cache_alone_serves_offline_and_may_be_deleted(hub):
    commit = hub.publish(WHOLE)
    hub.value(USERS_DOWNLOAD)
    weights = "Weights(find_model('org/model', Path())).files"
    assert hub.value(weights, **OFFLINE) == ["model.safetensors"]
    shutil.rmtree(hub.home)
    assert contents(hub.value(REAL)) == hub.commits[commit]
    assert not hub.home.exists()


def test_a_cached_model_without_its_card_is_whole_offline(hub):
    hub.publish({**WHOLE, "README.md": b"A card."})
    hub.python(f"{USERS_DOWNLOAD}; from vllm_compat.inputs import hub; hub.find('org/model')")
    next(hub.home.rglob("README.md")).unlink()
    assert "README.md" not in hub.value("find_model('org/model', Path()).file_names()", **OFFLINE)


def test_clearing_our_cache_leaves_the_files_that_it_linked_to(hub):
    hub.publish(WHOLE)
    hub.value(USERS_DOWNLOAD)
    before, folder = hub.users_files(), hub.value(REAL)
    hub.python("from vllm_compat.cli import main; main(['cache', 'clear'])")
    assert (Path(folder).exists(), hub.users_files()) == (False, before)


def test_files_are_fetched_by_kind(hub):
    small = ["tokenizer.model.v3", "source.spm", "1_Pooling/config.json", "modeling_x.py"]
    weights = ["model.safetensors", "mtp.safetensors", "2_Dense/model.safetensors"]
    records = ["README.md", "args.json", "run.yaml"]
    others = [
        "docs/README.md",
        "q4.gguf",
        "q8/a.gguf",
        "pytorch_model.bin",
        "consolidated.safetensors",
    ]
    others += ["onnx/config.json", "original/model.safetensors", "training_args.bin"]
    hub.publish({**{name: name.encode() for name in small + records + weights + others}, **SMALL})
    model = "find_model('org/model', Path())"
    laid_out, listed = hub.value(f"[[*{model}.small_files], {model}.file_names()]")
    assert {*hub.downloads} - {*records} == {*laid_out} == {*small, *SMALL}
    assert {*records} <= {*hub.downloads}
    assert {"q4.gguf", "q8/a.gguf"} < {*listed}
    assert {*contents(hub.value(REAL))} == {*small, *SMALL, *records, *weights}


def test_each_revision_is_a_model_of_its_own(hub, cells):
    hub.publish(SMALL)
    hub.publish({**SMALL, "config.json": {**CONFIG, "n": 1}}, "2024")
    pinned = hub.publish({**SMALL, "config.json": {**CONFIG, "n": 2}}, "refs/pr/1")
    revisions = ("2024", '"refs/pr/1"', f'"{pinned}"')
    entries = ", ".join(f'{{id = "org/model", options = {{revision = {r}}}}}' for r in revisions)
    before = cells(f'models = ["org/model", {entries}]')
    assert [(name, config.get("n")) for name, config, _ in before] == [
        ("org/model", None),
        ("org/model (revision=2024)", 1),
        ("org/model (revision=refs/pr/1)", 2),
        (f"org/model (revision={pinned})", 2),
    ]
    hub.publish({**SMALL, "config.json": {**CONFIG, "n": 1}, "model.safetensors": b""}, "2024")
    after = cells(f'models = ["org/model", {entries}]')
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True, True]


@pytest.mark.parametrize(
    ("classes", "tokenizer", "expected"),
    [("modeling.X", None, "abc"), ("org/code--modeling.X", "org/other", "aaa")],
)
def test_the_tokenizer_and_the_code_come_from_their_revisions_in_a_reproduction_too(
    hub, tmp_path, classes, tokenizer, expected
):
    for ref in "abc":
        names = ("model.safetensors", "tokenizer.json", "modeling.py")
        config = {**CONFIG, "auto_map": {"AutoModel": classes}}
        files = {"config.json": config, **{name: f"{ref} {name}".encode() for name in names}}
        hub.publish(files | ({"chat_template.jinja": b"a"} if ref == "a" else {}), ref)
    options = {"revision": "a", "tokenizer_revision": "b", "code_revision": "c"}
    model = f"find_model('org/model', Path(), options={options | {'tokenizer': tokenizer}})"
    files = contents(hub.value(f"{model}.folder_with_weights()"))
    assert "".join(files[name].decode()[0] for name in names) == expected
    assert ("chat_template.jinja" in files) == (expected == "aaa")

    code = f"from vllm_compat.checks.script import *\nprint(folder_code({model}, True))"
    copying = f"shutil.copytree({hub.python(code).stdout}, 'copy')"
    script = f"import shutil\nfrom vllm_compat_worker.scripting import from_hub\n{copying}"
    ran = hub.python(script, VLLM_COMPAT_CACHE=str(tmp_path / "none"))
    assert contents("copy") == files, ran.stderr
    assert not hub.users_files()


def test_a_deployment_and_an_adapter_name_their_revisions(hub, cells):
    hub.publish({**SMALL, "config.json": {**CONFIG, "n": 1}}, "v1")
    Path("a.sh").write_text("vllm serve org/model --revision v1")
    Path("b.sh").write_text("vllm serve org/model --revision $PINNED")
    Path("lora").mkdir()
    adapter = {"base_model_name_or_path": "org/model", "revision": "v1"}
    Path("lora/adapter_config.json").write_text(json.dumps(adapter))
    found = cells('[[group]]\ndeployments = ["a.sh", "b.sh"]\n[[group]]\nadapters = "lora"')
    found = {name: config for name, config, _ in found}
    assert "--revision is not known" in found.pop("org/model")
    names = ("org/model (revision=v1)", "org/model (revision=v1) with adapter lora")
    assert found == {name: {**CONFIG, "n": 1} for name in names}
