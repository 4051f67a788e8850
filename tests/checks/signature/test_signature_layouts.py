"""However a client is laid out or written, what holds a break is read, or the cell is no pass."""

import json
import os

import pytest
from signature_kit import NEW, errors, outcomes, release_files

from vllm_compat.checks.signature.check import Checker
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.clients import find_client
from vllm_compat.inputs.trees import LocalTree

IMPORT, BREAK = "from vllm import SamplingParams\n", "SamplingParams(best_of=2)\n"
FACTORY = IMPORT + "def make(**given): return SamplingParams(**given)\n"
GUARD = "import vllm, pytest, unittest\nfrom packaging.version import Version\n"
GUARD += "is_new = Version(vllm.__version__) >= Version('0.2')\n"


def verdicts(source, **others):
    return [errors(outcome) for outcome in outcomes(source, **others)]


@pytest.mark.parametrize(
    ("main", "others"),
    [
        ("from app import P\nP(best_of=2)", {"app/__init__": IMPORT + "P = SamplingParams"}),
        (
            "from a import Q\nQ(best_of=2)",
            {"a": "from b import P as Q", "b": IMPORT[:-1] + " as P"},
        ),
        ("from a import *\nSamplingParams(best_of=2)", {"a": "from vllm.params import *"}),
        ("import a\na.make(best_of=2)", {"a": FACTORY}),
        ("import app.a as b\nb.make(best_of=2)", {"app/a": FACTORY, "app/__init__": ""}),
        (
            "import app\napp.a.make(best_of=2)",
            {"app/a": FACTORY, "app/__init__": "from . import a"},
        ),
        ("def f():\n from a import make\n make(best_of=2)", {"a": FACTORY}),
        (
            "from b import outer\nouter(best_of=2)",
            {"a": FACTORY, "b": "import a\ndef outer(**k): return a.make(**k)"},
        ),
        (
            "from a import kind\nkind()(best_of=2)",
            {"a": f"def kind():\n {IMPORT} return SamplingParams"},
        ),
        ("from a import v\nv.SamplingParams(best_of=2)", {"a": "import vllm as v"}),
        (
            "from a import KINDS\nKINDS['a'](best_of=2)",
            {"a": IMPORT + "KINDS = {'a': SamplingParams}"},
        ),
        (
            "from a import B\nclass C:\n def __init__(self): self.b = B()\n def f(self): self.b.make(best_of=2)",
            {"a": IMPORT + "class B:\n def make(self, **k): return SamplingParams(**k)"},
        ),
    ],
)
def test_a_module_that_never_names_vllm_is_followed(main, others):
    assert verdicts(main, **others) == [[], ["best_of"]]
    assert verdicts(main.replace("best_of", "n"), **others) == [[], []]


@pytest.mark.parametrize(
    "newer",
    [
        "type Pair[T] = tuple[\n T, T]",
        "def first[T: int, *Ts, **P](x: T) -> T: ...",
        "class Box[\n T = int,\n](list[T]): ...",
        """print(f"{"a" + f"{1}"}" "b", f'{"\\n".join(\n[])}')""",
        "print(t'{1} owls')",
        "try: pass\nexcept KeyError, ValueError: pass",
        "try: pass\nexcept* KeyError: pass",
        "lazy import json",
    ],
)
def test_newer_syntax_is_read(newer):
    old, new = outcomes(f"{IMPORT}{newer}\n{BREAK}type Forces = int")
    assert (old.status, [f.line for f in new.findings]) == ("pass", [newer.count("\n") + 3])


def test_a_break_inside_a_newer_f_string_is_found():
    assert verdicts(IMPORT + 'f"{SamplingParams(best_of=len("ab"))}"') == [[], ["best_of"]]


@pytest.mark.parametrize("length", [45, 3000])
def test_a_long_elif_chain_is_read_and_still_guards(length):
    chain = "".join(f" elif x == {n}: y = {n}\n" for n in range(length))
    source = f"{GUARD}{IMPORT}def f(x):\n if FIRST: pass\n{chain} else: {BREAK}"
    assert verdicts(source.replace("FIRST", "x is None")) == [[], ["best_of"]]
    assert [each.status for each in outcomes(source.replace("FIRST", "is_new"))] == ["pass", "pass"]


@pytest.mark.parametrize(
    ("broken", "status"),
    [("import vllm", "untested"), ("from main import make", "untested"), ("import os", "pass")],
)
def test_a_file_that_does_not_parse_costs_the_pass_if_it_may_hold_a_break(broken, status):
    outcome = outcomes(FACTORY, broken=f"{broken}\ndef f(:")[1]
    assert (outcome.status, "broken.py" in outcome.details["notes"][0]) == (status, True)


@pytest.mark.parametrize(("depth", "found", "undecided"), [(3, ["best_of"], 0), (8, [], 1)])
def test_where_the_analysis_gives_up_the_place_is_undecided(depth, found, undecided):
    wrappers = "".join(f"def w{n + 1}(**k): return w{n}(**k)\n" for n in range(depth))
    outcome = outcomes(f"{FACTORY.replace('make', 'w0')}{wrappers}w{depth}(best_of=2)")[1]
    assert (errors(outcome), outcome.details["undecided"]) == (found, undecided)


@pytest.mark.parametrize(
    "guarded",
    [
        "@pytest.mark.skipif(COND, reason='')\ndef test_a(): BREAK",
        "@pytest.mark.skipif('COND')\ndef test_a(): BREAK",
        "@pytest.mark.xfail(condition=COND)\ndef test_a(): BREAK",
        "old = pytest.mark.skipif(COND)\n@old\ndef test_a(): helper()\ndef helper(): BREAK",
        "pytestmark = [pytest.mark.a, pytest.mark.skipif(COND)]\n@pytest.fixture\ndef f(): BREAK",
        "@pytest.mark.skipif(COND)\nclass TestA:\n def test_a(self): BREAK",
        "class TestA:\n pytestmark = pytest.mark.skipif(COND)\n def test_a(self): BREAK",
        "class A(unittest.TestCase):\n @unittest.skipUnless(not (COND), '')\n def test_a(self): BREAK",
    ],
)
def test_a_skipped_test_is_guarded(guarded):
    source = GUARD + IMPORT + guarded.replace("BREAK", BREAK)
    assert verdicts(source.replace("COND", "is_new")) == [[], []]
    for wrong in ("not is_new", "pytest.no_gpu"):
        assert verdicts(source.replace("COND", wrong)) == [[], ["best_of"]]


@pytest.mark.parametrize(("caught", "found"), [("ImportError", []), ("KeyError", ["legacy"])])
def test_a_callback_is_guarded_by_the_function_that_tries_it(caught, found):
    source = f"def attempt(load):\n try: load()\n except {caught}: pass\n"
    assert verdicts(f"{source}def load(): import vllm.legacy\nattempt(load)") == [[], found]


def test_a_function_that_becomes_a_method_may_set_attributes():
    source = "from vllm.worker import Manager\ndef start(self): self.rank = 1\n"
    source += "class Own(Manager):\n __init__ = pick(start)\n def f(self): self.rank, self.gone"
    assert verdicts(source) == [["gone"], ["gone"]]


def judged(folder):
    client = find_client(str(folder), folder)
    return Checker(Settings()).judge(client, NEW, LocalTree(release_files(NEW)))


def notebook(*cells, **options):
    listed = [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]
    return json.dumps({"cells": listed, "metadata": {}, "nbformat": 4}, **options)


@pytest.mark.parametrize("indent", [1, None])
def test_a_notebook_is_read_around_its_magics(tmp_path, indent):
    first = f"!pip install \\\n vllm\n%load_ext a\nfiles = !ls\nfor _ in files:\n  %time print(1)\n{IMPORT}"
    text = notebook(first, "%%bash\nls -l |", f"%%time\nawait a\n{BREAK}", indent=indent)
    (tmp_path / "a.ipynb").write_text(text)
    (finding,) = judged(tmp_path).findings
    assert finding.message.endswith("It is in cell 3.")
    assert not indent or "best_of" in text.split("\n")[finding.line - 1]


@pytest.mark.parametrize(
    "text", [notebook(IMPORT, "def f(:"), '{"cells": [{"source": "import vllm']
)
def test_a_notebook_that_cannot_be_read_is_no_pass(tmp_path, text):
    (tmp_path / "a.ipynb").write_text(text)
    assert judged(tmp_path).status == "untested"


def test_scripts_and_linked_folders_are_read_and_the_rest_is_listed(tmp_path):
    for name in ("app/bin/serve", "shared/a.py", "app/own/b.py", "app/.tools/c.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/usr/bin/env python3\n{IMPORT}{BREAK}")
    (tmp_path / "app/run").write_text("#!/bin/sh\nvllm serve (")
    for name, target in {"linked": "../shared", "again": "own", "loop": ".", "up": ".."}.items():
        os.symlink(target, tmp_path / "app" / name)
    outcome = judged(tmp_path / "app")
    assert sorted(f.file for f in outcome.findings) == ["bin/serve", "linked/a.py", "own/b.py"]
    assert sorted(note.split()[0] for note in outcome.details["notes"]) == [".tools", "up"]
