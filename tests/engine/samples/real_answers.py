"""Print what each model answers with its real weights, with nothing of the checks in between.

Usage: real_answers.py vllm|library CASES, where CASES is JSON: for each name, a folder, engine
options and what a fix adds to the request. `library` is tokenizers or sentence-transformers.
"""

import json
import multiprocessing
import sys
from pathlib import Path

TEXT, PAIR = "The ﬁrst OWL, trained by Hugging Face, ate 12 mice", ["Who hunts?", "Owls do."]


def kind_of(folder):
    architecture = json.loads(Path(folder, "config.json").read_bytes())["architectures"][0]
    return {"LlamaForCausalLM": "chat", "BertModel": "embed"}.get(architecture, "score")


def from_vllm(folder, options, request):
    small = {"dtype": "float32", "enforce_eager": True, "max_model_len": 64, "max_num_seqs": 2}
    llm = vllm.LLM(folder, **{**small, "num_gpu_blocks_override": 64, **options})
    if kind_of(folder) == "score":
        return [llm.score(*PAIR)[0].outputs.score]
    if kind_of(folder) == "embed":
        params = vllm.PoolingParams(dimensions=request.get("dimensions"))
        text = request.get("input", "<your text>").replace("<your text>", TEXT)
        return llm.embed(text, pooling_params=params)[0].outputs.embedding
    return llm.generate(TEXT, vllm.SamplingParams(max_tokens=1))[0].prompt_token_ids


def from_library(folder, options, request):
    if kind_of(folder) == "score":
        return library.CrossEncoder(folder, device="cpu").predict([PAIR]).tolist()
    if kind_of(folder) == "embed":
        return library.SentenceTransformer(folder, device="cpu").encode(TEXT).tolist()
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.model.dropout = None
    tokenizer.no_truncation()
    settings = json.loads(Path(folder, "tokenizer_config.json").read_bytes())
    bos = [tokenizer.token_to_id(settings["bos_token"])] if settings.get("add_bos_token") else []
    return bos + tokenizer.encode(TEXT).ids


def answer(case):
    try:
        return (from_vllm if sys.argv[1] == "vllm" else from_library)(*case)
    except Exception as error:
        return repr(error)


if sys.argv[1] == "vllm":
    import vllm_compat_worker.prepare  # noqa: F401, I001
    import vllm
    from vllm_compat_worker.releases.preloading import preload

    preload("cpu")
else:
    import sentence_transformers as library
    import tokenizers

cases = json.loads(sys.argv[2])
# Each engine needs a process of its own.
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print("\n" + json.dumps(dict(zip(cases, pool.map(answer, cases.values(), 1)))))  # noqa: B905
