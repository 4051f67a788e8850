"""What a finding says, and what its reproduction does."""

import os
import subprocess
import sys

import pytest
from signature_kit import NEW, OLD, errors, outcomes, release_files

from vllm_compat.checks.packing import packed
from vllm_compat.core.errors import Untested

ENGINES = """
    class Base:
        def chat(self, messages, image=None, video=None): ...

    class OtherEngine(Base):
        def chat(self, messages, image=None, video=None): ...

    class VllmEngine(Base):
        def chat(self, messages, image=None{more}):
            import vllm
"""
CALLER = """
    from engines import Base

    def ask(engine: Base):
        return engine.chat([], None, None)
"""


def test_an_override_must_take_what_its_callers_pass():
    [broken] = outcomes(CALLER, [OLD], engines=ENGINES.format(more=""))
    [finding] = broken.findings
    assert (finding.code, finding.file, finding.line) == ("signature.override", "main.py", 5)
    assert finding.error == (
        "TypeError: VllmEngine.chat() takes from 2 to 3 positional arguments but 4 were given"
    )
    assert outcomes(CALLER, [OLD], engines=ENGINES.format(more=", video=None"))[0].status == "pass"


def test_a_method_that_only_one_of_two_engines_has():
    source = """
        from vllm import AsyncEngine, Engine

        class A:
            def __init__(self, is_async):
                self.engine = AsyncEngine() if is_async else Engine()

            def f(self, pooling):
                if pooling:
                    return self.engine.encode("")
                if not self.is_async:
                    return self.engine.step()
    """
    assert errors(outcomes(source)[0]) == ["encode"]


def test_a_guard_that_cannot_be_read_is_undecided():
    source = "import vllm, other\nif other.fits(vllm.__version__):\n    from vllm import Guided"
    assert [(o.status, o.details["undecided"]) for o in outcomes(source)] == [
        ("pass", 0),
        ("pass", 1),
    ]


def test_a_module_that_is_imported_only_under_a_guard():
    source = "import vllm\nif vllm.__version__.startswith({!r}):\n    import older"
    older = "from vllm import Guided"
    assert errors(outcomes(source.format("0.1."), older=older)[1]) == []
    assert errors(outcomes(source.format("0."), older=older)[1]) == ["Guided"]


@pytest.mark.parametrize(
    ("source", "replacement"),
    [
        ("from vllm.utils import open_port", "vllm.utils.network.open_port"),
        ("import vllm\nvllm.EngineArgs(disable_log=True)", "enable_log"),
        ("import vllm\nvllm.EngineArgs(device='cpu')", None),
    ],
)
def test_replacement(source, replacement):
    [finding] = outcomes(source)[1].findings
    assert finding.details.get("replacement") == replacement


@pytest.mark.parametrize(
    ("comment", "status"),
    [
        ("ignore only our fork has it", "pass"),
        ("ignore[Guided] only our fork has it", "pass"),
        ("ignore[Other] only our fork has it", "fail"),
        ("ignore", "fail"),
    ],
)
def test_an_ignore_needs_a_reason(comment, status):
    outcome = outcomes(f"from vllm import Guided  # vllm-compat: {comment}")[1]
    assert outcome.status == status
    assert bool(outcome.details["notes"]) == (comment == "ignore")


@pytest.mark.parametrize("imported", ["vllm", "os"])
def test_a_file_that_does_not_parse_is_named_and_the_rest_is_checked(imported):
    outcome = outcomes("from vllm import Guided", broken=f"import {imported}\ndef f(:")[1]
    assert errors(outcome) == ["Guided"]
    [note] = outcome.details["notes"]
    assert note.startswith("broken.py does not parse (line 2")


@pytest.mark.parametrize("source", ["import os", "# Unlike vLLM\nbackend = 'vllm'"])
def test_a_client_without_vllm_gets_no_pass(source):
    with pytest.raises(Untested, match="never imports vLLM"):
        outcomes(source)


def test_one_break_is_one_finding_on_all_releases():
    first, second = outcomes("from vllm import Missing")
    assert first.findings[0].id == second.findings[0].id


STUBS = {
    "msgspec.py": "class Struct: ...",
}


@pytest.mark.parametrize(
    "source",
    [
        "from vllm import Guided",
        "from vllm.legacy import Helper",
        "import vllm\nvllm.params.Guided",
        "import vllm\nvllm.Engine().executor",
        "import vllm\nvllm.EngineArgs(device='cpu')",
        "import vllm\nvllm.LLM('m', device='cpu')",
        "import vllm\nvllm.LLM('m').generate([], None, [])",
        "from vllm.worker import load\nload('path')",
        "import vllm\nclass Mine(vllm.Engine):\n    def report(self, count): ...",
        "import vllm\nclass Mine(vllm.engine.Plugin): ...\nMine()",
    ],
)
def test_a_reproduction_fails_with_the_fault_and_passes_without(source, tmp_path):
    outcome = outcomes(source)[1]
    [finding] = outcome.findings
    ran = {}
    for version in (OLD, NEW):
        files = {name: text.decode() for name, text in release_files(version).items()}
        # The made-up release needs no stand-ins, as on a machine with a GPU.
        with_card = packed({"vllm_compat_worker/machine.py": b"card_here = lambda: [9, 1]"})
        files[finding.repro] = outcome.files[finding.repro] + with_card
        for name, text in {**files, **STUBS}.items():
            path = tmp_path / version / name
            path.parent.mkdir(parents=True, exist_ok=True)
            # `default` is newer than some of the Pythons that run these tests.
            path.write_text(text.replace(", default=Vector", ""))
        ran[version] = subprocess.run(
            [sys.executable, tmp_path / version / finding.repro],
            env={**os.environ, "PYTHONPATH": str(tmp_path / version)},
            capture_output=True,
            text=True,
        )
    assert ran[OLD].returncode == 0, ran[OLD].stderr
    assert ran[NEW].returncode != 0
    assert ran[NEW].stderr.splitlines()[-1] == finding.error
