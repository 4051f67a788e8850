from stage_doubles import CELL, workspace

from vllm_compat.checks.model.miniature import running, trial
from vllm_compat.checks.model.miniature.folder import ModelFolder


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
