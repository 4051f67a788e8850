"""Modules and names that a release lacks."""

import pytest
from signature_kit import outcomes
from signature_patterns import cases, errors_by_release

PATTERNS = """
--- name that is gone: Guided
from vllm import Guided
--- module that is gone: legacy
def f():
    from vllm.legacy import Helper
--- name that a module's __getattr__ serves:
from vllm.utils import served
--- name that a module's __getattr__ refuses: open_port
from vllm.utils import open_port
--- module attribute: Guided
vllm.params.Guided()
--- import by name: legacy
importlib.import_module("vllm.legacy")
--- import for type checkers only:
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    from vllm import Guided
--- every break, not only the first: Guided best_of legacy
from vllm.legacy import Helper
from vllm import Guided
SamplingParams(best_of=2)
--- name passed on by another module: best_of
from helpers import Params
Params(best_of=1)
"""


@pytest.mark.parametrize(("source", "names"), cases(PATTERNS))
def test_pattern(source, names):
    assert errors_by_release(source) == [[], names, [], names]


def test_a_star_is_no_name_to_look_for_elsewhere():
    [finding] = outcomes("from vllm.utils.gone import *")[1].findings
    assert finding.message == "vLLM has no module vllm.utils.gone to import * from."
