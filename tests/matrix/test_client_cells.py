import dataclasses

import pytest

from vllm_compat.checks.model.other_releases import neighbours
from vllm_compat.core.errors import UsageError
from vllm_compat.core.settings import Settings
from vllm_compat.inputs import drivers
from vllm_compat.run.planning import plan

SWIFT = {"swift/__init__.py": "import vllm"}


@pytest.fixture
def cells(index, model):
    model("chat")
    model("reward", "Qwen2ForSequenceClassification")
    for version in ("3.3.0", "3.4.0", "3.5.0", "3.6.0"):
        index.publish("ms_swift", version, SWIFT)
    index.listings["ms-swift"] = index.listings.pop("ms_swift")
    index.publish("other", "1.0", {"other/__init__.py": "import vllm"})
    table = {"llamafactory/data/template.py": 'register(name="glm4")'}
    index.publish("llamafactory", "0.9.0", table)
    drivers.drivers.cache_clear()
    yield lambda **flags: plan([], {"vllm": "0.8.5", "models": "chat", **flags}, Settings())
    drivers.drivers.cache_clear()


def runnable(cells):
    return [cell for cell in cells if cell.runnable]


def test_a_client_is_run_once_for_each_model_and_still_read(cells):
    planned = cells(models=["chat", "reward"], clients="ms_swift==3.4.0")
    assert [(c.check, c.model.name) for c in runnable(planned)] == [
        ("load", "chat"),
        ("pooling", "reward"),
    ]
    assert runnable(planned)[0].environment.extras == ("ms-swift==3.4.0",)
    assert planned[-1].check == "signature"


def test_what_has_no_driver_or_did_not_ask_to_be_run_is_only_read(cells, tmp_path):
    (tmp_path / "train.py").write_text("import vllm")
    assert runnable(cells(clients=["other", "train.py"])) == []
    assert runnable(cells(models=None, clients="ms-swift")) == []


def test_a_script_brings_its_own_requirements(cells, tmp_path):
    block = '# /// script\n# dependencies = ["vllm<0.6", "other>=1"]\n# ///\n'
    (tmp_path / "ask.py").write_text(block + "VLLM_COMPAT_MODEL")
    assert runnable(cells(clients="ask.py"))[0].environment.extras == ("other>=1",)


@pytest.mark.parametrize(
    ("requirements", "extras"),
    [(None, ("ms-swift==3.4.0",)), ("other<2  # why\n-e .\n", ("other<2",))],
)
def test_a_checkout_has_its_own_requirements_or_its_releases(cells, tmp_path, requirements, extras):
    (tmp_path / "work/swift").mkdir(parents=True)
    (tmp_path / "work/swift/__init__.py").write_text("__version__ = '3.5.0.dev0'")
    if requirements:
        (tmp_path / "work/requirements.txt").write_text(requirements)
    (cell,) = runnable(cells(clients="work"))
    assert (cell.environment.extras, cell.runnable.path) == (extras, tmp_path / "work/swift")


def test_another_package_adds_a_client(cells, tmp_path, monkeypatch):
    record = tmp_path / "site/addon-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: addon\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[vllm_compat.clients]\nother = other_driver\n")
    (tmp_path / "site/other_driver.py").write_text("raise SystemExit('the host never runs this')")
    monkeypatch.syspath_prepend(tmp_path / "site")
    (cell,) = runnable(cells(clients="other"))
    assert cell.runnable.driver.file == tmp_path / "site/other_driver.py"


def test_the_nearest_releases_come_first_and_only_when_asked_for(cells):
    (cell,) = runnable(cells(clients="ms-swift==3.4.0"))
    changed = [dataclasses.replace(cell, **change.cell) for change in neighbours(cell, 3)]
    tried = [(c.runnable.version, c.environment.vllm) for c in changed]
    assert tried[:3] == [("3.5.0", "0.8.5"), ("3.6.0", "0.8.5"), ("3.3.0", "0.8.5")]
    assert tried[3][0] == "3.4.0"
    assert tried[3][1] != "0.8.5"
    assert list(neighbours(cell, 0)) == []


def test_an_export_gives_three_variants(cells):
    planned = cells(exports="llamafactory==0.9.0:glm4", checks="load")
    assert [cell.model.variant for cell in planned] == [None, "merged", "adapter"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"templates": "llamafactory==0.9.0:glm44"}, "did you mean 'glm4'"),
        ({"exports": "llamafactory==0.9.9:glm4"}, "nearest is '0.9.0'"),
        ({"exports": "unsloth"}, "must be peft"),
        ({"exports": "peft", "models": None, "clients": "other"}, "needs a model"),
        ({"pooling_params": ["dimensions"]}, "must be a table"),
    ],
)
def test_bad_input_is_refused_before_anything_is_installed(cells, flags, words):
    with pytest.raises(UsageError, match=words):
        cells(**flags)
