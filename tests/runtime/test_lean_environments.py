"""Real uv against a loopback index, with small packages under the real ones' names."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from vllm_compat.cli import main
from vllm_compat.core import cache
from vllm_compat.runtime.environments import building, storage
from vllm_compat.runtime.environments.environment import Request

pytestmark = pytest.mark.slow

MEGABYTE = "#" * 10**6
LEAN = {"vllm", "setuptools", "transformers", "torch", "nvidia-cublas", "shared"}


@pytest.fixture
def build(index):
    class Caching(index.RequestHandlerClass):
        def end_headers(self):
            if self.path.endswith(".whl"):  # Or uv fetches each wheel anew.
                self.send_header("Cache-Control", "max-age=3600, immutable")
            super().end_headers()

    index.RequestHandlerClass = Caching
    publish = index.publish
    for name in ("setuptools", "transformers", "nvidia_cublas", "compiler"):
        publish(name, "1.0")
        index.listings[name.replace("_", "-")] = index.listings.pop(name)
    publish("shared", "1.0", {"shared.py": "VALUE = 1"})
    publish("torch", "2.0", requires=["nvidia-cublas"])
    publish("tilelang", "1.0", requires=["compiler", "shared"])
    for version in ("1.0", "2.0", "3.0"):
        requires = ["torch==2.0", "tilelang", "shared", "transformers"]
        # Each differs, since uv keeps equal files once.
        publish("vllm", version, {"vllm.py": MEGABYTE + version}, requires)

    def build(version="1.0", device="cpu", **request):
        with building.use(Request(version, **request), print, device) as environment:
            return environment

    return build


def kept():
    return [folder.name.split("-")[1] for folder in storage.folders()]


def test_the_cpu_goes_without_gpu_libraries_and_cuda_does_not(build):
    assert set(build().packages) == LEAN
    assert set(build(device="cuda").packages) == LEAN | {"tilelang", "compiler"}


def test_a_full_environment_serves_the_cpu(build):
    assert build(device="cuda") == build()
    assert kept() == ["1.0"]


def test_a_rehearsal_gets_the_gpu_libraries_and_serves_the_cpu_but_no_card(build):
    assert set(build(device=building.REHEARSAL).packages) == LEAN | {"tilelang", "compiler"}
    assert build(device=building.REHEARSAL) == build() != build(device="cuda")


def test_a_layer_gets_what_its_client_needs_though_the_base_left_it_out(build, index):
    index.publish("plain", "1.0", requires=["vllm"])
    index.publish("kernelled", "1.0", requires=["vllm", "tilelang"])
    assert set(build(extras=("plain==1.0",)).packages) == LEAN | {"plain"}
    layer = build(extras=("kernelled==1.0",))
    assert set(layer.packages) == LEAN | {"kernelled", "tilelang", "compiler"}
    assert layer.later == ["kernelled"]


def test_cpu_torch_is_taken_where_the_index_has_it(build, index):
    index.publish("torch", "2.0+cpu")
    index.publish("torch", "2.0+cu128", requires=["nvidia-cublas"])
    packages = build().packages
    assert (packages["torch"], set(packages)) == ("2.0+cpu", LEAN - {"nvidia-cublas"})
    assert build(device="cuda").packages["torch"] == "2.0+cu128"


@pytest.fixture
def binaries(build, index):
    """Publish a torch that maps one of two large libraries. Return what an environment has of them."""
    maps = (
        "import mmap, os\n"
        "with open(os.path.dirname(__file__) + '/nvidia/libused.so.1', 'rb') as file:\n"
        "    MAPPED = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)\n"
    )
    names = ("libused.so.1", "libunused.so.1", "table.json")
    index.publish("libraries", "1.0", {f"nvidia/{name}": 3 * MEGABYTE + name for name in names})
    index.publish("torch", "3.0", {"torch.py": maps}, ["libraries"])
    for version in ("4.0", "5.0"):
        index.publish("vllm", version, requires=["torch==3.0"])

    def binaries(version, device="cpu"):
        folder = Path(build(version, device).python).parents[1]
        return {path.name: path for path in folder.glob("lib/*/site-packages/nvidia/*")}

    return binaries


def test_a_binary_that_is_never_loaded_takes_no_room_and_the_rest_is_still_shared(binaries):
    first, second = binaries("4.0"), binaries("5.0")
    assert set(first) == set(second) == {"libused.so.1", "table.json"}
    assert first["libused.so.1"].samefile(second["libused.so.1"])
    assert storage.total_size() < 7e6
    for folder in storage.folders():
        storage.remove(folder)
    assert storage.total_size() < 1e6


def test_a_full_environment_has_every_binary_whichever_came_first(binaries):
    binaries("4.0")
    full = binaries("4.0", "cuda")
    assert "libunused.so.1" not in binaries("5.0")
    assert full["libunused.so.1"].stat().st_size > 3e6


@pytest.fixture
def kernels(build, index, tmp_path):
    """Publish a torch whose library has GPU code and data. Return what an environment reads of both."""
    (tmp_path / "kernels.c").write_text(
        '__attribute__((section(".nv_fatbin"))) const char code[12000000] = {[6000000] = 1};'
        "const char data[3000000] = {[1500000] = 2};"
        "int both(void) { return *(volatile char *)&code[6000000] + *(volatile char *)&data[1500000]; }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "kernels.so", "kernels.c"], check=True)
    files = {
        "torch.py": "import ctypes; BOTH = ctypes.CDLL(__file__[:-8] + 'kernels.so').both()",
        "kernels.so": (tmp_path / "kernels.so").read_bytes(),
    }
    index.publish("torch", "3.0", files)
    for version in ("4.0", "5.0"):
        index.publish("vllm", version, requires=["torch==3.0"])

    def read(version, device="cpu"):
        command = [build(version, device).python, "-c", "import torch; print(torch.BOTH)"]
        return int(subprocess.check_output(command))

    return read


def test_gpu_code_takes_no_room_and_its_library_is_downloaded_once(kernels, capsys):
    assert kernels("4.0") == 2
    assert kernels("5.0") == kernels("5.0", building.REHEARSAL) == 2
    assert re.findall(r"installing (\d) packages", capsys.readouterr().out) == ["3", "2", "2"]
    assert 3e6 < storage.total_size() < 4e6


def test_a_layer_keeps_no_whole_copy_of_a_trimmed_package_in_the_store(kernels, build, index):
    index.publish("plain", "1.0", requires=["vllm"])
    build("4.0", extras=("plain==1.0",))
    assert kernels("5.0") == 2
    assert storage.total_size() < 4e6


def test_a_card_keeps_its_code_whichever_came_first(kernels):
    assert [kernels("4.0"), kernels("4.0", "cuda"), kernels("5.0")] == [2, 3, 2]
    assert kernels("4.0", "cuda") == 3


def test_environments_share_files_and_bytecode(build):
    first = build("1.0").python
    subprocess.run([first, "-E", "-c", "import shared, vllm"], check=True)
    ours, theirs = (Path(python).parents[1] for python in (first, build("2.0").python))
    (compiled,) = [path for path in theirs.rglob("*.pyc") if "virtualenv" not in path.name]
    assert compiled.name.startswith("shared.")
    assert compiled.samefile(ours / compiled.relative_to(theirs))


def test_the_cap_evicts_the_least_recently_used_with_its_downloads(build, monkeypatch):
    for version in ("1.0", "2.0", "1.0"):
        build(version)
    before = storage.total_size()
    monkeypatch.setenv(storage.CAP_VARIABLE, f"{(before + 10**4) / 1e9:.9f}")
    build("3.0")
    assert kept() == ["1.0", "3.0"]
    assert storage.total_size() < before + len(MEGABYTE) / 2
    unpacked = {path.name for path in (cache.root() / "uv").glob("archive-*/*/*.dist-info")}
    assert {"shared-1.0.dist-info"} == unpacked & {"shared-1.0.dist-info", "vllm-2.0.dist-info"}
    assert build("2.0").packages["vllm"] == "2.0"


def test_the_cap_spares_what_is_in_use(build, monkeypatch, capsys):
    monkeypatch.setenv(storage.CAP_VARIABLE, "0")
    with building.use(Request("1.0"), print, "cpu") as held:
        build("2.0")
        build("3.0")
        assert os.path.exists(held.python)
    assert kept() == ["1.0", "3.0"]
    assert "over its cap" in capsys.readouterr().out


def test_a_cap_that_is_no_number_is_refused(index, monkeypatch, capsys):
    monkeypatch.setenv(storage.CAP_VARIABLE, "lots")
    assert main(["cache", "list"]) == 2
    assert "number of gigabytes" in capsys.readouterr().err
