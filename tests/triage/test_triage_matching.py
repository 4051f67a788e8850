import pytest

from vllm_compat.core.results import CellResult, Finding, Outcome
from vllm_compat.run.session import Judged
from vllm_compat.triage import looking
from vllm_compat.triage.case import Case
from vllm_compat.triage.matching import is_same_crash
from vllm_compat.triage.reading.report import Report
from vllm_compat.triage.rebuilding import Part

ERROR = "ValueError: size 64 does not fit the tensor in /tmp/model-1"
OURS = [
    ("vllm/engine/llm_engine.py", 10, "step"),
    ("vllm/worker/cpu_model_runner.py", 20, "execute_model"),
    ("vllm/models/a.py", 30, "pool"),
    ("torch/nn/modules/module.py", 40, "_call_impl"),
    ("vllm/layers/b.py", 50, "forward"),
]
ON_GPU = ("vllm/worker/model_runner.py", 25, "execute_model")
SERVER = ("starlette/routing.py", 5, "app")
COMPREHENSION = ("vllm/layers/b.py", 51, "<listcomp>")


def matches(frames, error, ours=ERROR):
    lines = [f'File "/v/site-packages/{f}", line {n}, in {name}' for f, n, name in frames]
    (failure,) = Report("\n".join([*lines, error])).failures
    details = {"frames": [dict(zip(("file", "line", "function"), f, strict=True)) for f in OURS]}
    return is_same_crash(failure, Finding("", "", "error", "", "", ours, details=details))


@pytest.mark.parametrize(
    ("frames", "error"),
    [
        (OURS, ERROR),
        ([SERVER, OURS[0], ON_GPU, *OURS[2:], COMPREHENSION], ERROR),
        ([COMPREHENSION], ERROR),
        ([], ERROR),
        (OURS, "ValueError: size 4096 does not fit the tensor in /data/qwen"),
        (OURS, "ValueError: size 64 does not fit the ten"),
        (OURS, f"{ERROR} and I do not know why"),
        (OURS[:1], f"...\n{ERROR}"),
        ([SERVER, OURS[0], ON_GPU, OURS[2]], ""),
    ],
)
def test_the_same_failure(frames, error):
    assert matches(frames, error)


@pytest.mark.parametrize(
    ("frames", "error"),
    [
        (OURS, ERROR.replace("Value", "Type")),
        (OURS, "ValueError: size 64 does not fit the cache in /tmp/model-1"),
        (OURS, "ValueError"),
        (OURS[:3], ERROR),
        ([*OURS[:4], ("vllm/layers/b.py", 90, "load")], ERROR),
        ([("vllm/models/other.py", 30, "pool"), OURS[4]], ERROR),
        (OURS[:1], ""),
        ([SERVER, ON_GPU], ""),
        ([OURS[0], ("vllm/models/a.py", 70, "sample")], ""),
    ],
)
def test_another_failure(frames, error):
    assert not matches(frames, error)


def test_errors_without_words_are_told_apart_by_their_line():
    assert matches(OURS, "AssertionError", "AssertionError")
    assert not matches([("vllm/layers/b.py", 60, "forward")], "AssertionError", "AssertionError")


def test_a_short_message_must_be_there_whole():
    assert matches(OURS, "KeyError: 'score.weight' 请问怎么办", "KeyError: 'score.weight'")
    assert not matches(OURS, "KeyError: 'score.weight.bias'", "KeyError: 'score.weight'")


def test_the_class_that_lacks_an_attribute_may_differ_but_not_the_attribute():
    ours = "AttributeError: TokenizersBackend has no attribute special"
    assert matches(OURS, "AttributeError: Qwen2Tokenizer has no attribute special. Did you", ours)
    assert not matches(OURS, "AttributeError: TokenizersBackend has no attribute spec", ours)
    assert not matches(OURS, "AttributeError: 'NoneType' object has no attribute 'special'", ours)


@pytest.mark.parametrize(
    ("status", "error", "is_faithful", "verdict"),
    [
        ("pass", None, True, "not-reproduced"),
        ("fail", "KeyError: 'other'", True, "not-reproduced"),
        ("fail", ERROR, True, "needs-info"),
        ("pass", None, False, "needs-info"),
        ("untested", None, True, "needs-info"),
    ],
)
@pytest.mark.published
def test_only_a_faithful_run_without_the_error_is_not_reproduced(
    status, error, is_faithful, verdict
):
    report = Report(f"vllm 0.8.5\n{ERROR}")
    case = Case(report, None, True, *[None] * 5)
    findings = [Finding("", "load.crash", "error", "vllm", "", error)] if error else []
    cell = Judged(
        CellResult("", "load", status, "", "0.8.5", "cpu"), Outcome(status, "", findings), None
    )
    case.attempt = lambda group: [cell]
    parts = [Part({}, is_faithful=is_faithful)]
    assert looking.unmatched(case, report.failures[0], parts).verdict == verdict
