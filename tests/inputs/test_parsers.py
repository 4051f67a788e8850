"""Whatever a parser is given, it answers or names the cause in one line.

Matrix files are in `test_matrix.py`, results in `reports/`, bug reports in `triage/`, and clients'
code in `signatures/`.
"""

import contextlib
import io
import json
import os
import zipfile

import pytest
import tomli
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement

from vllm_compat.checks.model.miniature.reference import POOLERS, pooling_modes
from vllm_compat.checks.template import marks, shapes
from vllm_compat.cli.run import _assignment
from vllm_compat.core.errors import Stop
from vllm_compat.inputs import hub
from vllm_compat.inputs.clients import find_client
from vllm_compat.inputs.conversations import read_conversations
from vllm_compat.inputs.exporters import find_exporter
from vllm_compat.inputs.model_lookup import find_model
from vllm_compat.inputs.runnable_clients import find_runnable
from vllm_compat.inputs.templates import read_variants
from vllm_compat.inputs.trees import release_tree
from vllm_compat.matrix import shards
from vllm_compat.runtime.gpu_workers import _runs
from vllm_compat.runtime.gpus import Gpu
from vllm_compat.runtime.index import http, projects, selection
from vllm_compat.runtime.index import settings as index_settings
from vllm_compat.triage.folder import matrix_text
from vllm_compat_worker.weights.formats import DamagedFile, read_contents

sharing = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@contextlib.contextmanager
def or_a_clear_error():
    try:
        yield
    except Stop as error:
        message = str(error)
    else:
        return
    assert message.endswith((".", "?"))


def spelt_from(*pieces):
    return st.lists(st.sampled_from(pieces) | st.characters(), max_size=6).map("".join)


def json_with(*words):
    """Values of any shape, in which the words that the parser looks for turn up."""
    word = st.sampled_from(words)
    leaves = st.sampled_from([None, True, 0, -1, 1.5, "", "a", "\0", "\ud800", "{}", "[1]"]) | word
    return st.recursive(
        leaves,
        lambda v: st.lists(v, max_size=3) | st.dictionaries(word, v, max_size=4),
        max_leaves=8,
    )


@st.composite
def altered(draw, value, others):
    """A valid document, with one of its parts replaced."""
    if not (isinstance(value, dict | list) and value and draw(st.integers(0, 5))):
        return draw(others)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(altered(value[key], others))
    return copy


@st.composite
def damaged(draw, data):
    place = draw(st.integers(0, len(data)))
    return data[:place] + draw(st.binary(max_size=4)) + data[place + draw(st.integers(0, 4)) :]


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CONVERSATIONS = [
    {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": None, "reasoning_content": "r", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "b"},
        ],
    },
    {
        "system": "s",
        "tools": '[{"name": "f"}]',
        "conversations": [
            {"from": "function_call", "value": '{"name": "f", "arguments": {}}'},
            {"from": "observation", "value": "b"},
        ],
    },
]


@sharing
@given(altered(CONVERSATIONS, json_with("role", "content", "from", "text", "type", "name", "body")))
def test_conversations(tmp_path, value):
    (tmp_path / "c.json").write_text(json.dumps(value))
    with or_a_clear_error():
        for request in read_conversations(tmp_path / "c.json"):
            assert all(isinstance(message["role"], str) for message in request["messages"])
            assert isinstance(shapes.is_ordinary(request, "vllm"), bool)
            assert len(marks.Marked(request).request["messages"]) == len(request["messages"])


NAMED_TEMPLATES = {"chat_template": [{"name": "default", "template": "a"}]}


@sharing
@given(altered(NAMED_TEMPLATES, json_with("chat_template", "name", "template", "default")))
def test_templates_in_a_tokenizer_config(tmp_path, value):
    (tmp_path / "t.json").write_text(json.dumps(value))
    with or_a_clear_error():
        variants = read_variants(tmp_path / "t.json")
        assert all(isinstance(text, str) for pair in variants.items() for text in pair)


@given(spelt_from("{{", "}}", "{%", "%}", "{#", "#}", "tools", "tool_calls", "'", '"', "[", "."))
def test_what_a_template_claims(text):
    assert shapes.claims_tools(text) >= shapes.lists_tools(text)


MODEL_FILES = {
    "config.json": {
        "architectures": ["BertModel"],
        "auto_map": {"AutoModel": "a.B"},
        "text_config": {"quantization_config": {}},
        "id2label": {"0": "a"},
    },
    "modules.json": [{"type": "models.Pooling", "path": "1_Pooling"}],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "tokenizer_config.json": {"auto_map": {}},
}


@sharing
@given(altered(MODEL_FILES, json_with("architectures", "type", "path", "pooling_mode")))
def test_a_models_files(tmp_path, files):
    (tmp_path / "1_Pooling").mkdir(exist_ok=True)
    for name in MODEL_FILES:
        content = files.get(name) if isinstance(files, dict) else files
        (tmp_path / name).write_text(json.dumps(content))
    with or_a_clear_error():
        assert find_model(".", tmp_path, overrides={"num_labels": 2}).config["id2label"]
        model = find_model(".", tmp_path)
        assert model.kind in ("generate", "embed")
        assert {model.has_own_code, model.is_quantized} <= {True, False}
        assert set(pooling_modes(model)) <= set(POOLERS)


HEADER = {"__metadata__": {}, "w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}


@sharing
@given(
    altered(HEADER, json_with("shape")).map(lambda value: json.dumps(value).encode())
    | st.binary(max_size=9)
    | st.just(b"[" * 10**5)
)
def test_a_safetensors_header(header):
    file = io.BytesIO(len(header).to_bytes(8, "little") + header + bytes(24))
    with contextlib.suppress(DamagedFile):
        found = read_contents(file, "model.safetensors").tensors.values()
        assert all(type(size) is int and size >= 0 for tensor in found for size in tensor.shape)


SPECS = spelt_from(
    "0", "8", "5", ".", "*", ">=", "<", "===", "~=", ",", "v", "!", "+", "latest", "9" * 5000
)


@sharing
@given(SPECS)
def test_a_release_spec(index, spec):
    with or_a_clear_error():
        assert selection.select("vllm", [spec])


@given(spelt_from("1", "2", "0", "/", " ", "-", "²", "٣"))
def test_a_shard(spec):
    with or_a_clear_error():
        _, shard = shards.take([], spec)
        assert 1 <= shard.index <= shard.count


@given(spelt_from("a", "=", "[", "1", "9" * 5000, "True", '"', "NaN"))
def test_an_option(text):
    with or_a_clear_error():
        assert text.startswith(f"{_assignment(text)[0]}=")


@given(spelt_from("sm_", "compute_", "9", "0", "a", "²"))
def test_a_kernel_architecture(name):
    card = Gpu(**dict.fromkeys(Gpu.__dataclass_fields__, 0) | {"capability": (9, 0)})
    assert not _runs(name, card) or name.startswith(("sm_9", "sm_09", "compute_"))


@sharing
@given(spelt_from("llamafactory", "peft", "==", "0.9.0", ":", "glm4", " ", "*"))
def test_an_exporter(index, source):
    if "llamafactory" not in index.listings:
        index.publish("llamafactory", "0.9.0", {"llamafactory/data/template.py": 'name="glm4"'})
    with or_a_clear_error():
        assert find_exporter(source).requirement in ("peft", "llamafactory==0.9.0")


@sharing
@given(
    spelt_from("vllm", "==", "0.8.5", "[", "]", "@", ";", "git+", "file://", "/", ".py", "a" * 300)
)
def test_a_clients_name(index, tmp_path, source):
    # Neither the whole disk nor the working folder is a test's to read.
    if not os.path.isdir(source.replace("\0", "").strip() or ".") and "~" not in source:
        with or_a_clear_error():
            assert find_client(source, tmp_path).source


@sharing
@given(spelt_from("arch:", "./", "a", "/", "*", "Llama", "a" * 300))
def test_a_models_name(index, tmp_path, monkeypatch, source):
    monkeypatch.setattr(hub, "_commit", lambda name, revision: hub.Commit("c" * 40, ()))
    monkeypatch.setattr(hub.Snapshot, "folder", lambda snapshot: tmp_path)
    with or_a_clear_error():
        assert find_model(source, tmp_path).source == source


def wheel():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in {
            "swift/__init__.py": "import vllm",
            "vllm/a.py": "x = 1",
            "swift-1.dist-info/METADATA": "Requires-Dist: vllm>=0.5",
        }.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return data.getvalue()


@sharing
@given(damaged(wheel()))
def test_a_wheel_on_disk(index, tmp_path, data):
    (tmp_path / "swift-1-py3-none-any.whl").write_bytes(data)
    with or_a_clear_error():
        client = find_client("swift-1-py3-none-any.whl", tmp_path)
        assert all(
            client.tree.read(name) in (b"import vllm", b"x = 1") for name in client.tree.names
        )
        find_runnable(client)


@sharing
@given(damaged(wheel()))
def test_a_wheel_on_the_index(index, forget, monkeypatch, tmp_path_factory, data):
    monkeypatch.setenv("VLLM_COMPAT_CACHE", str(tmp_path_factory.mktemp("cache")))
    entry, _ = index.listings["vllm"][0]
    index.files[entry["url"]], entry["size"] = data, len(data)
    projects.releases.cache_clear()
    with or_a_clear_error():
        tree = release_tree("0.5.3")
        assert "vllm/a.py" not in tree.names or tree.read("vllm/a.py") == b"x = 1"


PAGE = {
    "filename": "vllm-1.0-py3-none-any.whl",
    "url": "/files/a.whl",
    "hashes": {},
    "size": 1,
    "requires-python": ">=3.9",
    "yanked": False,
}


@sharing
@given(altered(PAGE, json_with("url", "vllm-x.whl")))
def test_an_index_page(index, monkeypatch, tmp_path_factory, entry):
    monkeypatch.setenv("VLLM_COMPAT_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(http, "RETRY_DELAYS", ())
    index.listings["vllm"] = [(entry if isinstance(entry, dict) else {}, "2025-01-01T00:00:00Z")]
    projects.releases.cache_clear()
    with or_a_clear_error():
        assert selection.select("vllm", ["latest"]) == ["1.0"]


@sharing
@given(damaged(b"[global]\nindex-url = http://127.0.0.1/a\nextra-index-url =\n http://127.0.0.1/b"))
def test_pips_settings(tmp_path, monkeypatch, data):
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    (tmp_path / "pip.conf").write_bytes(data)
    with or_a_clear_error():
        assert "127.0.0.1/b" not in str(index_settings._pip_index()).partition("\n")[0]


REQUIREMENT_LINES = st.lists(
    spelt_from("a", ">=1", "-r ", "requirements.txt", "[", '"vllm>=', "#", "\0", "a" * 300)
    | st.sampled_from(
        [
            "project = 1",
            "[project]",
            "dependencies = 1",
            "dependencies = [1, 'a b', 'a']",
            "x = " + "[" * 9999,
        ]
    ),
    max_size=4,
)


@sharing
@given(REQUIREMENT_LINES)
def test_a_scripts_requirements(tmp_path, lines):
    block = "".join(f"# {line}\n" for line in ["/// script", *lines, "///"])
    (tmp_path / "a.py").write_bytes(f"{block}VLLM_COMPAT_MODEL".encode(errors="replace"))
    with or_a_clear_error():
        requirements = find_runnable(find_client("a.py", tmp_path)).requirements
        assert [str(Requirement(text)) for text in requirements] == list(requirements)


@sharing
@pytest.mark.parametrize("name", ["pyproject.toml", "requirements.txt", "swift/version.py"])
@given(lines=REQUIREMENT_LINES)
def test_a_folders_requirements(index, tmp_path, name, lines):
    (tmp_path / "client/swift").mkdir(parents=True, exist_ok=True)
    (tmp_path / "client/swift/__init__.py").touch()
    (tmp_path / "client" / name).write_bytes("\n".join(lines).encode(errors="replace"))
    with or_a_clear_error():
        requirements = find_runnable(find_client("client", tmp_path)).requirements
        assert [str(Requirement(text)) for text in requirements] == list(requirements)


SCALARS = st.text() | st.booleans() | st.integers() | st.floats(allow_nan=False)


@given(st.dictionaries(st.text(), SCALARS | st.lists(SCALARS, max_size=2), max_size=3))
def test_a_matrix_that_we_write_reads_back(options):
    groups = [{"models": [{"id": "m", "options": options}]}]
    assert tomli.loads(matrix_text(groups, "A remark")) == {"group": groups}
