"""Each kind of file, saved in each way that people save them, plans the same cells."""

import json
from pathlib import Path

import fastjsonschema
import pytest
import tomli
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import vllm_compat
from vllm_compat.core.errors import UsageError
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.clients import find_client
from vllm_compat.inputs.deployments.reading import starts_a_server
from vllm_compat.inputs.model_lookup import find_model
from vllm_compat.inputs.runnable_clients import declared_requirements
from vllm_compat.matrix.groups import MODEL_KEYS
from vllm_compat.matrix.tables import shipped_matrices
from vllm_compat.run.planning import GROUP_KEYS, plan

FILES = {
    "matrix.toml": 'vllm = ["0.8.5"]\nmodels = ["模型"]\ntemplates = ["t.jinja"]\nmessages = ["m.jsonl"]\n',
    "模型/config.json": '{\n"architectures": ["LlamaForCausalLM"],\n"note": "你好"\n}\n',
    "t.jinja": "你好\n{{ messages }}",
    "m.jsonl": '[{"role": "user", "content": "你好"}]\n[{"role": "user", "content": "b"}]\n',
}
WAYS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "blank lines": lambda text: text.replace("\n", "\n\n  \n").encode(),
}
COLLECTING = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def read(index, tmp_path):
    def of(changed=None):
        folder = tmp_path / "my 实验 folder"
        (folder / "模型").mkdir(parents=True, exist_ok=True)
        for name, text in FILES.items():
            (folder / name).write_bytes((changed or {}).get(name, text.encode()))
        cells = plan([str(folder / "matrix.toml")], {}, Settings())
        return [
            (c.id, c.model.config, c.template and c.template.variants, c.conversations)
            for c in cells
        ]

    return of


@pytest.mark.parametrize(
    ("name", "way"),
    # In a template, blank lines are part of the prompt.
    [(name, way) for name in FILES for way in WAYS if (name, way) != ("t.jinja", "blank lines")],
)
def test_the_way_of_saving_makes_no_difference(read, name, way):
    clean = read()
    assert (clean[-1][2], len(clean[-1][3])) == ({"default": FILES["t.jinja"]}, 2)
    assert read({name: WAYS[way](FILES[name])}) == clean


@pytest.mark.parametrize("name", FILES)
def test_a_local_code_page_is_refused_with_the_file_and_line(read, name):
    line = FILES[name].encode("ascii", "replace").partition(b"?")[0].count(b"\n") + 1
    with pytest.raises(UsageError, match=rf"{name}:{line}: .* not UTF-8"):
        read({name: FILES[name].encode("gb18030")})


@pytest.mark.parametrize(
    ("clean", "written"),
    [
        ('["0.8.5"]', '"v0.8.5"'),
        ('["0.8.5"]', '[" V0.8.5 "]'),
        ("vllm", "vLLM"),
        ('["t.jinja"]', '"t.jinja"'),
    ],
)
def test_the_way_of_spelling_makes_no_difference(read, clean, written):
    assert read({"matrix.toml": FILES["matrix.toml"].replace(clean, written).encode()}) == read()


def test_only_a_models_own_files_are_held_to_plain_utf8(model, tmp_path):
    folder = model()
    (folder / "._config.json").write_bytes(b"\0\5\x16\7\xd8")
    (folder / "generation_config.json").write_text("{}", "utf-16")
    assert find_model(str(folder), tmp_path).oddly_saved == ["generation_config.json"]


@pytest.mark.parametrize("way", WAYS)
def test_a_deployment_and_a_requirements_file_are_found_however_they_are_saved(index, way):
    Path("serve.sh").write_bytes(WAYS[way]("vllm serve a/b\n"))
    Path("requirements.txt").write_bytes(WAYS[way]("vllm>=0.8\n"))
    assert starts_a_server("serve.sh")
    assert str(find_client(".", Path()).declared) == ">=0.8"


def test_a_broken_project_file_is_not_taken_for_one_without_requirements(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies\xa0= ["numpy"]\n', "utf-8")
    with pytest.raises(UsageError, match=r"pyproject\.toml is not valid TOML .*line 2"):
        declared_requirements(tmp_path)


def test_a_key_in_two_spellings_is_ambiguous(read):
    with pytest.raises(UsageError, match=r"matrix\.toml:5: 'VLLM' and 'vllm'"):
        read({"matrix.toml": (FILES["matrix.toml"] + 'VLLM = "latest"').encode()})


@COLLECTING
@given(st.sampled_from(list(FILES)), st.integers(0, 90), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_gives_cells_or_a_clear_error(read, name, place, length, junk):
    data = FILES[name].encode()
    if name == "matrix.toml":  # A damaged name must not be taken to the hub.
        data = data.replace('"模型"'.encode(), '"./模型"'.encode())
        place = place % 16
    try:
        assert read({name: data[:place] + junk + data[place + length * (name != "matrix.toml") :]})
    except UsageError as error:
        assert "\n" not in str(error)  # noqa: PT017


def test_the_matrix_schema_has_the_readers_keys_and_takes_the_shipped_files():
    schema = json.loads(
        Path(vllm_compat.__file__).with_name("schemas").joinpath("matrix.json").read_text()
    )
    assert set(schema["propertyNames"]["enum"]) == {*GROUP_KEYS, "group"}
    assert set(schema["definitions"]["model"]["anyOf"][1]["properties"]) == set(MODEL_KEYS)
    validate = fastjsonschema.compile(schema)
    for path in shipped_matrices().values():
        validate(tomli.loads(path.read_text()))
    for wrong in ({"vllm": 0.1}, {"modles": "a"}, {"group": [{"expect": {"code": "load.crash"}}]}):
        with pytest.raises(fastjsonschema.JsonSchemaValueException):
            validate(wrong)
