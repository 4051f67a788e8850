"""Turn a pasted bug report into a reproduction and a reply."""

import argparse
import functools
import os
from pathlib import Path

from vllm_compat.core.errors import NoVerdict
from vllm_compat.core.settings import DEFAULT_OUT, DEVICES, Settings
from . import options, running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("report", metavar="FILE|-|URL", help="a file, standard input, or a GitHub issue")
    add("--client", metavar="C", help="the client's real source, in place of a published release")
    add("--no-run", action="store_true", help="stop at what the sources show; install nothing")
    add("--out", metavar="DIR", default=DEFAULT_OUT, help="where results go (default: %(default)s)")
    add("--fresh", action="store_true", help="reuse no earlier verdict")
    add("--device", choices=DEVICES, default="auto")
    options.add_fix_arguments(parser)
    limit = "limit for each step"
    add("--timeout", type=options.positive, default=Settings.timeout, metavar="SECONDS", help=limit)


def execute(arguments: argparse.Namespace) -> int:
    from vllm_compat.inputs.clients import find_client
    from vllm_compat.report.content import printable
    from vllm_compat.run.output import Output
    from vllm_compat.triage import intake
    from vllm_compat.triage.case import Case
    from vllm_compat.triage.folder import REPLY_FILE, Folder
    from vllm_compat.triage.investigation import investigate, save
    from vllm_compat.triage.reading.report import Report

    report, client = Report(intake.fetch(arguments.report)), arguments.client
    if client:
        find_client(client, Path())
        # The matrix lies elsewhere, and its paths are relative to it.
        client = os.path.abspath(client) if os.path.exists(client) else client
    settings, folder = Settings.of(arguments), Folder(Path(arguments.out))
    output = Output(folder.path)
    judge = functools.partial(running.judge_cells, settings, output)
    case = Case(report, client, not arguments.no_run, settings, folder, output, judge, running.say)
    answer = investigate(case)
    results, reply = save(case, answer)
    print(f"{reply}Reply: {printable(str(folder.path / REPLY_FILE))}")
    if isinstance(case.trouble, NoVerdict):
        return 3
    return 0 if answer.verdict == "out-of-scope" else results.exit_status
