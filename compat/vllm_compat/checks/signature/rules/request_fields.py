"""The fields that a client's source sends to vLLM's server, and that a release does not know."""

import ast
import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence

from vllm_compat.core.errors import nearest
from vllm_compat.inputs.requests import fields
from ..domain.faults import Break
from ..source.project import Project

CODE = "request"
ROUTE = re.compile(r"[./](completions|embeddings|responses)[.'\"]|/(rerank|score|classify)")
OPENAI_CALL = re.compile(
    r"\.(chat\.completions|completions|embeddings|responses)\.(create|parse|stream)$"
)
OF_THE_LIBRARY = ("extra_body", "extra_headers", "extra_query", "timeout")
BRANCHES = (ast.If, ast.IfExp, ast.Match, ast.ExceptHandler)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclasses.dataclass(frozen=True)
class Sent:
    endpoint: str
    name: str
    value: object  # `...` if it is not a literal.
    file: str
    line: int
    # Whether it is sent on every path, from a file that speaks to vLLM.
    is_sure: bool
    keys: frozenset[str]  # Those of its value.

    def is_form_of(self, other: "Sent") -> bool:
        """Return whether the two say the same, as `guided_json` and `structured_outputs.json` do."""
        return self.name.partition("_")[2] in other.keys


@functools.lru_cache(maxsize=1)
def sent_by(project: Project) -> list[Sent]:
    found: dict[tuple[str, int, str], Sent] = {}
    for module in project.modules:
        text = project.text(module)
        names_vllm = "vllm" in text.lower()
        may_send = "extra_body" in text or ROUTE.search(text)
        if not (may_send and (tree := project.syntax(module))):
            continue
        parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        # In a project that has code for vLLM, the other files may speak to other servers.
        is_for_vllm = names_vllm or not project.mentioning
        for call in (node for node in parents if isinstance(node, ast.Call) and node.keywords):
            for endpoint, name, value in _fields(call, parents, names_vllm):
                above = [*_above(value, parents), *_above(call, parents)]
                is_sure = is_for_vllm and not any(map(_is_branch, above))
                place = module.path, value.lineno
                keys = frozenset(key for key, _ in _entries(value, [tree]))
                found[(*place, name)] = Sent(endpoint, name, _literal(value), *place, is_sure, keys)
    return list(found.values())


def _is_branch(node: ast.AST) -> bool:
    is_main = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    return isinstance(node, BRANCHES) and not is_main


def _above(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> Iterator[ast.AST]:
    while node in parents:
        yield (node := parents[node])


def _fields(
    call: ast.Call, parents: dict[ast.AST, ast.AST], names_vllm: bool
) -> Iterator[tuple[str, str, ast.expr]]:
    """Yield the endpoint, the name and the value of each field that the call sends."""
    given = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    scopes = [node for node in _above(call, parents) if isinstance(node, (*SCOPES, ast.Module))]
    method = OPENAI_CALL.search(ast.unparse(call.func))
    endpoint = method[1].replace(".", "/") if method else "chat/completions"
    pairs = list(_entries(given.get("extra_body"), scopes))
    if method and names_vllm:  # Elsewhere, OpenAI's own fields may well go to OpenAI.
        pairs += [(name, value) for name, value in given.items() if name not in OF_THE_LIBRARY]
    elif "json" in given and (url := next(iter(call.args), given.get("url"))):
        posted = fields.endpoint_of(address := ast.unparse(url).rstrip("'\"/"))
        if posted and "https://" not in address:  # Such an address is a provider's.
            endpoint, pairs = posted, list(_entries(given["json"], scopes))
    yield from ((endpoint, name, value) for name, value in pairs)


def _entries(node: ast.expr | None, scopes: Sequence[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    """Yield the entries of a dict that is written out, or built under a name."""
    match node:
        case ast.Dict():
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    yield key.value, value
        case ast.Call(func=ast.Name(id="dict")):
            yield from ((keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg)
        case ast.Name(id=name):
            statements = dict.fromkeys([*ast.walk(scopes[0]), *getattr(scopes[-1], "body", ())])
            for one in (s for s in statements if isinstance(s, ast.Assign | ast.AnnAssign)):
                target = one.targets[0] if isinstance(one, ast.Assign) else one.target
                written = ast.unparse(target)
                if written == name and not isinstance(one.value, ast.Name):
                    yield from _entries(one.value, scopes)
                elif one.value and (entry := re.fullmatch(rf"{name}\['(\w+)'\]", written)):
                    yield entry[1], one.value


def _literal(node: ast.expr) -> object:
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return ...


def unknown_to(release: str, project: Project) -> Iterator[Break]:
    """Yield the fields that another release reads, or that are misspelt. Raises `HarnessError` offline."""
    for one in (sent := sent_by(project)):
        declared = fields.declared_by(release, one.endpoint)
        if not declared or one.name in declared or one.value is None:
            continue
        is_sure, meant = one.is_sure, nearest(one.name, declared, fields.NEAR)
        if known := fields.elsewhere(release, one.endpoint, one.name):
            beside = (o for o in sent if o.file == one.file and o.name in declared)
            is_default = known.is_default(one.value)
            if is_default or any(one.is_form_of(o) or o.is_form_of(one) for o in beside):
                continue
            is_sure, why = is_sure and is_default is False, known.sentence
        elif meant:
            why = f"Did you mean `{meant}`?"
        else:
            continue
        message = f"The server accepts `{one.name}` for {one.endpoint}, and does not know it. {why}"
        found = Break(CODE, one.name, "", "", message, {"kind": CODE}, certain=is_sure)
        yield dataclasses.replace(found, file=one.file, line=one.line, lines=(one.line, one.line))
