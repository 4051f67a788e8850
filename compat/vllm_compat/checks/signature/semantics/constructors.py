"""The parameters that dataclasses, pydantic and msgspec generate, and what decorators do to any."""

import ast
import re
from dataclasses import dataclass

from ..domain.definitions import Class, Function, Scope
from ..domain.outlines import FunctionNode, last_name, statement_of
from ..domain.parameters import Signature, signature_of
from ..domain.values import External, Value
from . import classes
from .run import Run

KEEP_THE_SIGNATURE = {
    *("staticmethod", "classmethod", "property", "cached_property", "abstractmethod", "override"),
    *("cache", "lru_cache", "wraps", "contextmanager", "asynccontextmanager", "deprecated"),
    *("final", "inference_mode", "no_grad", "runtime_checkable", "total_ordering", "unique"),
}
FORBIDS_EXTRAS = re.compile(r"""extra["']?\s*[=:]\s*["']forbid""")
FIELD_MAKERS = ("field", "Field")


@dataclass(frozen=True)
class Generator:
    """What writes a class's `__init__` from its annotations."""

    style: str
    keyword_only: bool = False
    ignores_extras: bool = False


def constructor(run: Run, cls: Class) -> Function | Signature | None:
    """Return the class's constructor, or None if it cannot be told."""
    return run.remember(("constructor", cls), lambda: _constructor(run, cls), None, cls.dated)


def _constructor(run: Run, cls: Class) -> Function | Signature | None:
    family = classes.lineage(run, cls)
    if family.foreign & {"Enum", "IntEnum", "TypedDict"}:
        return None
    for base in family.order:
        if isinstance(base, str):
            if base.rpartition(".")[2] in classes.PLAIN_BASES:
                continue
            return None
        generator = generator_of(run, base)
        if generator is False or classes.has_metaclass(base):
            return None
        if "__init__" in base.body["names"]:
            return classes.method(run, base, "__init__")
        if "__new__" in base.body["names"]:
            return None
        if isinstance(generator, Generator):
            return _generated(run, base, generator)
    return Signature(("self",))


def generator_of(run: Run, cls: Class) -> Generator | bool:
    """Return what generates the constructor; else True, or False if a decorator may have changed it."""
    foreign = classes.lineage(run, cls).foreign
    settings = [keyword.value for keyword in cls.node.keywords]
    header = ast.unparse(ast.Tuple([*cls.node.decorator_list, *settings]))
    keyword_only = "kw_only=True" in header or any(k.arg == "kw_only" for k in cls.node.keywords)
    if "Struct" in foreign:
        return Generator("msgspec", keyword_only)
    if "NamedTuple" in foreign:
        return Generator("python")
    if "BaseModel" in foreign:
        configs = [b.body["names"].get("model_config") for b in classes.lineage(run, cls).classes]
        nearest = next((ast.unparse(statement_of(found[-1])) for found in configs if found), "")
        return Generator("pydantic", True, not FORBIDS_EXTRAS.search(nearest))
    found: Generator | bool = True
    for node in cls.node.decorator_list:
        decorator = _decorator(run, node, cls)
        source = _source(run, decorator) if isinstance(decorator, Function) else ""
        if isinstance(decorator, External) and decorator.name.endswith(".dataclass"):
            is_pydantic = decorator.name.startswith("pydantic")
        elif re.search(r"return (\w+\.)*dataclass\(", source):
            assert isinstance(decorator, Function)
            maker = run.peek(ast.Name("dataclass", ast.Load()), Scope(decorator.module))
            is_pydantic = isinstance(maker, External) and maker.name.startswith("pydantic")
        elif (
            last_name(node) in KEEP_THE_SIGNATURE
            or last_name(node).startswith("register")
            or (source and not re.search(r"__init__|__bases__|setattr\(|return \w+\(", source))
        ):
            continue
        else:
            return False
        if "init=False" in header:
            return False
        is_strict = FORBIDS_EXTRAS.search(header if "extra=" in header else source)
        style = "pydantic" if is_pydantic else "python"
        found = Generator(style, keyword_only, is_pydantic and not is_strict)
    return found


def _generated(run: Run, cls: Class, generator: Generator) -> Signature | None:
    family = classes.lineage(run, cls)
    if not family.foreign <= {*classes.PLAIN_BASES, "BaseModel"}:
        return None
    found = {name: rest for name, rest in fields(run, cls).items() if rest[2]}
    optional = {name for name, (_, has_default, _) in found.items() if has_default}
    bodies = [base.body["names"] for base in family.classes]
    if generator.style == "pydantic":
        # Aliases and validators that run first can supply or rename anything.
        code = [str(b["code"]) for names in bodies for bindings in names.values() for b in bindings]
        if any(re.search(r"""alias=|model_validator\(mode=["'](before|wrap)""", c) for c in code):
            optional = set(found)
    return Signature(
        ("self", *(name for name, (by_name, _, _) in found.items() if not by_name)),
        tuple(name for name, (by_name, _, _) in found.items() if by_name),
        frozenset(optional),
        double_star="extra" if generator.ignores_extras else None,
        style=generator.style,
    )


def fields(run: Run, cls: Class) -> dict[str, tuple[bool, bool, bool]]:
    """Return for each field whether it is keyword-only, has a default, and is a parameter at all."""
    if cls.dated:
        return run.remember(("fields", cls), lambda: _fields(run, cls), {}, dated=True)
    return _fields(run, cls)


def _fields(run: Run, cls: Class) -> dict[str, tuple[bool, bool, bool]]:
    found: dict[str, tuple[bool, bool, bool]] = {}
    for base in reversed(classes.lineage(run, cls).classes):
        generator = generator_of(run, base)
        if not isinstance(generator, Generator):
            continue
        keyword_only = generator.keyword_only
        for name in base.body["annotated"]:
            nodes = map(statement_of, base.body["names"][name])
            node = next(node for node in nodes if isinstance(node, ast.AnnAssign))
            keyword_only |= last_name(node.annotation) == "KW_ONLY"
            if last_name(node.annotation) in ("ClassVar", "KW_ONLY"):
                continue
            has_default = node.value is not None or (name in found and found[name][1])
            has_default |= last_name(node.annotation) == "Annotated"
            flags: dict[str | None, object] = {}
            if isinstance(node.value, ast.Call) and last_name(node.value) in FIELD_MAKERS:
                flags = {k.arg: getattr(k.value, "value", None) for k in node.value.keywords}
                has_default = bool(node.value.args or {"default", "default_factory"} & set(flags))
            is_parameter = flags.get("init") is not False or generator.style == "pydantic"
            found[name] = bool(flags.get("kw_only", keyword_only)), has_default, is_parameter
    return found


def signature(run: Run, function: Function) -> Signature | None:
    """Return the function's signature, or None if a decorator may accept other arguments."""
    if function.decorators <= KEEP_THE_SIGNATURE:
        return signature_of(function.node.args)

    def is_kept() -> bool:
        nodes = (n for n in function.node.decorator_list if last_name(n) not in KEEP_THE_SIGNATURE)
        return all(_passes_arguments_on(run, _decorator(run, node, function)) for node in nodes)

    kept = run.remember(("decorated", function), is_kept, False, function.dated)
    return signature_of(function.node.args) if kept else None


def _decorator(run: Run, node: ast.expr, decorated: Class | Function) -> Value:
    scope = decorated.closure or Scope(decorated.module)
    return run.peek(node.func if isinstance(node, ast.Call) else node, scope)


def _source(run: Run, function: Function) -> str:
    return run.release.source(function) if function.dated else ast.unparse(function.node)


def _passes_arguments_on(run: Run, decorator: Value) -> bool:
    if not isinstance(decorator, Function):
        return False
    whole = run.release.whole(decorator) if decorator.dated else decorator.node
    inner = [n for n in ast.walk(whole) if isinstance(n, FunctionNode) and n is not whole]
    wrappers = [n for n in inner if not any(isinstance(c, FunctionNode) for c in n.body)]
    for wrapper in wrappers:
        star, double_star = wrapper.args.vararg, wrapper.args.kwarg
        if not (star and double_star):
            return False
        named = "".join(f"{parameter.arg}, " for parameter in wrapper.args.args)
        source = ast.unparse(ast.Module(wrapper.body, []))
        changes = rf"\b{double_star.arg}(\.pop|\.update|\.setdefault|\[[^]]*\] =| =)|del "
        if f"({named}*{star.arg}, **{double_star.arg})" not in source or re.search(changes, source):
            return False
    return bool(wrappers)
