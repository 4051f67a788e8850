"""Wheels, commits and folders in place of a release, with real uv against a loopback index."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from vllm_compat.checks.context import Context
from vllm_compat.checks.script import pins_of
from vllm_compat.cli import main
from vllm_compat.core.errors import HarnessError, UsageError
from vllm_compat.core.settings import Settings
from vllm_compat.matrix.cells import Cell
from vllm_compat.runtime.environments import building, storage
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.index.selection import select

pytestmark = pytest.mark.slow

COMMIT = "ab" * 20
PACKAGE = {
    "vllm/__init__.py": "",
    "vllm/engine.py": "def start(): return 'released'\n",
    "vllm/old/__init__.py": "",
    "vllm/_C.abi3.so": "",
    "vllm/third_party/fetched/__init__.py": "KERNELS = 1\n",
}


@pytest.fixture(autouse=True)
def libraries(index):
    index.publish("vllm", "0.12.0", PACKAGE, ["transformers>=4.44"], uploaded="2025-06-01")
    index.publish("transformers", "4.50.0", uploaded="2024-01-01")
    index.publish("transformers", "5.0.0", uploaded="2026-01-01")
    index.publish("setuptools", "77.0.1", uploaded="2024-01-01")
    index.publish("newcomer", "1.0", uploaded="2024-01-01")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def source(tmp_path):
    files = {
        "PKG-INFO": "Name: vllm\nVersion: 0.12.0\n",
        "requirements/cuda.txt": "# Ours\n-r common.txt\n--extra-index-url x\nnewcomer == 1.0 # why\n",
        "requirements/common.txt": "transformers >= 4.44\n",
        "vllm/__init__.py": "",
        "vllm/engine.py": "def start(): return 'edited 1'\n",
    }
    return write(tmp_path / "my vllm", files)


def wheel(index, version, returns, requires=("transformers",)):
    """Serve a wheel that the package index does not list, and return its entry."""
    index.publish("vllm", version, {**PACKAGE, "vllm/engine.py": returns}, requires)
    return index.listings["vllm"].pop()


def printed(spec, code="from vllm.engine import start; print(start())", **request):
    (label,) = select("vllm", [str(spec)])
    with building.use(Request(label, **request), print, "cpu") as environment:
        assert environment.packages["vllm"] == label
        ran = subprocess.run(
            [environment.python, "-c", code], capture_output=True, text=True, cwd="/"
        )
    return (ran.stdout or ran.stderr).splitlines()[-1], environment


def cells(*arguments):
    status = main([*map(str, arguments), "--out", "out"])
    found = json.loads(Path("out/results.json").read_text())["cells"]
    return status, [(cell["vllm"], cell["status"]) for cell in found]


def test_a_folder_runs_with_its_own_requirements_and_an_edit_needs_no_new_environment(source):
    said, environment = printed(source)
    assert said == "edited 1"
    assert (environment.packages["newcomer"], environment.pins["transformers"]) == ("1.0", "4.50.0")
    # Of the same size and perhaps the same second, so stale bytecode would serve.
    write(source, {"vllm/engine.py": "def start(): return 'edited 2'\n"})
    said, after = printed(source)
    assert said == "edited 2"
    assert after.identity != environment.identity
    assert len(storage.folders()) == 1
    assert printed("0.12.0")[0] == "released"
    assert f"vllm @ {source.as_uri()}" in "".join(pins_of(after))


def test_what_a_folder_lacks_is_gone_unless_compiling_makes_it(source):
    assert "No module named 'vllm.old'" in printed(source, "import vllm.old")[0]
    assert printed(source, "from vllm.third_party.fetched import KERNELS; print(KERNELS)")[0] == "1"


def test_what_an_earlier_compile_left_in_the_folder_gives_way_to_the_releases(source):
    code = "from vllm.third_party.fetched import KERNELS; print(KERNELS)"
    stale = {"vllm/third_party/fetched/__init__.py": "KERNELS = 0\n"}
    write(source, {**stale, ".gitignore": "vllm/third_party/fetched/\n"})
    assert printed(source, code)[0] == "1"
    (source / ".gitignore").unlink()
    assert printed(source, code)[0] == "0"
    (source / "vllm/third_party/fetched/__init__.py").unlink()
    assert printed(source, code)[0] == "1"


def test_a_pin_is_a_layer_over_the_folder(source):
    said, environment = printed(source, transformers="5.0.0")
    assert (said, environment.pins["transformers"]) == ("edited 1", "5.0.0")


def test_a_folder_that_asks_for_more_than_its_time_had_gets_it(source):
    write(source, {"requirements/common.txt": "transformers >= 5\n"})
    assert printed(source)[1].pins["transformers"] == "5.0.0"


def test_a_run_does_not_change_the_files_under_another(source):
    with building.use(Request(select("vllm", [str(source)])[0]), print, "cpu"):
        assert printed(source)[0] == "edited 1"
        write(source, {"vllm/engine.py": "def start(): return 'edited 2'\n"})
        with pytest.raises(HarnessError, match="earlier state"):
            printed(source)
    assert printed(source)[0] == "edited 2"


def test_api_reads_a_folder_and_sees_an_edit(source, tmp_path):
    code = "import vllm._C\nfrom vllm.engine import start\nstart()\n"
    client = write(tmp_path / "client", {"use.py": code})
    status, ((before, verdict),) = cells("api", client, "--vllm", "my vllm")
    assert (status, verdict) == (0, "pass")
    assert before.startswith("0.12.0+folder.")
    write(source, {"vllm/engine.py": "def start(model): ...\n"})
    status, ((after, verdict),) = cells("api", client, "--vllm", "my vllm")
    assert (status, verdict) == (1, "fail")
    assert after != before
    assert not storage.folders()


def test_upgrade_judges_a_folder_and_pins_no_label(source, tmp_path, monkeypatch, capsys):
    files = {"app.py": "from vllm.engine import start\n", "requirements.txt": "vllm==0.11.0\n"}
    monkeypatch.chdir(write(tmp_path / "repository", files))
    assert main(["upgrade", "--vllm", str(source), "--out", "../out"]) == 0
    answer = json.loads((tmp_path / "out/results.json").read_text())["upgrade"]
    assert (answer["unchanged"][:13], answer["patch"]) == ("0.12.0+folder", None)
    assert "Pin vllm" not in capsys.readouterr().out


def test_a_matrix_finds_a_folder_from_its_own_place_and_may_exclude_it(source, tmp_path):
    matrix = 'clients = "."\nvllm = ["../my vllm", "0.12.0"]\n'
    place = write(tmp_path / "client", {"use.py": "import vllm.engine\n", "m.toml": matrix})
    assert [label[:13] for label, _ in cells("run", "client/m.toml")[1]] == [
        "0.12.0",
        "0.12.0+folder",
    ]
    write(place, {"m.toml": f'{matrix}[[exclude]]\nvllm = "../my vllm"\n'})
    assert cells("run", "client/m.toml") == (0, [("0.12.0", "pass")])


def test_a_checkout_is_numbered_by_its_tags_or_else_follows_the_newest(source):
    def git(*words):
        who = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        subprocess.run(["git", *who, *words], cwd=source, check=True, capture_output=True)

    def number():
        return select("vllm", [str(source)])[0].partition("+")[0]

    (source / "PKG-INFO").unlink()
    git("init")
    git("commit", "--allow-empty", "-m", "first")
    assert number() == "0.12.1.dev1"
    git("tag", "v0.10.0")
    assert number() == "0.10.0"
    git("commit", "--allow-empty", "-m", "second")
    assert number() == "0.10.1.dev1"


def test_a_folder_never_takes_a_gpu(source):
    context = Context(Settings(), "cuda", print)
    labels = select("vllm", ["0.12.0", str(source)])
    assert [context.for_cell(Cell("load", Request(v))).device for v in labels] == ["cuda", "cpu"]


def test_a_wheel_at_a_path_is_not_taken_for_the_release_or_for_its_last_content(index, tmp_path):
    path = tmp_path / "vllm-0.12.0-py3-none-any.whl"
    for word in ("first", "other"):
        entry, _ = wheel(index, "0.12.0", f"def start(): return {word!r}\ndef {word}(): ...")
        path.write_bytes(index.files[entry["url"]])
        assert printed(path.name)[0] == word
        client = write(tmp_path / "client", {"use.py": "from vllm.engine import first\n"})
        assert cells("api", client, "--vllm", path)[0] == (word != "first")


def test_a_wheel_at_an_address(index):
    entry, _ = wheel(index, "0.13.0.dev1", "def start(): return 'fetched'")
    said, environment = printed(index.address + entry["url"], transformers="4.50.0")
    assert (said, environment.pins["transformers"]) == ("fetched", "4.50.0")


@pytest.fixture
def main_branch(index):
    """Serve vLLM's own index, and a source package whose setup.py says where that is."""
    for page, version in (("nightly", "0.13.0.dev9+gcdcdcd"), (COMMIT, "0.13.0.dev4+gababab")):
        entry, _ = wheel(index, version, f"def start(): return {page!r}")
        index.listings[f"{page}/vllm"] = [(entry, "2026-01-01T00:00:00Z")]
    setup, buffer = f'url = f"{index.address}/{{commit}}/vllm/"'.encode(), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        member = tarfile.TarInfo("vllm-0.12.0/setup.py")
        member.size = len(setup)
        archive.addfile(member, io.BytesIO(setup))
    index.files["/files/vllm-0.12.0.tar.gz"] = buffer.getvalue()
    entry = {"filename": "vllm-0.12.0.tar.gz", "url": "/files/vllm-0.12.0.tar.gz", "hashes": {}}
    index.listings["vllm"].append((entry, "2025-06-01T00:00:00Z"))


def test_nightly_and_a_commit_come_from_the_index_that_vllm_names(main_branch, tmp_path):
    said, environment = printed("nightly")
    assert (said, environment.pins["transformers"]) == ("nightly", "5.0.0")
    assert printed(COMMIT)[0] == COMMIT
    client = write(tmp_path / "client", {"use.py": "from vllm.engine import start\n"})
    assert cells("api", client, "--vllm", "nightly", "--vllm", COMMIT, "--vllm", "latest") == (
        0,
        [("0.12.0", "pass"), ("0.13.0.dev4+gababab", "pass"), ("0.13.0.dev9+gcdcdcd", "pass")],
    )
    with pytest.raises(HarnessError, match="has no build of cdcd"):
        select("vllm", ["cd" * 20])


def test_a_variable_names_another_wheel_index(main_branch, index, monkeypatch):
    monkeypatch.setenv("VLLM_COMPAT_WHEEL_INDEX", f"{index.address}/mirror/")
    index.listings["mirror/nightly/vllm"] = index.listings[f"{COMMIT}/vllm"]
    assert select("vllm", ["nightly"]) == ["0.13.0.dev4+gababab"]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("abc1234", "all 40 characters"),
        ("nighly", "'nightly'"),
        ("./nowhere", "nowhere"),
        ("my vllm/vllm", "is not vLLM's source"),
        ("vllm.whl", "not named like a wheel"),
        ("vllm-1-py3-none-any.whl", "not a readable wheel"),
        ("torch-1-py3-none-any.whl", "a wheel of torch"),
        ("http://me:secret@127.0.0.1/vllm-1-py3-none-any.whl", "no login or token"),
    ],
)
def test_what_is_no_build_is_refused_with_its_cause(source, tmp_path, spec, cause):
    for name in ("vllm.whl", "vllm-1-py3-none-any.whl", "torch-1-py3-none-any.whl"):
        (tmp_path / name).write_text("<html>")
    with pytest.raises(UsageError, match=cause) as raised:
        select("vllm", [spec])
    assert "secret" not in str(raised.value)


def test_a_folder_called_like_a_release_needs_a_slash(source, tmp_path):
    for name in ("latest", "0.12.0"):
        shutil.copytree(source, tmp_path / name)
        assert select("vllm", [name]) == ["0.12.0"]
        assert "+folder" in select("vllm", [f"./{name}"])[0]
