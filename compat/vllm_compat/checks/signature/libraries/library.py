"""The built-ins and library functions that guards are made of."""

import ast
import re
from collections.abc import Callable
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..domain.definitions import Bound, Class, Instance, Module, Scope, Super, TypeVariable
from ..domain.faults import Failed
from ..domain.parameters import Arguments, Partial
from ..domain.values import (
    DOUBTFUL,
    NONE,
    OTHERS,
    UNKNOWN,
    Const,
    External,
    Items,
    Reflection,
    Table,
    Value,
    atoms,
    chances,
    is_dated,
    lift,
    plain,
    present,
    text_of,
    vague_from,
)
from ..interpreter import calls
from ..semantics import alternatives, constructors, containers, guards, hints, marks, modules
from ..semantics.run import Run
from ..source.carriers import is_vllm
from . import introspection
from .invocation import Call

# Patterns come from strangers' code. On text as short as a version, none can take long.
MAX_MATCHED = 20
PURE: dict[str, Callable[..., Any]] = {
    "packaging.version.parse": Version,
    "packaging.version.Version": Version,
    "pkg_resources.parse_version": Version,
    "pkg_resources.packaging.version.parse": Version,
    "distutils.version.LooseVersion": Version,
    "distutils.version.StrictVersion": Version,
    "packaging.specifiers.SpecifierSet": SpecifierSet,
    "int": int,
    "float": float,
    "str": str,
    "len": len,
    "re.match": re.match,
    "re.search": re.search,
    "re.findall": re.findall,
    "re.split": re.split,
}


def call(run: Run, name: str, arguments: Arguments, node: ast.Call, scope: Scope) -> Value:
    name = name.replace("importlib_metadata", "importlib.metadata").removeprefix("builtins.")
    name = name.replace("typing_extensions", "typing")
    given = Call(run, arguments, node, scope)
    if name in PURE and arguments.positional:
        return given.each(lambda first: _pure(name, [first, *arguments.positional[1:]]))
    if name in marks.CONDITIONAL or name in marks.UNCONDITIONAL:
        return marks.made_by(run, name, node, scope)
    if model := MODELS.get(name) or introspection.MODELS.get(name):
        return model(given)
    if any(text_of(value) == "vllm" for value in arguments.values()):
        if re.search("available|installed", name):
            found = Const(True, dated=True)
            wants_version = chances(arguments.get(1, "return_version", NONE))[0]
            return Items((found, _version(given))) if wants_version else found
        if re.search("import", name, re.IGNORECASE):
            return modules.import_module(run, "vllm", scope.module)
        run.pin()
        return DOUBTFUL
    return calls.unknown_call(run, UNKNOWN, arguments)


def _pure(name: str, values: list[Value]) -> Value:
    try:
        given = [plain(value) for value in values]
        if not name.startswith("re.") or len(given[1]) <= MAX_MATCHED:
            return lift(PURE[name](*given), any(map(is_dated, values)))
    except (LookupError, TypeError, ValueError, OverflowError, re.error):
        pass
    return vague_from(*values)


def _version(call: Call) -> Value:
    if text_of(call.arguments.get(0, "distribution_name")) != "vllm":
        call.run.flow.risks += 1
        return UNKNOWN
    return Const(call.run.release.version, dated=True)


def _distribution(call: Call) -> Value:
    version = _version(call)
    return Reflection({"version": version}) if is_dated(version) else UNKNOWN


def _import_module(call: Call) -> Value:
    def load(atom: Value) -> Value:
        if (name := text_of(atom)) is None:
            call.run.flow.risks += 1
            return vague_from(atom)
        if level := len(name) - len(name.lstrip(".")):
            package = text_of(call.arguments.get(1, "package")) or ""
            name = Module(package, "__init__.py", False).absolute(level, name.lstrip("."))
        return modules.import_module(call.run, name, call.scope.module)

    return alternatives.each(call.run, call[0], call.scope, load)


def _dunder_import(call: Call) -> Value:
    found, name = _import_module(call), text_of(call[0])
    if name and isinstance(found, Module) and call.arguments.get(3, "fromlist", NONE) == NONE:
        return modules.import_module(call.run, name.partition(".")[0], call.scope.module)
    return found


def _find_spec(call: Call) -> Value:
    name = text_of(call[0])
    if name is None or not is_vllm(name):
        return call.vague
    parent = modules.import_module(call.run, name.rpartition(".")[0] or name, call.scope.module)
    if isinstance(parent, Failed):
        return parent
    found = modules.import_module(call.run, name, call.scope.module)
    return Reflection({}) if isinstance(found, Module) and found.dated else NONE


def _dict(call: Call) -> Value:
    sources = [
        containers.from_pairs(call.run, source) if isinstance(source, Items) else source
        for source in call.arguments.positional
    ]
    table = containers.merged(call.run, *sources)
    containers.update(call.run, table, containers.from_keywords(call.run, call.arguments))
    return table


def _listed(call: Call) -> Items:
    return containers.items_of(call.run, call[0])


def _first(call: Call) -> Value:
    return containers.item(call.run, _listed(call), UNKNOWN)


def _map(call: Call) -> Value:
    source = containers.items_of(call.run, call[1])
    if not (isinstance(call[0], External) and source.closed):
        return call.vague
    results = (
        calls.call(call.run, call[0], Arguments([present(each)]), call.node, call.scope)
        for each in source.items
    )
    return Items(tuple(UNKNOWN if isinstance(r, Failed) else r for r in results))


def _zip(call: Call, leading: tuple[Value, ...] = ()) -> Value:
    sources = [containers.items_of(call.run, value) for value in call.arguments.positional]
    sources = sources[:1] if leading else sources
    if sources and all(source.closed for source in sources):
        rows = zip(*(source.items for source in sources), strict=False)
        return Items(tuple(containers.if_present(r[0], Items((*leading, *r))) for r in rows))
    samples = (containers.item(call.run, source, UNKNOWN) for source in sources)
    return Items((Items((*leading, *samples)),), closed=False)


def _super(call: Call) -> Value:
    scope: Scope | None = call.scope
    while scope and not (scope.function and scope.function.owner):
        scope = scope.parent
    if not (scope and scope.function and scope.function.owner and scope.receiver):
        return UNKNOWN
    after = call[0] if call.arguments.positional else scope.function.owner
    return Super(after, scope.receiver) if isinstance(after, Class) else UNKNOWN


def _partial(call: Call) -> Value:
    rest = call.rest
    # What is bound now must fit, whatever is added later.
    so_far = Arguments(rest.positional, rest.keywords, True, True, rest.written_at)
    if all(is_dated(a.function if isinstance(a, Bound) else a) for a in atoms(call[0])):
        found = calls.call(call.run, call[0], so_far, call.node, call.scope)
        if isinstance(found, Failed):
            return Failed(found.faults)
    return Partial(call[0], rest)


def _type_variable(call: Call) -> Value:
    default = call.arguments.keywords.get("default")
    fallback = hints.one_of(default) if isinstance(default, Class) else UNKNOWN
    return TypeVariable(text_of(call[0]) or "", fallback)


def _cast(call: Call) -> Value:
    annotation = call.node.args[0] if call.node.args else None
    hint = hints.declared(call.run, annotation, call.scope)
    return call[1] if hint == UNKNOWN and isinstance(call[1], Table) else hint


def _as_dict(call: Call) -> Value:
    def convert(atom: Value) -> Value:
        fields = constructors.fields(call.run, atom.cls) if isinstance(atom, Instance) else {}
        entries: dict[Any, Value] = dict.fromkeys([*fields, OTHERS], UNKNOWN)
        return Table(call.run.store.new(entries))

    return call.each(convert)


def _ray_remote(call: Call) -> Value:
    """Follow `ray.remote`, as far as an actor class's constructor goes."""
    if not call.arguments.positional:
        return Partial(External("ray.remote"), Arguments())
    if not isinstance(call[0], Class):
        return UNKNOWN
    ways = {"options": "ray.remote", "remote": "ray.remote.start"}
    return Reflection({n: Partial(External(way), Arguments([call[0]])) for n, way in ways.items()})


def _start_actor(call: Call) -> Value:
    made = calls.call(call.run, call[0], call.rest, call.node, call.scope)
    return Failed(made.faults) if isinstance(made, Failed) else UNKNOWN


def _exit(call: Call) -> Value:
    raise call.run.store.leave()


def _skip_if_missing(call: Call) -> Value:
    if isinstance(found := _import_module(call), Failed):
        raise call.run.store.leave()
    return found


MODELS: dict[str, Callable[[Call], Value]] = {
    "importlib.metadata.version": _version,
    "importlib.metadata.distribution": _distribution,
    "pkg_resources.get_distribution": _distribution,
    "importlib.import_module": _import_module,
    "__import__": _dunder_import,
    "importlib.util.find_spec": _find_spec,
    "pytest.importorskip": _skip_if_missing,
    "isinstance": lambda call: call.each(lambda a: guards.is_instance(call.run, a, call[1])),
    "dataclasses.asdict": _as_dict,
    "ray.remote": _ray_remote,
    "ray.remote.start": _start_actor,
    "dict": _dict,
    "collections.OrderedDict": _dict,
    **dict.fromkeys(("list", "tuple", "set", "frozenset", "sorted", "iter", "tqdm.tqdm"), _listed),
    "copy.copy": lambda call: containers.copied(call.run, call[0]),
    "copy.deepcopy": lambda call: containers.copied(call.run, call[0]),
    **dict.fromkeys(("next", "anext"), _first),
    **dict.fromkeys(("sys.exit", "exit", "os._exit", "pytest.skip"), _exit),
    "asyncio.run": lambda call: call[0],
    "bool": lambda call: guards.negated(guards.negated(call[0])),
    "all": lambda call: containers.all_of(_listed(call)),
    "any": lambda call: containers.any_of(_listed(call)),
    "map": _map,
    "zip": _zip,
    "enumerate": lambda call: _zip(call, (UNKNOWN,)),
    "super": _super,
    "functools.partial": _partial,
    "typing.TypeVar": _type_variable,
    "typing.cast": _cast,
    "print": lambda call: NONE,
}
