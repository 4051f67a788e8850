"""Each pattern fits the old release. On the new one it has exactly the errors listed."""

import textwrap

import pytest
from signature_kit import NEW, OLD, errors, outcomes

HEAD = """\
import contextlib, dataclasses, functools, importlib, importlib.metadata, importlib.util, inspect
import vllm
from packaging.version import Version, parse
from vllm import LLM, AsyncEngine, Engine, EngineArgs, SamplingParams
"""
HELPERS = """
    import vllm
    from packaging import version
    from vllm import SamplingParams as Params

    def at_least(wanted):
        return version.parse(vllm.__version__) >= version.parse(wanted)

    IS_NEW = at_least("0.2")
"""


def cases(patterns):
    """Each starts with "--- title: the names that are errors"."""
    found = []
    for text in patterns.split("\n--- ")[1:]:
        head, _, source = text.partition("\n")
        title, _, names = head.rpartition(":")
        found.append(pytest.param(source, names.split(), id=title))
    return found


def errors_by_release(source):
    """Old, new, old and new again, so that what is carried between releases is tested too."""
    checked = outcomes(HEAD + textwrap.dedent(source), (OLD, NEW, OLD, NEW), helpers=HELPERS)
    return [errors(outcome) for outcome in checked]
