"""Imports, and the names at the top of a module."""

import ast
import builtins
import functools

from ..domain.definitions import Class, Function, Imported, Instance, Module, Scope
from ..domain.faults import Break, Failed
from ..domain.outlines import Binding, FunctionNode, Outline, flattened, statement_of
from ..domain.parameters import Arguments
from ..domain.values import (
    ABSENT,
    DOUBTFUL,
    NONE,
    UNKNOWN,
    Absent,
    Choice,
    Const,
    External,
    Items,
    Unknown,
    Value,
    atoms,
    choice,
    either,
    lift,
    present,
    text_of,
    vague_from,
)
from ..source.carriers import is_vllm
from . import hints
from .run import Attempt, Handler, Record, Run

MODULE_ATTRIBUTES = ("__file__", "__name__", "__path__", "__doc__", "__spec__", "__package__")


def import_module(run: Run, name: str, importer: Module) -> Value:
    if not is_vllm(name):
        run.flow.risks += not name.startswith(("importlib", "inspect", "packaging"))
        in_client = None if importer.dated else run.project.module(name, importer)
        return in_client or External(name)
    if not importer.dated and is_vllm(importer.name):
        # A plugin may ship modules of its own inside the `vllm` package.
        if (in_client := run.project.module(name, importer)) and not run.release.module(name):
            return in_client
    return run.consult(("import", name), lambda run: _release_module(run, name))


def _release_module(run: Run, name: str) -> Value:
    parts = name.split(".")
    for depth in range(1, len(parts) + 1):
        if not (found := run.release.module(prefix := ".".join(parts[:depth]))):
            text, message = f"No module named {prefix!r}", f"vLLM has no module {prefix}."
            probe = {"kind": "import", "module": name}
            exception = "ModuleNotFoundError"
            return Failed([Break("import", parts[depth - 1], exception, text, message, probe)])
    assert found
    return found


def import_name(run: Run, source: Value, name: str) -> Value:
    if isinstance(source, External):
        return External(f"{source.name}.{name}")
    if not isinstance(source, Module):
        return UNKNOWN
    if not source.dated:
        return Imported(source, name)
    if (found := attribute(run, source, name)) is not ABSENT:
        return found
    fault = Break(
        "import",
        name,
        "ImportError",
        f"cannot import name {name!r} from {source.name!r}",
        f"{source.name} has no {name} to import.",
        {"kind": "import", "module": source.name, "name": name},
        undecided=is_added_elsewhere(run, name),
        neighbours=tuple(run.release.outline(source)["names"]),
    )
    return Failed([fault])


def is_added_elsewhere(run: Run, name: str) -> bool:
    """Return whether another of the client's modules sets this attribute, perhaps on vLLM."""
    return bool(run.project.stored_attributes.get(name, set()) - {run.flow.record.scope.module})


def attribute(run: Run, module: Module, name: str) -> Value:
    """Return `module.name`, or ABSENT."""
    if (patched := run.flow.patched.data.get((module, name))) is not None:
        return present(patched)
    if module.dated:
        return run.consult(("global", module, name), lambda run: _attribute(run, module, name))
    return _attribute(run, module, name)


def _attribute(run: Run, module: Module, name: str) -> Value:
    if module.name == "vllm" or (module.dated and module.name.endswith("version")):
        if name == "__version__":
            return Const(run.release.version, dated=True)
        if name == "__version_tuple__" and global_value(run, module, name) is not ABSENT:
            parts = run.release.version.split(".")
            return lift([int(part) if part.isdigit() else part for part in parts], dated=True)
    found = global_value(run, module, name)
    if found is not ABSENT and found != UNKNOWN:
        return found
    full_name = f"{module.name}.{name}"
    if not module.dated:
        return run.project.module(full_name, module) or UNKNOWN
    if inner := run.release.module(full_name):
        return inner
    if found is not ABSENT or name in MODULE_ATTRIBUTES:
        return UNKNOWN
    key = "__getattr__", module, name
    return run.remember(key, lambda: _ask_getattr(run, module, name), DOUBTFUL, dated=True)


def _ask_getattr(run: Run, module: Module, name: str) -> Value:
    hook = global_value(run, module, "__getattr__")
    if hook is ABSENT or name.startswith("__"):
        is_open = run.release.outline(module)["dynamic"] or name.startswith("__")
        return DOUBTFUL if is_open else ABSENT
    if not isinstance(hook, Function):
        return DOUBTFUL
    refusal = Handler(frozenset({"AttributeError", "ImportError"}), guards=True)
    result: Value = ABSENT
    with run.apart(Scope(module)):
        run.flow.attempts.append(Attempt(0, [refusal]))
        result = run.inline(hook, None, Arguments([Const(name)]))
    return DOUBTFUL if refusal.arrivals and result is not ABSENT else result


def global_value(run: Run, module: Module, name: str) -> Value:
    if module.dated:
        typing = run.flow.typing
        compute = functools.partial(_release_global, run, module, name, typing)
        return run.remember((module, name, typing), compute, UNKNOWN, dated=True)

    def read() -> Value:
        found = run.rely_on((module, name), lambda run: _client_global(run, module, name))
        if name in run.project.reassigned_globals(module) and module not in run.running:
            found = _with_later_objects(run, module, name, found)
        return resolved(run, found)

    if module in run.running:
        return read()
    return run.remember((module, name), read, UNKNOWN, dated=False)


def _with_later_objects(run: Run, module: Module, name: str, value: Value) -> Value:
    """Return a global's value, with the objects of vLLM that functions later put in its place."""
    tree = run.project.syntax(module)
    left: list[Value] = []
    for node, _, _ in flattened(tree.body if tree else []):
        if isinstance(node, FunctionNode) and name in _declared_global(node):
            lines = [node.lineno, node.end_lineno or 0]
            function = define_function(run, node, Scope(module), lines)
            left += atoms(run.record_of(function).scope.slots.data.get(name, NONE))
    kinds = (atom.cls if isinstance(atom, Instance) else atom for atom in left)
    is_filled = any(isinstance(kind, Class) and kind.dated for kind in kinds)
    return either(left) if is_filled and set(atoms(value)) <= {NONE, UNKNOWN} else value


@functools.lru_cache(maxsize=2**12)
def _declared_global(function: FunctionNode) -> set[str]:
    nodes = (node for node, _, _ in flattened(function.body))
    return {name for node in nodes if isinstance(node, ast.Global) for name in node.names}


def _client_global(run: Run, module: Module, name: str) -> Value:
    with run.unnoticed():
        record = module_record(run, module)
    if name in record.dated_names:
        run.pin()
    elif "*" in record.dated_names and module not in run.running:
        run.limit()  # On another release, a star import may bind this name or cease to.
    return record.scope.slots.data.get(name, ABSENT)


def resolved(run: Run, value: Value) -> Value:
    if isinstance(value, Imported):
        compute = functools.partial(attribute, run, value.module, value.name)
        return run.remember(value, compute, UNKNOWN, dated=False)
    if isinstance(value, Choice) and any(type(a) in (Imported, Absent) for a, _ in value.options):
        return choice((resolved(run, a), c) for a, c in value.options if a is not ABSENT)
    return value


def lookup(run: Run, scope: Scope, name: str) -> Value:
    current: Scope | None = scope
    while current and not current.is_module:
        if (found := current.slots.data.get(name)) is not None:
            if type(found) is not Choice and type(found) is not Imported:
                return found
            return run.flow.store.visible(resolved(run, found))
        current = current.parent
    if (found := global_value(run, scope.module, name)) is not ABSENT:
        return run.store.visible(found)
    if name in ("__name__", "__package__") and scope.module.dated:
        return Const(scope.module.name if name == "__name__" else scope.module.absolute(1, None))
    return External(name) if hasattr(builtins, name) and name != "__name__" else UNKNOWN


def module_record(run: Run, module: Module) -> Record:
    def execute() -> Record:
        scope = Scope(module, is_module=True)
        with run.apart(scope, quiet=False) as record:
            scope.slots = run.store.new()
            run.running[module] = record
            try:
                run.execute_module(run.project.syntax(module), record)
            finally:
                del run.running[module]
        return record

    if module in run.running:
        return run.running[module]
    return run.remember(module, execute, Record(Scope(module)), dated=False)


def _release_global(run: Run, module: Module, name: str, typing: bool) -> Value:
    names = run.release.outline(module)["names"]
    bindings = [b for b in names.get(name, ()) if typing or not b.get("typing_only")]
    if typing and not any(binding.get("typing_only") for binding in bindings):
        with run.apart(Scope(module)):
            return global_value(run, module, name)
    if bindings:
        return bound_value(run, bindings, name, Scope(module), typing)
    for star in names.get("*", ()) if not name.startswith("_") else ():
        node = statement_of(star)
        assert isinstance(node, ast.ImportFrom)
        source = import_module(run, module.absolute(node.level, node.module), module)
        if not isinstance(source, Module):
            return UNKNOWN if hasattr(builtins, name) else DOUBTFUL
        if (found := global_value(run, source, name)) is not ABSENT:
            return found
    return ABSENT


def bound_value(
    run: Run, bindings: list[Binding], name: str, scope: Scope, typing: bool = False
) -> Value:
    """Return the name's value: that of its last binding, and of earlier ones if that is conditional."""
    values: list[Value] = []
    for binding in reversed(bindings):
        node = statement_of(binding)
        if isinstance(node, FunctionNode):
            function = define_function(run, node, scope, binding["lines"])
            if function.decorators & {"setter", "deleter", "overload"}:
                continue
            if function.dated and not function.closure:
                function = run.project.identities.of(function, (scope.owner, len(values)))
            values.append(function)
        elif isinstance(node, ast.ClassDef):
            values.append(define_class(run, node, scope, binding["body"]))
        else:
            value: Value = UNKNOWN
            with run.apart(scope, typing=typing):
                value = _assigned(run, node, name, scope)
            values.append(value)
        if not binding.get("conditional"):
            break
    # Which of several definitions runs is more than an outline can tell.
    if sum(not isinstance(value, (Unknown, Const, External)) for value in values) > 1:
        return either([*values, vague_from(*values)])
    return either(values)


def _assigned(run: Run, node: ast.stmt, name: str, scope: Scope) -> Value:
    if isinstance(node, ast.AnnAssign) and node.value is None:
        return hints.instance_of(run, node.annotation, scope)
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if not all(isinstance(target, ast.Name) for target in targets):
            return UNKNOWN
        if hints.is_alias(node.value):
            return hints.Alias(node.value, scope)
        value = run.evaluate(node.value, scope)
        # Other code sets such placeholders later.
        is_placeholder = isinstance(value, Const) and not value.value
        return UNKNOWN if is_placeholder else value
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        local = Scope(scope.module)
        run.execute(node, local)
        return resolved(run, local.slots.data.get(name, UNKNOWN))
    return UNKNOWN


def _closure(scope: Scope) -> Scope | None:
    if scope.owner:
        return scope.owner.closure
    return scope if scope.function else None


def define_function(run: Run, node: FunctionNode, scope: Scope, lines: list[int]) -> Function:
    function = Function(node, scope.module, lines, scope.owner, _closure(scope))
    if scope.module.dated or (function.closure and not scope.owner):
        return function
    key = "function", node, scope.owner
    return run.remember(key, lambda: function, function, dated=False)


def define_class(run: Run, node: ast.ClassDef, scope: Scope, body: Outline) -> Class:
    cls = Class(node, scope.module, body, _closure(scope))
    if cls.closure:
        return cls
    key = "class", scope.module, node, scope.owner
    if cls.dated:
        return run.remember(key, lambda: run.project.identities.of(cls, scope.owner), cls, True)
    return run.remember(key, lambda: cls, cls, dated=False)


def public_names(run: Run, module: Module) -> list[str]:
    if module.dated:
        listed = global_value(run, module, "__all__")
        names = [*run.release.outline(module)["names"]]
        names = [text_of(item) or "_" for item in listed.items] if type(listed) is Items else names
    else:
        names = [name for name in module_record(run, module).scope.slots.data if type(name) is str]
    return [name for name in names if not name.startswith(("_", "*"))]
