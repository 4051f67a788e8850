"""Features that the client refuses itself, away from the line that does not fit."""

import pytest
from signature_kit import errors, outcomes

FEATURE = """
import inspect
from vllm import LLM, SamplingParams
from vllm.worker import Transfer

def require():
    if "device" not in inspect.signature(Transfer.__init__).parameters:
        raise RuntimeError("This vLLM cannot transfer weights")

def decode():
    from vllm.legacy import Helper

class Mine(Transfer):
    def __init__(self, config, device):
        super().__init__(config, device=device)
    def receive(self):
        decode()
        return self.device

def unrelated():
    SamplingParams(best_of=2)
"""
LAUNCHER = """
import vllm
def launch(wanted):
    if wanted:
        from feature import require
        require()
"""
PROBE = """
import vllm
def helper():
    try:
        from vllm.legacy import Helper
    except ImportError as error:
        raise RuntimeError(f"vLLM {vllm.__version__} has no helpers") from error
    return Helper
"""


def test_a_class_that_the_client_refuses_elsewhere_is_undecided():
    old, new = outcomes(LAUNCHER, feature=FEATURE)
    assert (errors(old), old.details["undecided"]) == ([], 0)
    assert (errors(new), new.details["undecided"]) == (["best_of"], 3)


@pytest.mark.parametrize(
    ("written", "instead"),
    [
        pytest.param("        require()", "", id="nothing calls the check"),
        pytest.param('"device" not in', '"config" not in', id="the check lets the release pass"),
        pytest.param('"device" not in', '"other" not in', id="it asks for another parameter"),
        pytest.param("(Transfer.__init__)", "(LLM.generate)", id="it inspects something else"),
    ],
)
def test_a_check_for_something_else_hides_nothing(written, instead):
    launcher, feature = (text.replace(written, instead) for text in (LAUNCHER, FEATURE))
    _, new = outcomes(launcher, feature=feature)
    assert errors(new) == ["best_of", "device", "device", "legacy"]


def test_code_that_is_also_used_outside_the_feature_stays_an_error():
    _, new = outcomes(LAUNCHER, feature=f"{FEATURE}    decode()\n")
    assert errors(new) == ["best_of", "legacy"]


def test_an_import_that_a_function_probes_and_blames_on_the_version_is_undecided():
    old, new = outcomes(PROBE)
    assert (old.status, old.details["undecided"]) == ("pass", 0)
    assert (new.status, new.details["undecided_at"]) == ("pass", ["main.py:5 legacy"])


@pytest.mark.parametrize(
    "source",
    [
        PROBE.replace("vLLM {vllm.__version__} has no helpers", "Install vLLM, any version"),
        PROBE.replace("vllm.__version__", "torch.__version__"),
        PROBE.replace("def helper():", "if True:").replace("return ", ""),
        f"{PROBE}def other():\n    import vllm.legacy\n",
    ],
    ids=["hint to install", "another version", "at import time", "second import"],
)
def test_any_other_failing_import_stays_an_error(source):
    assert errors(outcomes(source)[1]) == ["legacy"]
