"""What is carried from one release to the next changes no verdict."""

import pytest
from signature_kit import NEW, OLD, errors, outcomes

from vllm_compat.checks.signature.check import Checker
from vllm_compat.checks.signature.interpreter import functions
from vllm_compat.checks.signature.semantics import run
from vllm_compat.core.settings import Settings
from vllm_compat.inputs.clients import find_client
from vllm_compat.inputs.trees import release_tree

CLIENT = """
    import vllm
    from packaging.version import parse

    def fits():
        if parse(vllm.__version__) >= parse("0.0.5"):
            vllm.LLM("m").engine.step()

    def breaks():
        vllm.LLM("m", device="cpu")
"""
# Only the object's state differs between the releases, and not its class.
HOLDER = """
    import vllm
    from vllm import EngineArgs, SamplingParams

    class Box: ...

    def make():
        box = Box()
        box.made = SamplingParams if vllm.__version__ < "0.2" else EngineArgs
        return box

    def f():
        make().made(n=1)
"""


def test_only_what_gets_other_answers_is_analysed_again(monkeypatch):
    entered, bind = [], functions._bind_unknown

    def noting(state, function, scope):
        entered.append(function.name)
        bind(state, function, scope)

    monkeypatch.setattr(functions, "_bind_unknown", noting)
    assert list(map(errors, outcomes(CLIENT))) == [[], ["device"]]
    assert entered == ["fits", "breaks", "breaks"]


def test_an_object_with_other_contents_is_another_answer():
    assert list(map(errors, outcomes(HOLDER, (OLD, NEW, OLD)))) == [[], ["n"], []]


def test_a_body_of_an_earlier_release_is_never_read(monkeypatch):
    """Here `f` is wrongly kept without asking again, so its class is still the old one."""
    source = """
        import vllm
        def f():
            return vllm.Engine()
        def g():
            return vllm.__version__, f().executor
    """
    monkeypatch.setattr(run.Run, "_holds", lambda _, key, *rest: "__version__" not in key)
    assert list(map(errors, outcomes(source))) == [[], ["executor"]]


@pytest.mark.published
def test_a_real_client_gets_the_verdicts_that_it_gets_alone(tmp_path):
    client, checker = find_client("lm-eval==0.4.9.1", tmp_path), Checker(Settings())
    versions = ["0.8.5", "0.10.2", "0.11.1", "0.13.0", "0.14.0", "0.11.0"]
    together = [checker.judge(client, v, release_tree(v)) for v in versions]
    assert together == [Checker(Settings()).judge(client, v, release_tree(v)) for v in versions]
    assert {outcome.status for outcome in together} == {"pass", "fail"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from vllm.legacy import *\ndef f():\n    Helper(1)\n", [["Helper"], ["legacy"]]),
        ("from vllm.modern import *\ndef f():\n    Helper(1)\n", [["modern"], ["Helper"]]),
    ],
)
def test_names_from_a_star_import_are_those_of_each_release(source, expected):
    assert list(map(errors, outcomes(source))) == expected
