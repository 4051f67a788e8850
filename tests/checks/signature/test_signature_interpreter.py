"""`--python` reads the files that are installed, whatever the index holds under their version."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest
from signature_kit import NEW, OLD, release_files

pytestmark = pytest.mark.published

CLIENT = "import vllm\nif vllm.__version__ >= '0.2':\n    vllm.SamplingParams(best_of=2)\n"


@pytest.fixture
def python(tmp_path):
    venv.create(tmp_path / "venv", symlinks=sys.platform != "win32")
    (tmp_path / "client.py").write_text(CLIENT)
    return tmp_path / "venv" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def install(python, release, version, elsewhere=None):
    ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
    site = Path(subprocess.check_output([python, "-c", ask], text=True).strip())
    record = site / f"vllm-{version}.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    files = release_files(release)
    files["vllm/__init__.py"] += b"\nraise SystemExit('vLLM was imported')\n"
    for name, content in files.items():
        path = (elsewhere or site) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    if elsewhere:
        (site / "editable.pth").write_text(str(elsewhere))


@pytest.mark.parametrize("version", ["0.11.0", "0.11.0+cpu", "0.11.1rc2.dev7+g1234567", "99.0"])
def test_a_build_of_any_version_is_read(compat, python, tmp_path, version):
    install(python, NEW, version)
    (tmp_path / "client.py").write_text("import vllm\nvllm.SamplingParams(best_of=2)\n")
    run = compat("api", "client.py", "--python", python, cwd=tmp_path)
    [finding] = run.results["findings"]
    assert (run.status, finding["name"], finding["vllm"]) == (1, "best_of", [version])
    assert f'"vllm=={version.partition("+")[0]}"' in (run.out / finding["repro"]).read_text()


def test_an_edited_checkout_is_read_anew(compat, python, tmp_path):
    statuses = []
    for release in (OLD, NEW):
        install(python, release, "0.2.1.dev1", elsewhere=tmp_path / "checkout")
        run = compat("api", "client.py", "--python", python, cwd=tmp_path, fresh=False)
        statuses.append(run.cell()["status"])
    assert statuses == ["pass", "fail"]


def test_a_record_without_files_gives_no_verdict(compat, python, tmp_path):
    install(python, NEW, "0.2.1.dev1", elsewhere=tmp_path / "checkout")
    (tmp_path / "checkout/vllm/__init__.py").unlink()
    cell = compat("api", "client.py", "--python", python, cwd=tmp_path).cell()
    assert (cell["status"], cell["findings"]) == ("error", [])
    assert cell["reason"].startswith("Cannot find vLLM's files")
