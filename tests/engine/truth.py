"""What real vLLM does with a sample's real weights, held against what its author meant."""

import contextlib
import json

from vllm_compat.core.crash import Crash
from vllm_compat.runtime.environments.environment import inspect_interpreter
from vllm_compat.runtime.workers import Worker
from vllm_compat_worker import protocol

OPTIONS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 64, "max_num_seqs": 4}
OPTIONS["num_gpu_blocks_override"] = 128
SAMPLING = {"temperature": 0, "max_tokens": 1, "logprobs": 5, "detokenize": False}
# Wide enough for a sample that was rounded to float16 on the way.
TOLERANCE = 0.01


def worker_of(run):
    python = run.results["environments"][0]["python"]
    return contextlib.closing(Worker(inspect_interpreter(python), "cpu"))


def verdict_of(run, cell):
    """The cell's answer, in the terms of `code_for`."""
    if cell["status"] == "fail":
        return run.findings(cell, severity="error")[0]["code"]
    return None if cell["status"] == "pass" else cell["reason"]


def code_for(worker, folder, adapter=None, meant=None, tolerance=TOLERANCE):
    """The finding code that it deserves, or None if it answers rightly."""
    sample = meant or adapter or folder
    meant = json.loads(sample.with_name(f"{sample.name}.meant.json").read_text())
    options = {**OPTIONS, **({"enable_lora": True} if adapter else {})}
    with worker.job(300) as job:
        try:
            job.call(protocol.start_engine(folder, "", options))
            if adapter:
                job.call(protocol.attach_adapter(protocol.LLM, adapter))
            answers = job.call(protocol.generate(protocol.LLM, meant["prompts"], SAMPLING))
        except Crash:
            return "load.crash"
    for answer, right in zip(answers, meant["answers"], strict=True):
        for token, value in zip(answer["candidates"][0], answer["values"][0], strict=True):
            if not abs(value - right[token]) < tolerance:
                return "load.wrong-result"
    return None
