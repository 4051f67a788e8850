import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from stage_doubles import CELL, workspace

from vllm_compat.checks.fault import Fault
from vllm_compat.checks.model.checkpoint.faults import Cause, Sign, Symptom, fault_of
from vllm_compat.checks.model.stage import Subject
from vllm_compat.checks.model.stages import files
from vllm_compat.inputs.model_lookup import find_adapter, find_model


def warnings(tmp_path, named, **config):
    config["architectures"] = ["LlamaForCausalLM"]
    for path, content in {
        "Tiny-1B/config.json": config,
        "adapter/adapter_config.json": {"base_model_name_or_path": named},
    }.items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(json.dumps(content))
    model = find_model("Tiny-1B", tmp_path).with_adapter(find_adapter("adapter", tmp_path))
    shared = workspace()
    shared.worker.environment = SimpleNamespace(
        packages={}, pins={}, later=[], python_version="3.11.0", cutoff=None
    )
    subject = Subject(CELL, None, shared, ["load"], Path())
    subject.model = model
    return [answer.name for answer in files.run(subject) if isinstance(answer, Fault)]


@pytest.mark.parametrize(
    "named",
    [
        None,
        "owner/tiny-1b",
        "/another/machine/Tiny-1B/",
        "D:\\models\\Tiny-1B",
        "/cache/models--owner--Tiny-1B/snapshots/0123abc",
    ],
)
def test_a_base_under_another_path_is_the_same_base(tmp_path, named):
    assert warnings(tmp_path, named) == []


def test_a_copy_that_says_where_it_came_from_is_the_same_base(tmp_path):
    assert warnings(tmp_path, "owner/Origin", _name_or_path="owner/Origin") == []


def test_an_adapter_of_another_base_gets_a_warning(tmp_path):
    assert warnings(tmp_path, "owner/Tiny-1B-Instruct") == ["base_model_name_or_path"]


def test_rewording_a_message_keeps_the_findings_id():
    def id_of(name, sentence, consequence):
        return fault_of(Sign(Symptom.UNUSED), Cause(name, sentence), consequence).as_finding().id

    assert id_of("lm_head", "It differs.", "It is lost.") == id_of("lm_head", "Other.", "Words.")
    assert id_of("lm_head", "It differs.", "It is lost.") != id_of(
        "norm", "It differs.", "It is lost."
    )
