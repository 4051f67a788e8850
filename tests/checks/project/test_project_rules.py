import pytest

from vllm_compat.checks.blame import Failure
from vllm_compat.checks.project.check import undeclared_requirement
from vllm_compat.core.crash import Crash
from vllm_compat_worker.crashes import describe


@pytest.mark.parametrize(
    ("error", "is_undeclared"),
    [
        (ModuleNotFoundError("Install owls first.", name="owls"), True),
        (ModuleNotFoundError("No module named 'owls.barn'", name="owls.barn"), False),
        (ModuleNotFoundError("No module named 'vllm'", name="vllm"), False),
        (AssertionError("No module named 'owls'"), False),
    ],
)
def test_an_undeclared_package_is_known_by_the_error_and_not_its_words(error, is_undeclared):
    stop = undeclared_requirement(Failure(Crash.from_json(describe(error)), "cpu"))
    assert bool(stop) == is_undeclared
