"""Reproductions of signature findings. They import names and bind arguments, and start nothing."""

import functools
import json
import re
import textwrap
from datetime import timedelta
from typing import Any

from vllm_compat.checks.script import Script, literal
from vllm_compat.core.errors import NoVerdict
from vllm_compat.runtime.environments.environment import NEVER_INSTALL
from vllm_compat.runtime.environments.resolve import GRACE
from vllm_compat.runtime.index.builds.build import readable, release_of, requirement
from .domain.faults import Break

FIND = """\
def find(module, path):
    found = importlib.import_module(module)
    for name in filter(None, path.split(".")):
        found = getattr(found, name)
    return found
"""
ATTRIBUTE_OF_INSTANCE = """\
# Making an instance could start an engine, so ask the class what its instances are given.
owner = find({module!r}, {path!r})
bases = [base for base in owner.__mro__ if base.__module__.startswith("vllm")]
is_declared = any({name!r} in getattr(base, "__annotations__", ()) for base in bases)
is_set = any(re.search({pattern!r}, inspect.getsource(base)) for base in bases)
if not (hasattr(owner, {name!r}) or hasattr(owner, "__getattr__") or is_declared or is_set):
    {fail}
"""
TAKES_KEYWORD = """\
def takes(function, keyword):
    if keyword in inspect.signature(function).parameters:
        return True
    source = inspect.getsource(function.__init__ if inspect.isclass(function) else function)
    return re.search(rf"(pop\\(\\s*|del \\w+\\[)['\\"]{keyword}['\\"]", source)
"""
CLIENT_HEADER = """\
# The client's file is packed at the end of this script. Only the parameters of its function are used.
node = ast.parse((PACKED / {copy!r}).read_bytes())
for name in {path!r}:
    node = [n for n in ast.walk(node) if getattr(n, "name", None) == name and hasattr(n, "body")][-1]
for part in ast.walk(node.args):
    part.annotation = None
node.args.defaults = [ast.Constant(None) for _ in node.args.defaults]
node.args.kw_defaults = [default and ast.Constant(None) for default in node.args.kw_defaults]
function = eval(f"lambda {{ast.unparse(node.args)}}: None")
function.__qualname__ = {function!r}
"""
CALLS_IN_VLLM = """\
# Make each call that vLLM makes to it.
for call in ast.walk(ast.parse(inspect.getsource(importlib.import_module({module!r})))):
    if isinstance(call, ast.Call) and ast.unparse(call.func) == {callee!r}:
        count = {bound} + sum(not isinstance(given, ast.Starred) for given in call.args)
        function(*[None] * count, **{{given.arg: None for given in call.keywords if given.arg}})
"""
CALL_AS_ORIGINAL = """\
# Pass what vLLM's own function requires.
required = [
    parameter
    for parameter in inspect.signature(find{original!r}).parameters.values()
    if parameter.default is parameter.empty and "VAR" not in parameter.kind.name
]
keywords = {{p.name: None for p in required if p.kind is p.KEYWORD_ONLY}}
function(*[None] * (len(required) - len(keywords)), **keywords)
"""
CLIENT_COPY = "client_source.txt"


def script_for(fault: Break, release: str) -> Script:
    """Write the fault's reproduction. An override needs the client's file as the text `CLIENT_COPY`."""
    probe = fault.probe
    body = BODIES[probe["kind"]](fault, probe)
    if is_within_client(fault):
        return Script(['requires-python = ">=3.10"', "dependencies = []"], body)
    helpers = "" if probe["kind"] == "import" or "caller" in probe else f"{FIND}\n\n"
    pins = _pins(readable(release))
    return Script(list(pins), f'{helpers}print("vLLM", vllm.__version__)\n{body}')


def is_within_client(fault: Break) -> bool:
    """Return whether both sides of the misfit are the client's own code."""
    return fault.probe["kind"] == "override" and not fault.probe.keys() & {"caller", "original"}


@functools.cache
def _pins(version: str) -> tuple[str, ...]:
    lines = [f"dependencies = {json.dumps([requirement(version), 'setuptools'])}", "[tool.uv]"]
    lines.append(f"override-dependencies = {json.dumps([NEVER_INSTALL])}")
    try:
        release = release_of(version)
    except (KeyError, NoVerdict):
        return tuple(lines)
    wheels = " ".join(wheel.filename for wheel in release.wheels)
    built_for = re.findall(r"-cp3\d+-cp3(\d+)-", wheels)
    # Compiled dependencies trail a new Python (3.N is from October 2011 + N) by about a year.
    newest = (release.uploaded - timedelta(days=273)).year - 2012 if release.uploaded else 12
    newest = min(newest, max(map(int, built_for), default=newest))
    lines.insert(0, f'requires-python = ">=3.10,<3.{max(newest, 10) + 1}"')
    if release.uploaded:
        lines.append(f'exclude-newer = "{release.uploaded + GRACE:%Y-%m-%dT%H:%M:%SZ}"')
    return tuple(lines)


def _fail(fault: Break) -> str:
    return f"sys.exit({literal(fault.error)})"


def _ending_as(fault: Break, code: str, caught: str) -> str:
    """Show the real exception, then end in the words of the finding."""
    handler = f"except {caught}:\n    traceback.print_exc()\n    {_fail(fault)}\n"
    return f"try:\n{textwrap.indent(code, '    ')}{handler}"


def _import(fault: Break, probe: dict[str, Any]) -> str:
    module, name = probe["module"], probe.get("name", "*")
    is_spelled = all(part.isidentifier() for part in module.split("."))
    code = f"import {module}\n" if name == "*" else f"from {module} import {name}\n"
    code = code if is_spelled else f"importlib.import_module({module!r})\n"
    return (
        code if fault.exception == "ModuleNotFoundError" else _ending_as(fault, code, "ImportError")
    )


def _attribute(fault: Break, probe: dict[str, Any]) -> str:
    if probe["instance"]:
        pattern = rf"\bself\.{probe['name']}\b[^=\n(]*=(?!=)"
        return ATTRIBUTE_OF_INSTANCE.format(**probe, pattern=pattern, fail=_fail(fault))
    owner = f"owner = find({probe['module']!r}, {probe['path']!r})\n"
    return owner + _ending_as(fault, f"getattr(owner, {probe['name']!r})\n", "AttributeError")


def _call(fault: Break, probe: dict[str, Any]) -> str:
    target = f"signature = inspect.signature(find{tuple(probe['target'])!r})\n"
    name, positional = probe["name"], f"*[None] * {probe['positional']}"
    if probe["problem"] == "missing":
        given = f"[*signature.parameters][:{probe['positional']}] + {literal(probe['keywords'])}"
        return (
            f"{target}parameter = signature.parameters.get({name!r})\npassed = {given}\n"
            "if parameter and parameter.default is parameter.empty and parameter.name not in passed:\n"
            f"    {_fail(fault)}\n"
        )
    keyword = f"**{{{name!r}: None}}"
    passed = {"keyword": keyword, "count": positional, "twice": f"{positional}, {keyword}"}
    bind = f"signature.bind_partial({passed[probe['problem']]})\n"
    if "through" not in probe:
        return target + _ending_as(fault, bind, "TypeError")
    through = literal([tuple(step) for step in probe["through"]])
    taken = f"if any(takes(find(*step), {name!r}) for step in {through}):\n    sys.exit(0)\n"
    return f"\n\n{TAKES_KEYWORD}\n\n{taken}{target}{_ending_as(fault, bind, 'TypeError')}"


def _override(fault: Break, probe: dict[str, Any]) -> str:
    function = probe["function"]
    header = CLIENT_HEADER.format(copy=CLIENT_COPY, path=function.split("."), function=function)
    if "caller" in probe:
        module, callee = probe["caller"]
        return header + CALLS_IN_VLLM.format(module=module, callee=callee, bound=probe["bound"])
    if "original" in probe:
        code = CALL_AS_ORIGINAL.format(original=tuple(probe["original"]))
        return header + _ending_as(fault, code, "TypeError")
    keywords = literal(dict.fromkeys(probe["keywords"]))
    return f"{header}function(*[None] * {probe['positional']}, **{keywords})\n"


def _abstract(fault: Break, probe: dict[str, Any]) -> str:
    module, path = probe["target"]
    owner, _, name = path.rpartition(".")
    abstract = f"getattr(find({module!r}, {owner!r}), '__abstractmethods__', ())"
    return f"# The client's class does not define it.\nif {name!r} in {abstract}:\n    {_fail(fault)}\n"


BODIES = {
    "import": _import,
    "attribute": _attribute,
    "call": _call,
    "override": _override,
    "abstract": _abstract,
}
