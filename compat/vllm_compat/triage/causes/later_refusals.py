"""A type of model with options that the reported release runs, and that later ones refuse."""

import functools
import re
from collections.abc import Iterator

from vllm_compat.checks.serve.rewriting import literal
from .. import conditions, message_advice, model_types, source_messages, source_search, sources
from ..answer import Fault
from ..case import Case
from ..message_origins import Origin
from ..sentences import Text, sentence

CONFIG_FILES = ("vllm/config/model.py", "vllm/config/__init__.py", "vllm/config.py")


def faults(case: Case, release: str | None) -> Iterator[Fault]:
    report, newest = case.report, sources.current("vllm")[-1]
    options = {name: literal(text) for name, text in report.options.items() if text}
    options |= {"dtype": "float16"} if options.get("dtype") == "half" else {}
    families = (re.sub("For[A-Z].*", "", name) for name in report.architectures)
    types = filter(None, map(model_types.type_in, (*report.model_types, *families, *report.models)))
    if not (options and (kind := next(types, None))):
        return
    look = functools.partial(_refusal, kind, options)
    if not (origin := next(filter(None, (look(newest, path) for path in CONFIG_FILES)), None)):
        return
    having = source_search.trace("vllm", CONFIG_FILES, look)
    if release not in having.found:
        case.account.note("inferred", f"The model's type is {kind}.")
        message = message_advice.wording(origin).rstrip(".")
        cause = sentence("refused-later", first=having.first_after(release), message=message)
        change = sum(message_advice.of(origin, newest), Text())
        symptoms = "garbage", "differs", "never-stops"
        yield Fault("load.wrong-result", kind, cause, change, symptoms, layer="server")


def _refusal(kind: str, options: dict[str, object], release: str, path: str) -> Origin | None:
    """Return the file's message whose conditions the model type and the options meet together."""
    source = sources.text("vllm", release, path)
    if not re.search(rf'(?m)^    "{kind}"[:,]', source):  # No table has it.
        return None
    tables = conditions.constants(source)
    facts = {**tables, **options, "model_type": kind}
    for one in source_messages.in_file("vllm", release, path):
        names = set(re.findall(r"\w+", " ".join(one.conditions)))
        is_about_both = "model_type" in names and names & options.keys() and not one.is_warning
        if is_about_both and all(conditions.holds(part, facts) for part in one.conditions):
            # A placeholder that is no option has the table's entry for the type.
            entries = (
                tables[n].get(kind) for n in names & tables.keys() if type(tables[n]) is dict
            )
            entry = next(entries, "")
            values = {code: str(facts.get(code, entry)) for code in one.fields}
            return Origin("vllm", release, path, one, values, 0)
    return None
