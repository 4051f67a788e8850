import pytest

from vllm_compat.checks.serve import rewriting
from vllm_compat.checks.serve.faults import Change
from vllm_compat.inputs.deployments.options import Option
from vllm_compat_worker.protocol import MODULE, SERVE

PORT, OLD = Option("--port", ("1",)), Option("--speculative-model", ("a",))


def words(options):
    return [word for option in options for word in option.typed]


def rewritten(options, *remedies):
    return words(rewriting.apply(options, rewriting.changes_for(list(remedies), options)))


def test_a_remedy_takes_out_puts_in_or_only_advises():
    assert rewritten([OLD, PORT], Change(old=OLD)) == ["--port", "1"]
    assert rewritten([], Change(new=PORT)) == ["--port", "1"]
    assert rewritten([PORT], Change(summary="Think again.")) == ["--port", "1"]


def test_a_key_joins_the_json_that_is_there():
    config = Option("--speculative-config", ('{"n": 5}',))
    moving = Change(OLD, Option("--speculative-config.model", ("a",)))
    assert rewritten([OLD, config], moving) == [config.flag, '{"n": 5, "model": "a"}']


@pytest.mark.parametrize("model", [Option("", ("m",)), Option("--model", ("m",))])
def test_each_entry_point_gets_the_model_in_its_form(model):
    assert words(rewriting.for_entry([PORT, model], SERVE)) == ["m", "--port", "1"]
    assert words(rewriting.for_entry([PORT, model], MODULE)) == ["--model", "m", "--port", "1"]
