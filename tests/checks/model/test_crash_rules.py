from pathlib import Path
from types import SimpleNamespace

import pytest

from vllm_compat.checks.model.blame.engine import find_layer, rule_out_others
from vllm_compat.checks.model.miniature.folder import ModelFolder
from vllm_compat.checks.model.miniature.trial import Trial
from vllm_compat.core.crash import Crash, Frame
from vllm_compat.core.errors import NoVerdict
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.models import Model

EDITED = {"overrides": {"num_labels": 1}}
CONSTRUCTOR = "vllm.models.some", "__init__"
CONFIGURING = "vllm.config", "create_engine_config"


def trial(no_reference=None, **model):
    subject = ModelFolder(Model("arch:A", "A", None, **model), Path("/scratch"), trust=False)
    subject.no_reference = no_reference
    made = Trial(SimpleNamespace(device="cpu"), Settings(), subject)
    made.options = {"dtype": "float32", "max_num_seqs": 3, **subject.model.options}
    made.release["architectures"].append("A")
    return made


def crash(module, function, message="no"):
    return Crash("ValueError", message, True, frames=[Frame(module, "", 1, function, "")])


@pytest.mark.parametrize(
    ("tried", "failure", "rule", "status"),
    [
        (trial(), crash(*CONSTRUCTOR), "default-config-rejected", "untested"),
        (trial(), crash(*CONFIGURING), "release-refuses", "unsupported"),
        (trial(), crash(*CONFIGURING, "max_num_seqs is low"), "our-option-refused", "untested"),
        (
            trial(options={"max_num_seqs": 3}),
            crash(*CONFIGURING, "max_num_seqs is low"),
            "release-refuses",
            "unsupported",
        ),
        (trial(), crash("transformers.processing_utils", "f"), "missing-processor", "untested"),
        (trial(), crash("vllm.x", "f", "a bad tokenizer"), "generated-tokenizer", "untested"),
        (trial(), crash("vllm.x", "load_weights"), "default-tensor-names", "untested"),
        (
            trial("no class", **EDITED),
            crash("vllm.x", "forward"),
            "unfaithful-miniature",
            "untested",
        ),
        (trial(), crash("vllm.worker.cpu_worker", "create_engine_config"), "needs-gpu", "untested"),
    ],
)
def test_the_first_rule_that_matches_decides_and_is_named(tried, failure, rule, status):
    with pytest.raises(NoVerdict) as stop:
        rule_out_others(tried, failure)
    assert (stop.value.rule, stop.value.status) == (rule, status)


@pytest.mark.parametrize("place", [CONSTRUCTOR, ("vllm.x", "load_weights"), ("vllm.x", "forward")])
def test_a_crash_on_the_users_own_config_is_a_real_failure(place):
    assert rule_out_others(trial(**EDITED), crash(*place)) is None


def test_a_real_failure_gets_a_layer():
    tried, failure = trial(**EDITED), crash("vllm.x", "forward")
    assert find_layer(tried, failure, None)[0] == "vllm-fault"
    assert find_layer(tried, failure, "transformers")[1][0] == "transformers"
    tried.subject.config_error = crash("transformers.models.auto.configuration_auto", "f")
    rule, (layer, _) = find_layer(tried, failure, None)
    assert (rule, layer) == ("unreadable-config", "transformers")
