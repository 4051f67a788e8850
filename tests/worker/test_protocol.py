import ast
from pathlib import Path

import pytest

from vllm_compat.core import cache
from vllm_compat_worker import protocol


def functions(path, decorator):
    return {
        node.name: [argument.arg for argument in node.args.args]
        for node in ast.parse(path.read_text()).body
        if any(ast.unparse(d).startswith(decorator) for d in getattr(node, "decorator_list", ()))
    }


def test_every_declaration_names_a_function_with_the_same_arguments():
    folder = cache.worker_folder()
    declared = functions(folder / "protocol.py", "probe(")
    assert len(declared) > 30
    for name, arguments in declared.items():
        call = getattr(protocol, name)(*arguments)
        assert functions(folder / f"probes/{call.module}.py", "implements(")[name] == arguments


def test_a_call_with_a_wrong_argument_fails_on_the_host():
    with pytest.raises(TypeError):
        protocol.generate(protocol.LLM, prompt=[1])


def test_paths_and_kept_objects_cross_the_wire():
    call = protocol.attach_adapter(protocol.LLM, Path("a b/é"))
    assert protocol.Call(**protocol.decode(protocol.encode({"call": call}))["call"]) == call
