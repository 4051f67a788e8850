"""What is too large, too deep or out of bounds is refused at once."""

import contextlib
import json
import zipfile
from pathlib import Path

import pytest

from vllm_compat import api
from vllm_compat.core.settings import Settings
from vllm_compat.inputs import trees
from vllm_compat.matrix import size
from vllm_compat.run import planning as planning


def refusal(words, is_expected=True):
    return pytest.raises(api.UsageError, match=words) if is_expected else contextlib.nullcontext()


@pytest.mark.parametrize(
    ("models", "more", "words"),
    [(21_000, "", "over 100,000 cells"), (5000, 'transformers = "all"\n[[exclude]]', "exclusions")],
)
def test_too_many_cells_are_refused_before_any_model_is_looked_up(index, models, more, words):
    for minor in range(41):
        index.publish("transformers", f"4.{minor}")
    names = json.dumps([f"./absent{number}" for number in range(models)])
    Path("m.toml").write_text(f'vllm = "all"\nmodels = {names}\n{more}')
    with refusal(words):
        planning.plan(["m.toml"], {}, Settings())


@pytest.mark.parametrize(("limit", "is_refused"), [(9, True), (10, False)])
def test_cells_that_only_the_models_reveal_count_too(index, model, monkeypatch, limit, is_refused):
    monkeypatch.setattr(size, "MAX_CELLS", limit)
    with refusal("over 9", is_refused):
        assert len(planning.plan([], {"models": str(model()), "vllm": "all"}, Settings())) == 10


def test_no_member_of_a_wheel_leaves_its_folder(index, model, tmp_path):
    with zipfile.ZipFile(tmp_path / "swift-1-py3-none-any.whl", "w") as wheel:
        for name in ("swift/__init__.py", "../../../escaped.py", f"{tmp_path}/absolute.py"):
            wheel.writestr(name, "")
    cells = planning.plan(
        [], {"models": str(model()), "clients": "swift-1-py3-none-any.whl"}, Settings()
    )
    (root,) = {cell.runnable.path.parent for cell in cells if cell.runnable}
    assert sorted(p.name for p in tmp_path.rglob("*.py") if p.is_relative_to(root)) == [
        "__init__.py",
        "absolute.py",
        "escaped.py",
    ]
    assert all(path.is_relative_to(root) for path in tmp_path.rglob("*.py"))


@pytest.mark.parametrize(("length", "is_refused"), [(10**6, False), (10**6 + 1, True)])
def test_the_length_of_a_template(index, length, is_refused):
    Path("t.jinja").write_text("a" * length)
    with refusal("over 1,000,000 characters", is_refused):
        assert planning.plan([], {"templates": "t.jinja"}, Settings())


def test_a_file_without_end(index):
    Path("t.jinja").write_text("a")
    with refusal("over 20 MiB"):
        planning.plan([], {"templates": "t.jinja", "messages": "/dev/zero"}, Settings())


@pytest.mark.parametrize(("depth", "is_refused"), [(50, False), (51, True)])
@pytest.mark.parametrize("is_in_file", [False, True])
def test_the_nesting_of_a_config(index, model, depth, is_refused, is_in_file):
    nested = {"a": json.loads("[" * depth + "]" * depth)}
    folder = model(**nested) if is_in_file else model()
    with refusal("more than 50 levels", is_refused):
        assert planning.plan(
            [], {"models": str(folder), "config": {} if is_in_file else nested}, Settings()
        )


@pytest.mark.parametrize(
    ("members", "is_refused"), [([60], False), ([65], True), ([60] * 18, True)]
)
def test_what_a_wheel_unpacks_to(tmp_path, monkeypatch, members, is_refused):
    for name in ("MAX_ARCHIVE_BYTES", "MAX_MEMBER_BYTES"):  # A byte for each MiB.
        monkeypatch.setattr(trees, name, getattr(trees, name) >> 20)
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        for number, length in enumerate(members):
            wheel.writestr(f"m{number}.py", "#" * length)
    with refusal("too large", is_refused):
        assert trees.unpack_sources(tmp_path / "a.whl")
