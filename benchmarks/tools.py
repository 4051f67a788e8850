"""Find the parsers for trl's templates, and hold the verdicts against a real `vllm serve`.

python benchmarks/tools.py speed
python benchmarks/tools.py table RESULTS [TEMPLATE ...]    writes RESULTS/results.json
python benchmarks/tools.py confirm RESULTS
python benchmarks/tools.py page RESULTS > docs/parsers.md
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from serving import DoesNotStart, run_in, serve, unpack_templates

import vllm_compat.api
from vllm_compat.checks.context import Context
from vllm_compat.checks.tools.faults import ONE, WHOLE
from vllm_compat.checks.tools.search import Search
from vllm_compat.checks.tools.server import Parsers, Server
from vllm_compat.checks.tools.subject import Subject
from vllm_compat.checks.tools.trial import Trial
from vllm_compat.core.results import CellResult, Results
from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import plan

PASSES = 10
PAIRS = {
    "qwen2_5": "hermes",
    "llama3_1": "llama3_json",
    "qwen3_coder": "qwen3_coder",
    "qwen3": "hermes",
    "glm4moe": "glm45",
    "deepseekv3": "deepseek_v3",
    "olmo3_instruct": "olmo3",
    "qwen3_vl": "hermes",
}
FORCING = ["--enable-trace-replay", "--worker-extension-cls=forced_tokens.Extension"]
PAGE = """\
# Which parsers fit trl's templates

The chat templates of [trl](https://github.com/huggingface/trl) 1.20.0 on vLLM {vllm}, each with a
generated tokenizer: {counts}. The first parser in a list is the one that `auto` chooses.
[tools.md](tools.md#how-far-it-is-confirmed) has the method. `benchmarks/tools.py` writes this page.
"""


def trial_of(context: Context, template: str, parsers: Parsers) -> Trial:
    (cell,) = plan(
        [], {"templates": template, "tool_parsers": "auto", "checks": "tools"}, Settings()
    )
    return Search(Subject(cell, Server.of(context.workspace(cell.environment)))).best(parsers)


def real_server(trial: Trial) -> contextlib.AbstractContextManager[str]:
    server, folder = trial.subject.server, trial.tokenizer.folder
    (folder / "real.jinja").write_text(trial.setup.template)
    flags = [*server.flags(trial.parsers), f"--chat-template={folder / 'real.jinja'}", *FORCING]
    return serve(server.worker.environment.python, folder, [*flags, "--served-model-name=model"])


def speed(context: Context, folder: Path) -> None:
    groups = (
        f'[[group]]\ntemplates = "{name}.jinja"\ntool_parsers = "{parser}"\n'
        for name, parser in PAIRS.items()
    )
    (folder / "pairs.toml").write_text('checks = "tools"\n' + "".join(groups))
    results = vllm_compat.api.run(folder / "pairs.toml", fresh=True, out=folder / "out")
    first, *later = (cell.seconds for cell in results.cells)
    trial = trial_of(context, str(folder / "qwen2_5.jinja"), Parsers("hermes"))
    starts = []
    for _ in range(3):
        began = time.monotonic()
        with real_server(trial):
            starts.append(time.monotonic() - began)
    start, pair = statistics.median(starts), statistics.mean(later)
    print(
        f"first pair {first:.1f} s; then {pair:.2f} s each ({later}); a fresh server {start:.1f} s"
    )
    print(f"a further pair is {start / pair:.0f} times faster than a fresh server's start")


def disagreements(trial: Trial) -> tuple[int, list[str]]:
    """Send again all that the trial sent whole or token by token."""
    _ = trial.fixed_faults
    sent = [(*json.loads(key), reply) for key, reply in trial.sent.items()]
    sent = [own for own in sent if own[2] in (WHOLE, ONE) and _text(own[1], own[3])]
    exchanges = [
        (request, _text(written, reply), chunk == ONE) for request, written, chunk, reply in sent
    ]
    try:
        with real_server(trial) as url:
            python, folder = trial.subject.server.worker.environment.python, trial.tokenizer.folder
            code = "import forced_tokens; forced_tokens.main()"
            real = json.loads(run_in(python, code, url, str(folder), json.dumps(exchanges)))
    except DoesNotStart as log:
        crash = trial.error and trial.error.crash
        return 1, [] if crash and crash.summary in str(log) else [str(log)[-3000:]]
    pairs = zip(
        exchanges, map(_essence, (own[3] for own in sent)), map(_essence, real), strict=True
    )
    return len(real), [f"{own[1:]}: {a} in place of {b}" for own, a, b in pairs if a != b]


def _text(written: Any, reply: Any) -> str | None:
    return (reply if isinstance(reply, dict) else written)["text"]


def _essence(reply: Any) -> Any:
    if not isinstance(reply, dict):
        return str(reply)
    calls = [(call["function"], bool(call["id"])) for call in reply["calls"]]
    return [calls, *(reply[key] for key in ("content", "reasoning", "finish_reason", "error"))]


def confirm(context: Context, results: Results) -> None:
    passes = {repr(c.details["parsers"]): c for c in results.cells if c.status == "pass"}
    chosen = random.Random(0).sample(list(passes.values()), min(PASSES, len(passes)))
    totals: collections.Counter[str] = collections.Counter()
    for cell in [cell for cell in results.cells if cell.status == "fail"] + chosen:
        if cell.status == "pass":
            parsers = Parsers(**{kind: own[0] for kind, own in cell.details["parsers"].items()})
        else:
            parsers = Parsers(**results.findings[cell.findings[0]].details["parsers"])
        count, wrong = disagreements(trial_of(context, str(cell.template), parsers))
        print(f"{_name(cell)}, {parsers}: {cell.status}, {count - len(wrong)} of {count} agree")
        print(*wrong, sep="\n", end="\n" * bool(wrong), flush=True)
        totals.update({cell.status: 1, "replies": count, "disagreements": len(wrong)})
    print(dict(totals))


def page(results: Results) -> None:
    counts = collections.Counter(cell.status for cell in results.cells)
    said = ", ".join(f"{count} `{status}`" for status, count in counts.most_common())
    print(PAGE.format(vllm=results.releases[0], counts=said))
    rows = collections.defaultdict(list)
    for cell in results.cells:
        found = cell.details.get("parsers", {})
        lists = (", ".join(found.get(kind, [])) for kind in ("tool", "reasoning"))
        reason = cell.reason.partition(" (")[0].rstrip(".") + "." if cell.status != "pass" else ""
        rows[(cell.status, *lists, reason.replace("|", r"\|"))].append(_name(cell))
    print("| Templates | Status | Tool parsers | Reasoning parsers | Why it is no `pass` |")
    print("| --- " * 5 + "|")
    for row, names in rows.items():
        print(f"| {' | '.join([', '.join(names), *row])} |")


def _name(cell: CellResult) -> str:
    return Path(str(cell.template)).stem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("speed", "table", "confirm", "page"))
    parser.add_argument("results", type=Path, nargs="?")
    parser.add_argument("templates", nargs="*")
    given = parser.parse_args()
    with contextlib.closing(Context(Settings(), "cpu", print)) as context:
        if given.task == "speed":
            with tempfile.TemporaryDirectory() as scratch:
                unpack_templates(Path(scratch))
                speed(context, Path(scratch))
        elif given.task == "table":
            (folder := given.results.resolve() / "templates").mkdir(parents=True, exist_ok=True)
            everything = unpack_templates(folder)
            files = [str(folder / name) for name in given.templates or everything]
            both = {"tool_parsers": "auto", "reasoning_parsers": "auto", "checks": "tools"}
            vllm_compat.api.run(templates=files, **both, out=given.results, progress=print)
        elif given.task == "confirm":
            confirm(context, vllm_compat.api.read_results(given.results))
        else:
            page(vllm_compat.api.read_results(given.results))


if __name__ == "__main__":
    main()
