"""Reproductions that run a client: through its driver, or as the user's own script."""

import itertools

from vllm_compat.checks.script import Name, Script, indent, literal, pins_of
from vllm_compat.inputs.runnable_clients import MODEL_VARIABLE
from ..engine.client_run import OPTIONS_VARIABLE, ClientRun
from ..engine.portable import portable
from . import engine_scripts


def for_run(run: ClientRun, comparison: tuple[list[str], float] | None = None) -> Script:
    """A script that runs the client. `comparison` has the pooling modes and the tolerance, if any."""
    script = engine_scripts.with_model(run.trial, own_tokenizer=True)
    setup, script.body = script.body, ""
    script.pins, script.starts_vllm = pins_of(run.environment), True
    options = portable(run.options, run.trial.subject.model, run.trial.gpu)
    variables, model = dict(run.variables), dict(run.model)
    if changed := {name: value for name, value in options.items() if isinstance(value, Name)}:
        flags = {f"--{name.replace('_', '-')}": value for name, value in changed.items()}
        before = ["", *model["flags"]]
        model["flags"] = [
            Name(f"str({flags[flag]})") if flag in flags else word
            for flag, word in itertools.pairwise(before)
        ]
        if OPTIONS_VARIABLE in variables:
            variables[OPTIONS_VARIABLE] = Name(f"json.dumps({literal(options)})")
    script.add(f"os.environ.update({literal(variables)})", "end_when_the_engine_dies()")
    driver, path = run.runnable.driver, run.runnable.path
    if driver:
        script.copies["client_driver.py"] = driver.file
        if path:
            script.add(
                "sys.dont_write_bytecode = True", f"sys.path.insert(0, {str(path.parent)!r})"
            )
        lines = [
            "from client_driver import drive",
            f"answers = drive(str(folder), {literal(model)},\n    {literal(options)})",
        ]
    else:
        lines = [
            f"os.environ[{MODEL_VARIABLE!r}] = str(folder)",
            f"runpy.run_path({str(path)!r}, run_name='__main__')",
        ]
    if comparison:
        lines += engine_scripts.comparing_answers(script, run.trial, *comparison)
    main = setup + "with ending_every_process():\n" + indent("\n".join(lines))
    # The engine's other processes import this file too.
    return script.add('if __name__ == "__main__":', indent(main))
