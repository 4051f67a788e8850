"""Real uv against loopback indexes: which of the user's settings reach it, and which do not."""

import subprocess
import sys

import pytest
from uv import find_uv_bin

from vllm_compat.core.errors import HarnessError, UsageError
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.environments.overlay import build_overlay
from vllm_compat.runtime.index import settings

pytestmark = pytest.mark.slow

OFFICIAL = {"setuptools": "77.0.1", "transformers": "4.50.0", "vllm": "0.8.5"}
OVERRIDE = 'override-dependencies = ["transformers==4.0.0"]'
PROJECT = '[project]\nname = "{}"\nversion = "1"\n'


@pytest.fixture
def write(index, tmp_path, monkeypatch):
    """Write a file. The caller is in `project/sub`, and the user's and system's folders are new."""
    for version in ("4.0.0", "4.44.0", "4.50.0", "4.60.0rc1"):
        index.publish("transformers", version, uploaded="2024-01-01")
    index.publish("setuptools", "77.0.1", uploaded="2024-01-01")
    (tmp_path / "project/sub").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project/sub")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "system"))

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


def build():
    with building.use(Request("0.8.5"), print, "cpu") as environment:
        return environment


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("project/sub/uv.toml", OVERRIDE),
        ("project/pyproject.toml", '[tool.uv]\nconstraint-dependencies = ["transformers<4.45"]'),
        ("user/uv/uv.toml", 'resolution = "lowest"'),
        ("system/uv/uv.toml", '[pip]\nprerelease = "allow"'),
        ("project/uv.toml", 'exclude-dependencies = ["transformers"]'),
        ("project/uv.toml", 'exclude-newer-package = { transformers = "2020-01-01" }'),
        ("project/uv.toml", 'dependency-metadata = [{ name = "vllm", requires-dist = [] }]'),
        ("project/uv.toml", 'required-version = "<0.1"'),
        ("project/uv.toml", '[pip]\ntarget = "elsewhere"'),
    ],
)
def test_a_file_does_not_change_an_environment(write, name, text):
    write(name, text)
    assert build().packages == OFFICIAL


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("UV_OVERRIDE", "pins.txt"),
        ("UV_CONSTRAINT", "pins.txt"),
        ("UV_RESOLUTION", "lowest"),
        ("UV_PRERELEASE", "allow"),
        ("UV_CONFIG_FILE", "mine.toml"),
        ("UV_FIND_LINKS", "wheels"),
    ],
)
def test_a_variable_does_not_change_an_environment(write, index, monkeypatch, name, value):
    write("project/sub/pins.txt", "transformers==4.44.0")
    write("project/sub/mine.toml", OVERRIDE)
    index.publish("transformers", "4.51.0")
    wheel = index.listings["transformers"].pop()[0]
    with open(write(f"project/sub/wheels/{wheel['filename']}", ""), "wb") as file:
        file.write(index.files[wheel["url"]])
    monkeypatch.setenv(name, value)
    assert build().packages == OFFICIAL


def test_an_overlay_is_not_changed_either(write, index):
    environment = build()
    index.publish("peft", "1.0", requires=["transformers>=4.44"])
    write("project/uv.toml", OVERRIDE)
    assert build_overlay(environment, ["peft"], None).pins == ("peft==1.0",)


def test_an_index_is_taken_from_a_file_without_its_own_cutoff(write, index, monkeypatch):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    entry = f'url = "{index.url}", default = true, exclude-newer = "2020-01-01"'
    write("project/pyproject.toml", f"[tool.uv]\nindex = [{{ {entry} }}]")
    assert build().packages == OFFICIAL


def test_a_setting_for_the_network_still_reaches_uv(write):
    write("user/uv/uv.toml", "offline = true")
    with pytest.raises(HarnessError, match=r"network was disabled|not found in the cache"):
        build()


def test_a_broken_file_is_named(write):
    write("project/uv.toml", "index = [")
    with pytest.raises(UsageError, match=r"uv\.toml"):
        settings.configured()


def entry(name, *lines, table="index"):
    return "\n".join([f"[[{table}]]", f'url = "http://127.0.0.1:9/{name}"', *lines, ""])


def in_pyproject(name, *lines):
    return PROJECT.format(name) + "\n".join(lines) + "\n" + entry(name, table="tool.uv.index")


EVERY_LEVEL = {
    "project/uv.toml": entry("a", 'name = "same"') + entry("b", "default = true"),
    "user/uv/uv.toml": entry("c", 'name = "same"') + entry("d", "default = true") + entry("e"),
    "system/uv/uv.toml": '[pip]\nextra-index-url = ["http://127.0.0.1:9/f"]',
    "other/uv.toml": entry("other"),
}


def workspace(*lines):
    return {
        "project/pyproject.toml": in_pyproject("root", "[tool.uv.workspace]", *lines),
        "project/sub/pyproject.toml": in_pyproject("member"),
    }


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        (EVERY_LEVEL, {}),
        (EVERY_LEVEL, {"UV_NO_CONFIG": "1"}),
        (EVERY_LEVEL, {"UV_NO_SYSTEM_CONFIG": "true"}),
        (EVERY_LEVEL, {"UV_CONFIG_FILE": "../../other/uv.toml"}),
        (EVERY_LEVEL, {"UV_PROJECT": "../../other"}),
        (EVERY_LEVEL, {"UV_INDEX": "same=http://127.0.0.1:9/g http://127.0.0.1:9/h"}),
        (workspace('members = ["s*"]'), {}),
        (workspace('members = ["s*"]', 'exclude = ["sub"]'), {}),
        (workspace('members = ["elsewhere"]'), {}),
        ({"project/pyproject.toml": in_pyproject("a"), "project/sub/uv.toml": entry("b")}, {}),
        ({"project/pyproject.toml": in_pyproject("a"), "project/uv.toml": entry("b")}, {}),
        ({"project/pyproject.toml": PROJECT.format("a"), "uv.toml": entry("b")}, {}),
        ({"project/pyproject.toml": "[broken", "uv.toml": entry("b")}, {}),
    ],
)
def test_the_indexes_and_so_the_cache_keys_are_those_of_plain_uv(
    write, monkeypatch, files, variables
):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.setenv("UV_INDEX_URL", "http://127.0.0.1:9/default")
    if files is EVERY_LEVEL and not variables:
        monkeypatch.delenv("UV_INDEX_URL")
    for name, text in files.items():
        write(name, text)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    command = [find_uv_bin(), "pip", "compile", "-", "--emit-index-url", "--no-header"]
    listed = subprocess.check_output([*command, "--python", sys.executable], input=b"")
    default, *extras = listed.decode().split()[1::2]
    assert settings.configured().urls == (*extras, default)
