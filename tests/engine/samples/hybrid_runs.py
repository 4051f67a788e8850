"""Run miniatures with chunked prefill, and print each one's distance from transformers.

Each is run again with an error planted in the stand-ins: they forget states, and windows.
"""

import json
import os
import random
import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])
import vllm_compat_worker.prepare  # noqa: F401
from vllm_compat_worker.comparing import generation_gap
from vllm_compat_worker.probes import engine, miniature, reference
from vllm_compat_worker.standins import attention, delta_rule, state_space

# Chunks of one prompt then share their steps with the decoding of others.
OPTIONS = {"enable_chunked_prefill": True, "max_num_batched_tokens": 16, "max_num_seqs": 3}
OPTIONS |= {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True}
OPTIONS |= {"max_model_len": 64, "num_gpu_blocks_override": 128, "enable_prefix_caching": False}
SAMPLING = {"temperature": 0, "max_tokens": 4, "logprobs": 5, "ignore_eos": True}
PROMPTS = [random.Random(n).choices(range(110, 250), k=n) for n in (5, 14, 37)]


def plant_errors():
    scan, rule, attend = state_space.scan, delta_rule.delta_rule, attention.attend
    state_space.scan = lambda state, *rest: scan(state * 0, *rest)
    delta_rule.delta_rule = lambda state, *rest: rule(state * 0, *rest)
    attention.attend = lambda *args, **options: attend(*args, **{**options, "window": 0})


def gaps(folder, architecture, overrides):
    config = miniature.default_config(architecture, overrides)
    miniature.write_config(folder, config, "tiny", False, False)
    miniature.add_weights(folder, architecture, False, False)
    llm = engine.start_engine(folder, architecture, OPTIONS)
    terms = {"folder": folder, "model_class": architecture, "dtype": "float32"}
    terms |= {"trust": False, "untied": False, "adapter": None}
    for _ in range(2):
        answers = engine.generate(llm, PROMPTS, {**SAMPLING, "detokenize": False})
        yield generation_gap(answers, reference.log_probabilities(terms, PROMPTS, answers))
        plant_errors()


for name, overrides in json.loads(sys.argv[3]).items():
    folder = Path(sys.argv[2], name)
    folder.mkdir()
    if not (child := os.fork()):  # Engines share state.
        found = list(gaps(folder, f"{name}ForCausalLM", overrides))
        (folder / "gaps.json").write_text(json.dumps(found))
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, name
