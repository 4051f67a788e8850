"""Time each further load cell against a fresh Python process that does the same work.

python benchmarks/engines.py --vllm 0.8.5 --vllm latest
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measuring import measured

from vllm_compat.checks.model.engine.options import SAMPLING
from vllm_compat.checks.model.engine.trial import Trial, trial_of
from vllm_compat.core import cache
from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import plan
from vllm_compat.run.session import Session
from vllm_compat.runtime import workers
from vllm_compat.runtime.index import selection

FIRST = "MistralForCausalLM"
FURTHER = ("Qwen2ForCausalLM", "Qwen3ForCausalLM", "Gemma2ForCausalLM", "MixtralForCausalLM")
# It is handed the config, and has the stand-ins, their in-process registry and warm bytecode.
FRESH_PROCESS = """
import json, sys
from vllm_compat_worker.releases.abandoned import supply_empty_modules
from vllm_compat_worker.standins.install import install
supply_empty_modules()
install()
from vllm_compat_worker import engine, miniature, reference
folder, architecture, config, options, prompts, sampling = json.loads(sys.argv[1])
miniature.generate_tokenizer(folder, True)
miniature.write_config(folder, config, "full", False, False)
miniature.add_weights(folder, architecture, False)
engine.start(folder, architecture, options)
answers = engine.generate(prompts, sampling)
reference.load(folder, architecture, "float32", False)
for prompt, answer in zip(prompts, answers):
    reference.log_probabilities(prompt, answer["tokens"], answer["candidates"])
open(folder + "/finished", "w")
"""


def processor_seconds() -> float:
    """Of this process, its workers, and the children that they have waited for."""
    ours = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (ours, *ours.children(recursive=True)))


def in_fresh_process(trial: Trial) -> tuple[float, float]:
    subject = trial.subject
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, cache.worker_folder().name).symlink_to(cache.worker_folder())
        work = [subject.model.architecture, subject.config, trial.options, trial.prompts, SAMPLING]
        python = trial.worker.environment.python
        command = [python, "-E", "-c", FRESH_PROCESS, json.dumps([folder, *work])]
        wall, processor, _ = measured(command, Path(folder))
        if not Path(folder, "finished").exists():
            sys.exit(f"The fresh process failed on {subject.model.architecture}.")
    return wall, processor


def compare(release: str) -> None:
    settings = Settings(device="cpu", fresh=True)
    models = [f"arch:{name}" for name in (FIRST, *FURTHER)]
    first, *further = plan([], {"vllm": release, "models": models, "checks": "load"}, settings)
    rows = []
    with contextlib.closing(Session(settings, print)) as session:
        session.judge(first)
        for cell in further:
            wall, processor = time.monotonic(), processor_seconds()
            if (result := session.judge(cell).result).status != "pass":
                sys.exit(f"{cell.id}: {result.reason}")
            forked = time.monotonic() - wall, processor_seconds() - processor
            trial = trial_of(session.context.workspace(cell.environment), cell.model)
            rows.append((*forked, *in_fresh_process(trial)))
    wall, processor, fresh_wall, fresh_processor = (
        sum(column) / len(rows) for column in zip(*rows, strict=True)
    )
    print(
        f"| {release} | {fresh_wall:.1f} s ({fresh_processor:.1f} s) | {wall:.2f} s ({processor:.2f} s) "
        f"| {fresh_wall / wall:.1f} ({fresh_processor / processor:.1f}) |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", action="append", required=True)
    releases = selection.select("vllm", parser.parse_args().vllm)
    os.environ.update(workers.SETTINGS, **workers.SINGLE_THREADED)
    print("| vLLM | a fresh process | each further cell | times faster |\n|---|---|---|---|")
    for release in releases:
        compare(release)


if __name__ == "__main__":
    main()
