"""Real uv against a loopback index. The packages are empty, since only their versions matter."""

import io
import shutil
import subprocess
import tarfile
import types
from pathlib import Path

import pytest
from uv import find_uv_bin

from vllm_compat.cli import main
from vllm_compat.core import cache
from vllm_compat.core.errors import HarnessError, Unsupported
from vllm_compat.runtime.environments import building, storage
from vllm_compat.runtime.environments.environment import Request

pytestmark = pytest.mark.slow


@pytest.fixture
def build(index):
    for version, uploaded in (
        ("4.0.0", "2020"),
        ("4.44.0", "2023"),
        ("4.50.0", "2024"),
        ("5.0.0", "2026"),
    ):
        index.publish("transformers", version, uploaded=f"{uploaded}-01-01")
    index.publish("setuptools", "77.0.1", uploaded="2024-01-01")
    said = []

    def build(**request):
        with building.use(Request("0.8.5", **request), said.append) as environment:
            return environment

    build.said = said
    return build


@pytest.mark.parametrize(
    ("asked", "transformers"),
    [({}, "4.50.0"), ({"resolve": "today"}, "5.0.0"), ({"transformers": "5.0.0"}, "5.0.0")],
)
def test_pins_follow_the_date(build, asked, transformers):
    assert build(**asked).packages == {
        "setuptools": "77.0.1",
        "transformers": transformers,
        "vllm": "0.8.5",
    }


def test_without_upload_times_the_oldest_allowed_is_taken_and_it_says_so(build, index):
    index.has_times = False
    assert build().packages["transformers"] == "4.44.0"
    assert any("no upload times" in line for line in build.said)


def test_a_pin_that_the_release_excludes_is_unsupported(build):
    with pytest.raises(Unsupported, match=r"transformers>=4\.44"):
        build(transformers="4.0.0")


def test_it_is_built_once_unless_left_half_built(build):
    assert build() == build()
    assert sum("to download" in line for line in build.said) == 1
    (storage.folders()[0] / storage.RECORD).unlink()
    build()
    assert sum("to download" in line for line in build.said) == 2


def test_a_full_disk_is_noticed_before_any_download(build, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=10))
    with pytest.raises(HarnessError, match="cache prune"):
        build()
    assert storage.folders() == []


def test_clearing_spares_what_is_in_use(build):
    with building.use(Request("0.8.5"), print):
        assert main(["cache", "clear"]) == 0
        assert len(storage.folders()) == 1
    main(["cache", "prune"])
    assert len(storage.folders()) == 1
    main(["cache", "clear"])
    assert storage.folders() == []


def test_clearing_removes_all_of_ours_and_nothing_else(build, index):
    index.publish("tool", "1.0", {"tool.py": "import vllm"})
    index.publish("vllm", "1.0", {"vllm/__init__.py": ""})
    build()
    assert main(["api", "tool", "--vllm", "1.0"]) == 0
    root = cache.root()
    folders = [root, *root.iterdir(), *root.glob("sources/??"), root / "environments/vllm-mine"]
    theirs = {folder / name for folder in folders for name in ("notes.json", "my/work.txt")}
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    for action in ("prune", "clear"):
        assert main(["cache", action]) == 0
    left = {path for path in root.rglob("*") if path.is_file() and path.stat().st_size}
    assert {path for path in left if path.name != cache.TAG_FILE} == theirs


def test_a_uv_cache_that_was_there_first_is_not_cleared(index, tmp_path):
    root = cache.root()
    subprocess.run([find_uv_bin(), "venv", "--cache-dir", root / "uv", "mine"], check=True)
    before = set(root.rglob("*"))
    main(["cache", "clear"])
    assert len(before) > 3
    assert set(root.rglob("*")) == before


def test_a_layer_holds_only_what_its_base_lacks(build, index):
    index.publish("client", "1.0", uploaded="2026-02-01")
    layer = build(extras=("client==1.0",), extras_date="2026-02-01T00:00:00+00:00")
    assert layer.packages == {**build().packages, "client": "1.0"}
    own = Path(layer.python).parents[1].glob("lib/*/site-packages/*.dist-info")
    assert [path.name for path in own] == ["client-1.0.dist-info"]


def test_a_pair_that_cannot_be_installed_is_unsupported_with_the_reason(build):
    with pytest.raises(Unsupported, match=r"transformers>=4\.44"):
        build(extras=("transformers<4.1",))


def test_a_dependency_that_the_index_lacks_is_no_incompatibility(build):
    with pytest.raises(HarnessError, match="absent"):
        build(extras=("absent",))


def test_a_version_that_cannot_be_built_gives_way_to_one_with_a_wheel(build, index):
    index.publish("codec", "1.0", uploaded="2024-01-01")
    archive, files = (
        io.BytesIO(),
        {"PKG-INFO": b"Metadata-Version: 2.2\nName: codec\nVersion: 2.0\n"},
    )
    files["pyproject.toml"] = b'[build-system]\nrequires = []\nbuild-backend = "absent"\n'
    with tarfile.open(fileobj=archive, mode="w:gz") as source:
        for name, data in files.items():
            member = tarfile.TarInfo(f"codec-2.0/{name}")
            member.size = len(data)
            source.addfile(member, io.BytesIO(data))
    index.files["/files/codec-2.0.tar.gz"] = archive.getvalue()
    entry = {"filename": "codec-2.0.tar.gz", "url": "/files/codec-2.0.tar.gz", "hashes": {}}
    index.listings["codec"].append((entry, "2024-02-01T00:00:00Z"))
    assert build(extras=("codec",)).packages["codec"] == "1.0"
