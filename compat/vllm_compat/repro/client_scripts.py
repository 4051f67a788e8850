"""Reproductions that run a client: its driver, word for word, or the user's script."""

from __future__ import annotations

import ast
import textwrap

from ..clients.installing import MODEL_VARIABLE
from ..clients.running import Drive
from . import engine_scripts
from .script import Script, literal, worker_function

END_WITH_EVERY_PROCESS = """\
except Exception as error:
    traceback.print_exc()
    while error.__cause__:
        error = error.__cause__
        print(*traceback.format_exception_only(type(error), error), file=sys.stderr)
    stop_all(1)
sys.stdout.flush()
stop_all(0)
"""


def for_drive(driven: Drive) -> Script:
    return _script(driven, _call(driven))


def for_values(driven: Drive, modes: list[str], allowed: float) -> Script:
    return _script(
        driven, _call(driven) + engine_scripts.check_answers(driven.trial, modes, allowed)
    )


def _call(driven: Drive) -> str:
    if driven.live.driver is None:
        return (
            f"os.environ[{MODEL_VARIABLE!r}] = str(folder)\n"
            f"runpy.run_path({str(driven.live.path)!r}, run_name='__main__')\n"
        )
    return (
        f"answers = drive(str(folder), {literal(driven.model)},\n    {literal(driven.options)})\n"
    )


def _script(driven: Drive, code: str) -> Script:
    live = driven.live
    setup, copies = engine_scripts.model_setup(driven.trial, own_tokenizer=True)
    start = f"os.environ.update({literal(driven.variables)})\nend_when_the_engine_dies()\n"
    if live.driver and live.path:
        start += f"sys.dont_write_bytecode = True\nsys.path.insert(0, {str(live.path.parent)!r})\n"
    # The engine's other processes import this file too. Its threads would never let this one end.
    guarded = f"try:\n{textwrap.indent(code, '    ')}{END_WITH_EVERY_PROCESS}"
    main = 'if __name__ == "__main__":\n' + textwrap.indent(setup + guarded, "    ")
    script = Script.in_environment(
        driven.environment,
        *engine_scripts.helpers_for(setup + code),
        worker_function("watchdog", "stop_all"),
        worker_function("watchdog", "end_when_the_engine_dies"),
        _definitions(live.driver.source) if live.driver else "",
        start,
        main,
    )
    script.copies, script.starts_vllm = copies, True
    return script


def _definitions(source: str) -> str:
    """A `__future__` import cannot stand in the middle of a script."""
    skipped = [
        node.end_lineno or 0
        for node in ast.parse(source).body
        if isinstance(node, ast.ImportFrom) and node.module == "__future__"
    ]
    return "\n".join(source.splitlines()[max(skipped, default=0) :]).strip() + "\n"
