"""`try` and `suppress`."""

import pytest
from signature_patterns import cases, errors_by_release

PATTERNS = """
--- fallback import:
try:
    from vllm.modern import Helper
except ImportError:
    from vllm.legacy import Helper
--- handler for the wrong exception: open_port
try:
    from vllm.utils import open_port
except ModuleNotFoundError:
    pass
--- handler that raises again: Guided
try:
    from vllm import Guided
except ImportError as error:
    raise RuntimeError("Install vLLM") from error
--- handler that leaves the name unbound: Guided
try:
    from vllm import Guided
except ImportError:
    pass
def f():
    return Guided()
--- None in its place, used anyway: Guided
try:
    from vllm import Guided
except ImportError:
    Guided = None
def f():
    return Guided()
--- None in its place, and asked for:
try:
    from vllm import Guided
except ImportError:
    Guided = None
def f():
    return Guided() if Guided is not None else None
--- fallback call:
try:
    SamplingParams(best_of=1)
except TypeError:
    SamplingParams(seed=1)
--- suppress:
with contextlib.suppress(ImportError):
    import vllm.legacy
"""


@pytest.mark.parametrize(("source", "names"), cases(PATTERNS))
def test_pattern(source, names):
    assert errors_by_release(source) == [[], names, [], names]
