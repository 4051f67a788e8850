"""No client's code, however odd, stops the analysis."""

import ast
import copy
import importlib
import textwrap

from hypothesis import given, reject
from hypothesis import strategies as st
from signature_kit import outcomes
from signature_patterns import HEAD, HELPERS, cases

KINDS = ("guards", "handlers", "keywords", "names", "overrides", "receivers")
TREES = [
    ast.parse(textwrap.dedent(case.values[0]))
    for kind in KINDS
    for case in cases(importlib.import_module(f"test_signature_{kind}").PATTERNS)
]
ODD = ast.parse("""
x = [None, 0, -1, 1.5, b"", "", "%s", (), {}, [*a], {**a}, f"{a!r:>{b}}", lambda *a: a, a[1:2:0], (b := a), ...]
x = [1 / 0, 2 ** 10 ** 10, "a" * 10 ** 12, int("x"), getattr(), super(), type(a)(), "a".split(""), Version("")]
match a:
    case [b, *c] | {"k": b, **c} if b: pass
    case LLM(model=b): pass
class A(A, metaclass=LLM): pass
async def f(a, /, *, b): yield [c async for c in await a]
global a
del a, a.b, a[0]
a += 1
while a: break
from . import a
from vllm import *
""")


def places(tree, kind):
    """Each (holder, key) that has an expression which is read, or a statement."""
    for node in ast.walk(tree):
        for name, value in ast.iter_fields(node):
            holder = value if isinstance(value, list) else vars(node)
            for key in range(len(value)) if isinstance(value, list) else [name]:
                is_read = isinstance(getattr(holder[key], "ctx", ast.Load()), ast.Load)
                if (
                    isinstance(holder[key], kind)
                    and is_read
                    and not isinstance(node, ast.JoinedStr)
                ):
                    yield holder, key


@st.composite
def spliced(draw):
    tree = copy.deepcopy(draw(st.sampled_from(TREES)))
    for _ in range(draw(st.integers(1, 4))):
        kind = draw(st.sampled_from([ast.expr, ast.expr, ast.stmt]))
        donor = draw(st.sampled_from([tree, ODD]) | st.sampled_from(TREES))
        spots = [list(places(each, kind)) for each in (tree, donor)]
        if all(spots):
            (holder, key), (other, its_key) = (s[draw(st.integers(0, len(s) - 1))] for s in spots)
            holder[key] = copy.deepcopy(other[its_key])
    try:
        return ast.unparse(tree)
    except ValueError:  # Not everything can stand in an f-string.
        reject()


@given(spliced())
def test_spliced_code_gets_a_verdict_and_reproductions_that_compile(source):
    for outcome in outcomes("import vllm", helpers=HELPERS, spliced=HEAD + source):
        assert outcome.status in ("pass", "fail")
        for finding in outcome.findings:
            compile(outcome.files[finding.repro], finding.repro, "exec")
