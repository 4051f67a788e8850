"""A project's own tests run inside each release's environment."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest
from uv import find_uv_bin

from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request

FILES = {
    "pyproject.toml": """
        [project]
        name = "owls"
        version = "1.2"
        dependencies = ["vllm>=99", "cowsay"]
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"
        [tool.pytest.ini_options]
        markers = ["slow: it takes long"]
    """,
    "src/owls/__init__.py": """
        import cowsay
        def beams(width):
            import vllm
            return vllm.SamplingParams(use_beam_search=True, best_of=width, temperature=0)
    """,
    "tests/conftest.py": """
        import pytest
        def pytest_addoption(parser):
            parser.addoption("--width", type=int, default=0)
        @pytest.fixture
        def width(request):
            return request.config.getoption("--width")
    """,
    "tests/test_engine.py": """
        import pytest, vllm, owls
        pytestmark = pytest.mark.each_vllm
        def test_beams(width):
            assert owls.beams(width).best_of == 2
        @pytest.mark.slow
        @pytest.mark.parametrize("count", [2, 3])
        def test_generates(miniature, engine_options, count):
            model = miniature("arch:LlamaForCausalLM")
            llm = vllm.LLM(model, **engine_options(model))
            (output,) = llm.generate("Owls", vllm.SamplingParams(max_tokens=count, ignore_eos=True))
            assert len(output.outputs[0].token_ids) == count
    """,
    "tests/test_moved.py": """
        import pytest
        from vllm.utils import get_open_port
        @pytest.mark.each_vllm
        def test_imports(): pass
    """,
    "tests/test_usual.py": """
        import importlib.metadata, os, sys, time, pytest
        each = pytest.mark.each_vllm
        @pytest.fixture(scope="module")
        def log():
            yield []
            with open("torn-down", "a") as file:
                file.write("x")
        def test_unmarked():
            assert "vllm" not in sys.modules
        @each
        def test_crash(): os.abort()
        @each
        def test_first(log, vllm_version):
            assert "vllm" in sys.modules and importlib.metadata.version("owls") == "1.2"
            log.append(str(vllm_version))
        @each
        def test_second(log):
            assert log == [importlib.metadata.version("vllm")]
        @each
        def test_assertion():
            print("the owls are here")
            assert [1, 2] == [1, 3]
        @each
        def test_skip(): pytest.skip("no owls")
        @each
        @pytest.mark.xfail(reason="known")
        def test_xfail(): assert False
        @each
        def test_cuda():
            import torch
            torch.zeros(1).cuda()
        @each
        def test_undeclared(): import no_such_owl
    """,
}


BESIDE = """
    import pathlib
    def test_beside(miniature, engine_options, vllm_version):
        model = miniature("arch:LlamaForCausalLM")
        assert pathlib.Path(model, "model.safetensors").exists()
        assert (str(vllm_version), engine_options(model)["dtype"]) == ("0.8.5", "float32")
"""
ROOT = Path(__file__).parents[2]


class Run:
    def __init__(self, project, *arguments, python=sys.executable):
        command = [
            python,
            "-m",
            "pytest",
            "--junit-xml=junit.xml",
            "--compat-device=cpu",
            *arguments,
        ]
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        ran = subprocess.run(command, cwd=project, env=variables, capture_output=True, text=True)
        self.project, self.text = project, ran.stdout + ran.stderr
        assert ran.returncode in (0, 1), self.text
        cases = ElementTree.parse(project / "junit.xml").iter("testcase")
        self.ends = {case.get("name"): case[0].tag if len(case) else "passed" for case in cases}
        results = project / "vllm-compat-results/results.json"
        self.results = json.loads(results.read_text()) if results.exists() else None

    def cell(self, test, release):
        (cell,) = (
            c for c in self.results["cells"] if c["row"].endswith(test) and c["vllm"] == release
        )
        return cell


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    def write(**more):
        folder = tmp_path_factory.mktemp("project")
        for name, text in {**FILES, **more}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        return folder

    return write


@pytest.fixture(scope="module")
def usual(project):
    return Run(project(), "--compat-vllm=0.8.5", "tests/test_usual.py", "-rs")


@pytest.mark.parametrize(
    ("releases", "more"),
    [
        (["0.5.3", "latest"], ["-n", "2"]),
        pytest.param(["0.5.4", "0.8.5", "latest"], [], marks=pytest.mark.thorough),
        pytest.param(["0.5.4", "0.8.5", "latest"], ["-n", "2"], marks=pytest.mark.thorough),
    ],
)
def test_each_release_gets_its_own_verdict(project, newest, releases, more):
    flags = [f"--compat-vllm={release}" for release in releases]
    run = Run(project(), *flags, "--width=2", "--ignore=tests/test_usual.py", *more)
    wanted = {}
    for release in [*releases[:-1], newest]:
        wanted[f"test_beams[vllm-{release}]"] = "passed" if "0.5." in release else "failure"
        wanted[f"test_imports[vllm-{release}]"] = "failure" if release == newest else "passed"
        wanted |= {f"test_generates[vllm-{release}-{count}]": "passed" for count in (2, 3)}
    assert run.ends == wanted, run.text
    cell = run.cell("test_beams", newest)
    (finding,) = (own for own in run.results["findings"] if own["id"] in cell["findings"])
    assert (cell["check"], finding["code"]) == ("test", "test.failed")
    assert (finding["file"], finding["line"]) == ("src/owls/__init__.py", 5)
    assert "cannot import name 'get_open_port'" in run.text


def test_a_crash_costs_that_test_alone(usual):
    assert "SIGABRT" in usual.cell("test_crash", "0.8.5")["reason"]
    assert usual.ends["test_first[vllm-0.8.5]"] == "passed", usual.text


def test_fixtures_keep_their_scope_and_are_torn_down(usual):
    assert usual.ends["test_second[vllm-0.8.5]"] == "passed", usual.text
    assert (usual.project / "torn-down").read_text() == "x"


def test_a_failure_shows_its_assertion_and_its_output(usual):
    assert "At index 1 diff: 2 != 3" in usual.text
    assert "\nthe owls are here" in usual.text


@pytest.mark.parametrize(
    ("test", "end", "status", "words"),
    [
        ("test_skip", "skipped", "untested", "no owls"),
        ("test_xfail", "skipped", "untested", "known"),
        ("test_cuda", "skipped", "untested", "needs a GPU"),
        ("test_undeclared", "failure", "error", "compat_requirements"),
    ],
)
def test_what_says_nothing_of_the_release_is_no_verdict(usual, test, end, status, words):
    cell = usual.cell(test, "0.8.5")
    assert (usual.ends[f"{test}[vllm-0.8.5]"], cell["status"]) == (end, status)
    assert words in cell["reason"]


def test_an_unmarked_test_stays_with_the_host(usual):
    assert usual.ends["test_unmarked"] == "passed"


def test_the_marker_cpu_runs_them_on_the_releases_of_a_matrix(project):
    folder = project(**{"matrix.toml": 'vllm = "0.8.5"'})
    chosen = "tests/test_usual.py::test_first"
    run = Run(folder, "--compat-matrix=matrix.toml", "--compat-device=auto", "-m", "cpu", chosen)
    assert run.ends == {"test_first[vllm-0.8.5]": "passed"}, run.text
    assert run.cell("test_first", "0.8.5")["evidence"] == "cpu"


def test_without_releases_a_marked_test_is_an_ordinary_one(project):
    run = Run(project(), "tests/test_usual.py", "--strict-markers", "-k", "assertion or first")
    assert (run.ends, run.results) == ({"test_first": "skipped", "test_assertion": "failure"}, None)


def test_a_hang_ends_and_a_conftest_may_import_vllm(project):
    slow = "import time\ndef test_hang(): time.sleep(999)\ndef test_next(): pass\ndef test_other(): pass"
    marking = "import vllm\ndef pytest_itemcollected(item): item.add_marker('each_vllm')\n"
    folder = project(**{"more/test_slow.py": slow, "more/conftest.py": marking})
    chosen = [f"more/test_slow.py::test_{name}[vllm-0.8.5]" for name in ("hang", "next")]
    run = Run(folder, "--compat-vllm=0.8.5", "--compat-timeout=8", *chosen)
    assert run.ends == {"test_hang[vllm-0.8.5]": "failure", "test_next[vllm-0.8.5]": "passed"}, (
        run.text
    )


def test_the_fixtures_serve_an_ordinary_test_beside_an_installed_vllm(project, tmp_path):
    venv, uv = tmp_path / "venv", find_uv_bin()
    with building.use(Request("0.8.5"), print, "cpu") as environment:
        subprocess.run([uv, "venv", "--quiet", "--python", environment.python, venv], check=True)
        wanted = ROOT, f"huggingface-hub=={environment.packages['huggingface-hub']}"
        subprocess.run([uv, "pip", "install", "--quiet", "--python", venv, *wanted], check=True)
        (theirs,) = Path(environment.python).parents[1].glob("lib/*/site-packages")
        (ours,) = venv.glob("lib/*/site-packages")
        (ours / "vllm.pth").write_text(f"{theirs}\n")
        folder = project(**{"more/test_beside.py": BESIDE})
        run = Run(folder, "more/test_beside.py", python=venv / "bin/python")
    assert run.ends == {"test_beside": "passed"}, run.text
