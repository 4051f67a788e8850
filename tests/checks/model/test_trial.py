import pytest
from stage_doubles import CELL, workspace

from vllm_compat.checks.model.miniature import running, trial
from vllm_compat.checks.model.miniature.folder import ModelFolder
from vllm_compat.core.crash import Crash, Frame


def test_a_trial_is_kept_only_for_as_long_as_its_folder(tmp_path, monkeypatch):
    def run_trial(shared, model, takes_text):
        (tmp_path / "model-1").mkdir()
        return trial.Trial(shared, ModelFolder(model, tmp_path / "model-1", False))

    monkeypatch.setattr(running, "_run_trial", run_trial)
    shared = workspace()
    shared.worker.scratch = tmp_path
    first = running.trial_of(shared, CELL.model)
    assert running.trial_of(shared, CELL.model) is first
    first.files.folder.rmdir()
    assert running.trial_of(shared, CELL.model).files.folder.is_dir()


@pytest.mark.parametrize(
    ("message", "condition", "is_ours"),
    [
        ("cannot view 96 as 128", None, True),
        ("", "x.ndim", True),
        ("it must divide evenly", "width % groups", True),
        ("the two must be equal", "config.hidden_size != config.embed_dim", True),
        ("the activation is unknown", "config.activation not in ACTIVATIONS", False),
        ("no pipelines", "parallel_config.pipeline_parallel_size > 1", False),
    ],
)
def test_a_crash_over_a_size_counts_only_at_the_models_own(
    tmp_path, monkeypatch, message, condition, is_ours
):
    frame = Frame("vllm.model_executor.models.a", "", 1, "__init__", "", [condition or ""])
    crash = Crash("ValueError", message, deliberate=bool(condition), frames=[frame])

    def try_at(size, shared, model):
        files = ModelFolder(model, tmp_path, False)
        return trial.Trial(shared, files, start_crash=None if size == "wide" else crash)

    monkeypatch.setattr(running, "_try_at", try_at)
    shared = workspace()
    shared.worker.scratch = tmp_path
    assert running.trial_of(shared, CELL.model).crash is (None if is_ours else crash)
