from types import SimpleNamespace

import pytest
from stage_doubles import CELL, crash, fault

from vllm_compat.checks.model.stages import client
from vllm_compat.core.errors import Untested


def test_a_crash_that_the_engine_shares_is_never_a_pass(monkeypatch):
    trial = SimpleNamespace(model=CELL.model, start_crash=None, is_encoder_decoder=True)
    trial.crash = trial.request_crash = crash("vllm.inputs")
    trial.files = SimpleNamespace(media=["audio"])
    subject = SimpleNamespace(model=CELL.model, trial=trial)
    with pytest.raises(Untested, match="The client sends text"):
        list(client._without_client(subject))
    trial.is_encoder_decoder = False
    monkeypatch.setattr(client.engine, "crashed", lambda *arguments: fault())
    assert list(client._without_client(subject)) == [fault()]
