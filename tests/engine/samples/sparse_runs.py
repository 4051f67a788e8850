"""Run miniatures with sparse attention beside transformers, and print each one's largest gap.

The arguments are the worker's folder, a folder to work in, and the cases as JSON.
"""

import functools
import json
import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, sys.argv[1])
import vllm_compat_worker.prepare  # noqa: F401

# isort: split
import vllm.v1.worker.cpu_worker  # noqa: F401  Once, for all the engines.

from vllm_compat_worker.comparing import generation_gap
from vllm_compat_worker.probes import engine, miniature, reference
from vllm_compat_worker.standins.sparse import blocks, indexer
from vllm_compat_worker.weights.published_names import use_published_names

OPTIONS = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True}
OPTIONS |= {"max_model_len": 320, "max_num_seqs": 3, "num_gpu_blocks_override": 256}
SAMPLING = {"temperature": 0, "max_tokens": 4, "logprobs": 5, "ignore_eos": True}


def apart(function, *arguments):
    """Engines share state, so each step has a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def build(folder, case):
    config = miniature.default_config(case["architecture"], case.get("config", {}))
    config = miniature.write_config(folder, config, "tiny", False, False)["config"]
    model_class = miniature.find_class(config, False)
    miniature.add_weights(folder, model_class, False, False)
    use_published_names(folder)
    return model_class


def generate(folder, case, prompts):
    if case.get("pick_worst"):
        pick, pick_blocks = indexer.pick, blocks.minimax_m3_index_topk
        indexer.pick = lambda scores, out: pick(-scores, out)
        blocks.minimax_m3_index_topk = functools.wraps(pick_blocks)(
            lambda size, scores, *rest, **named: pick_blocks(size, -scores, *rest, **named)
        )
    llm = engine.start_engine(folder, case["architecture"], OPTIONS | case.get("options", {}))
    return engine.generate(llm, prompts, SAMPLING)


def expect(folder, model_class, prompts, answers):
    terms = {"dtype": "float32", "trust": False, "untied": False, "adapter": None}
    terms |= {"folder": folder, "model_class": model_class}
    assert reference.loading_report(terms) == {"missing": [], "unexpected": []}
    return reference.log_probabilities(terms, prompts, answers)


def gap(folder, case):
    folder.mkdir()
    choices = random.Random(0).choices
    prompts = [choices(range(110, 250), k=length) for length in case.get("lengths", (5, 14, 37))]
    model_class = apart(build, folder, case)
    answers = apart(generate, folder, case, prompts)
    return generation_gap(answers, apart(expect, folder, model_class, prompts, answers))


if __name__ == "__main__":
    cases = json.loads(sys.argv[3])
    print(json.dumps({name: gap(Path(sys.argv[2], name), case) for name, case in cases.items()}))
