"""Copies of real models that load and answer, and are not served as their authors meant."""

import json
import shutil

from vllm_compat.inputs import hub

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SETTINGS, POOLING = "config_sentence_transformers.json", "1_Pooling/config.json"
PROMPT = {"prompts": {"query": "Find passages that answer: "}, "default_prompt_name": "query"}
SAMPLES = {}


def sample(source):
    def register(change):
        SAMPLES[change.__name__.replace("_", "-")] = source, change

    return register


def write(root, name, with_weights=False):
    source, change = SAMPLES[name]

    def copy(path, target):
        if not path.endswith(".safetensors"):
            shutil.copyfile(path, target)
        elif with_weights:
            (root / target).symlink_to(path)

    shutil.copytree(hub.find(source).folder(with_weights), root / name, copy_function=copy)
    change(root / name)
    for path in [] if with_weights else [*root.glob(f"{name}/*/*.safetensors")]:
        path.unlink()
    return root / name


def edit(path, without=(), **changes):
    values = {**json.loads(path.read_bytes()), **changes}
    path.write_text(json.dumps({key: v for key, v in values.items() if key not in without}))


def list_modules(folder, *steps, home="sentence_transformers.models"):
    paths = ["", *(f"{n}_{kind}" for n, kind in enumerate(steps, 1))]
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"{home}.{kind}"}
        for n, (path, kind) in enumerate(zip(paths, ("Transformer", *steps), strict=True))
    ]
    (folder / "modules.json").write_text(json.dumps(listed))


def add_dense(folder, width):
    folder.mkdir()
    sizes = {"in_features": 384, "out_features": width, "bias": True}
    activation = {"activation_function": "torch.nn.modules.activation.Tanh"}
    (folder / "config.json").write_text(json.dumps(sizes | activation))
    header, data = {}, b""
    for name, shape in (("linear.weight", [width, 384]), ("linear.bias", [width])):
        # Each is a bfloat16 near ±0.1.
        values = b"".join(
            bytes([n * n % 251, 0x3D + n**3 % 7 % 2 * 0x80]) for n in range(width * [*shape, 1][1])
        )
        offsets = [len(data), len(data := data + values)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


@sample(CHAT)
def chat_sound(folder):
    pass


@sample(CHAT)
def tokenizer_other_class(folder):
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")


@sample(CHAT)
def normalizer_dropped(folder):
    edit(folder / "tokenizer.json", normalizer={"type": "NFKC"})


@sample(CHAT)
def dropout_left_in(folder):
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    edit(folder / "tokenizer.json", model={**model, "dropout": 0.3})
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")


@sample(CHAT)
def truncation_left_in(folder):
    cut = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit(folder / "tokenizer.json", truncation=cut)


@sample(CHAT)
def bos_only_in_settings(folder):
    settings = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}
    edit(folder / "tokenizer_config.json", ("add_prefix_space", "chat_template"), **settings)


@sample(CHAT)
def added_token_lost(folder):
    (folder / "added_tokens.json").write_text('{"<tool>": 49152}')
    edit(folder / "config.json", vocab_size=49160)


@sample(CHAT)
def answers_capped(folder):
    edit(folder / "generation_config.json", max_new_tokens=4)


@sample(CHAT)
def settings_ignored(folder):
    edit(folder / "generation_config.json", stop_strings=["###"], suppress_tokens=[5])


@sample(CHAT)
def settings_honoured(folder):
    edit(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=20)


@sample(CHAT)
def settings_in_old_config(folder):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", no_repeat_ngram_size=2)


@sample(EMBEDDER)
def embedder_sound(folder):
    pass


@sample(EMBEDDER)
def embedder_default_prompt(folder):
    edit(folder / SETTINGS, **PROMPT)


@sample(EMBEDDER)
def embedder_dense(folder):
    add_dense(folder / "2_Dense", 128)
    list_modules(folder, "Pooling", "Dense", "Normalize")


@sample(EMBEDDER)
def embedder_saved_again(folder):
    """As sentence-transformers 5.4 and later save it."""
    homes = (
        "base.modules.transformer",
        "sentence_transformer.modules.pooling",
        "base.modules.normalize",
    )
    listed = json.loads((folder / "modules.json").read_bytes())
    for entry, home in zip(listed, homes, strict=True):
        entry["type"] = entry["type"].replace("models", home)
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / POOLING).write_text('{"embedding_dimension": 384, "pooling_mode": "mean"}')
    (folder / "sentence_bert_config.json").write_text('{"transformer_task": "feature-extraction"}')
    edit(folder / "tokenizer_config.json", model_max_length=256)


@sample(EMBEDDER)
def embedder_shortened(folder):
    edit(folder / SETTINGS, truncate_dim=128)


@sample(EMBEDDER)
def embedder_lower_cased(folder):
    normalizer = json.loads((folder / "tokenizer.json").read_bytes())["normalizer"]
    edit(folder / "tokenizer.json", normalizer={**normalizer, "lowercase": False})
    edit(folder / "tokenizer_config.json", do_lower_case=False)
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')


@sample(EMBEDDER)
def embedder_reading_further(folder):
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 128}')


@sample(EMBEDDER)
def pooling_folder_lost(folder):
    shutil.rmtree(folder / "1_Pooling")


@sample(EMBEDDER)
def max_pooling(folder):
    edit(folder / POOLING, pooling_mode_mean_tokens=False, pooling_mode_max_tokens=True)


@sample(EMBEDDER)
def two_poolings(folder):
    edit(folder / POOLING, pooling_mode_cls_token=True)


@sample(EMBEDDER)
def prompt_not_pooled(folder):
    edit(folder / SETTINGS, **PROMPT)
    edit(folder / POOLING, include_prompt=False)


@sample(EMBEDDER)
def normalized_before_dense(folder):
    add_dense(folder / "3_Dense", 64)
    list_modules(folder, "Pooling", "Normalize", "Dense")


@sample(RERANKER)
def reranker_sound(folder):
    pass


@sample(RERANKER)
def reranker_saved_again(folder):
    edit(folder / "config.json", ["sbert_ce_default_activation_function"])
    list_modules(folder)
    task = {"transformer_task": "sequence-classification", "module_output_name": "scores"}
    task["modality_config"] = {"text": {"method": "forward", "method_output_name": "logits"}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(task))
    saved = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    (folder / SETTINGS).write_text(json.dumps(saved))


@sample(RERANKER)
def regression_with_sigmoid(folder):
    activation = {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}
    edit(folder / "config.json", problem_type="regression", **activation)
