import pytest

from vllm_compat_worker.standins.arguments import ANY, stand_in


@stand_in(isa=ANY, window=0, sinks=None)
def kernel(x, scale=1):
    return x * scale


def test_neutral_and_tuning_arguments_are_taken_by_name_or_position():
    assert kernel(2, 3, "avx2", 0, None) == kernel(x=2, scale=3, isa="amx") == 6


@pytest.mark.parametrize("given", [{"window": 4}, {"sinks": [0]}])
def test_a_known_argument_that_would_matter_is_a_limit(given):
    with pytest.raises(NotImplementedError, match=min(given)):
        kernel(2, **given)


def test_an_unknown_argument_is_refused():
    with pytest.raises(TypeError, match="softcap"):
        kernel(2, softcap=30)
