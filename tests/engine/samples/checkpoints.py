"""Write checkpoints as training, merging, exporting and copying leave them: checkpoints.py FOLDER"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from writing import SIZES, Sample, write_tokenizer

OUT = Path(sys.argv[1])
DOWN, KEYS = "model.layers.2.mlp.down_proj.weight", "model.layers.2.self_attn.k_proj.weight"
HEAD, EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"
SLOW_ROPE = {"rope_type": "default", "rope_theta": 1e6}
STRETCHED_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}


def case(family="Qwen2", is_old=True, **settings):
    def write(change):
        sample = Sample(OUT / change.__name__.replace("_", "-"), family, **settings)
        if is_old:
            sample.spell_as_transformers_4()
        change(sample)
        sample.finish()

    return write


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


# Sound, however odd.


@case(rope_parameters=SLOW_ROPE)
def sound(s):
    pass


@case(tie_word_embeddings=True)
def sound_tied(s):
    pass


@case("Llama", is_old=False)
def sound_new_spelling(s):
    pass


@case(tie_word_embeddings=True)
def sound_tied_with_a_copy_of_the_head(s):
    s.tensors[HEAD] = s.tensors[EMBEDDINGS].float()


@case()
def sound_pickled_shards(s):
    s.write_shards(suffix="bin")


@case()
def sound_shards_without_index(s):
    s.write_shards(index=False)


@case()
def sound_leftover_beside_an_index(s):
    s.write_shards()
    s.write("model-before-merge.safetensors", {DOWN: torch.full((3, 3), torch.nan)})


@case("Llama")
def sound_with_rotary_tables(s):
    s.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)


@case()
def sound_with_mixed_types(s):
    s.tensors = {n: t.float() if t.ndim == 1 else t.half() for n, t in s.tensors.items()}


@case()
def sound_with_trainer_state(s):
    s.write("pytorch_model.bin")
    s.write("training_args.bin", {"folder": Path("out")})
    s.write("optimizer.pt", {"state": {0: {"exp_avg": torch.ones(4)}}})


@case()
def sound_with_a_layer_that_adds_nothing(s):
    s.tensors[DOWN].zero_()
    s.model.get_parameter(DOWN).data.zero_()


@case()
def sound_with_a_pad_token_past_the_table(s):
    s.added_tokens, s.pad_token = ["<pad>"], "<pad>"


@case(vocab_size=384)
def sound_with_spare_rows(s):
    pass


# Training.


@case()
def nan_weights(s):
    s.tensors[DOWN] *= torch.nan


@case()
def overflowed_in_float16(s):
    s.tensors = {name: tensor.half() for name, tensor in s.tensors.items()}
    s.tensors[KEYS][40, 77] = torch.inf


@case(vocab_size=328)
def resized_embeddings(s):
    s.config["vocab_size"] = SIZES["vocab_size"]


@case(vocab_size=328)
def tokens_added_without_resizing(s):
    s.added_tokens = ["<tool>"]
    s.prompts.append([5, SIZES["vocab_size"]])
    s.config["vocab_size"] = SIZES["vocab_size"]
    s.tensors.update({n: s.tensors[n][: SIZES["vocab_size"]] for n in (HEAD, EMBEDDINGS)})


@case()
def tied_flag_on_trained_head(s):
    s.config["tie_word_embeddings"] = True


@case()
def compile_prefix(s):
    s.rename("^", "_orig_mod.")


@case()
def data_parallel_prefix_in_a_pickle(s):
    s.rename("^", "module.")
    s.write("pytorch_model.bin")


@case()
def activation_checkpointing_names(s):
    s.rename(".mlp.", "._checkpoint_wrapped_module.mlp.")


@case()
def value_head(s):
    s.tensors.update(
        {"v_head.summary.weight": torch.ones(1, 128), "v_head.summary.bias": torch.ones(1)}
    )


@case()
def zero3_never_gathered(s):
    s.tensors = {n: t if t.ndim == 1 else t.new_empty(0) for n, t in s.tensors.items()}


@case()
def whole_training_state_in_a_pickle(s):
    s.write("pytorch_model.bin", {"state_dict": s.tensors, "epoch": 3})


@case(vocab_size=328)
def compiled_and_resized(s):
    s.rename("^", "_orig_mod.")
    s.config["vocab_size"] = SIZES["vocab_size"]


# Merging.


@case()
def peft_names(s):
    s.rename("q_proj.", "q_proj.base_layer.")


@case()
def lora_never_merged(s):
    first, second = torch.randn(4, 192) / 14, torch.randn(128, 4) / 4
    s.model.get_parameter(DOWN).data += 2 * second @ first
    s.tensors = {name: tensor.float() for name, tensor in s.tensors.items()}
    s.rename(DOWN, DOWN.replace("weight", "base_layer.weight"))
    s.tensors[DOWN.replace("weight", "lora_A.default.weight")] = first
    s.tensors[DOWN.replace("weight", "lora_B.default.weight")] = second
    s.rename("^", "base_model.model.")
    s.write_json("adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 8})


@case()
def adapter_left_beside_the_merge(s):
    s.write()
    lora = {"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(4, 128)}
    s.write("adapter_model.safetensors", lora)


@case(num_hidden_layers=4)
def more_layers_than_the_config(s):
    s.config["num_hidden_layers"] = 3
    del s.model.model.layers[3]


@case()
def tensor_of_a_further_layer(s):
    s.tensors[DOWN.replace(".2.", ".3.")] = s.tensors[DOWN]


@case("Qwen3")
def config_of_another_family(s):
    s.config.update(architectures=["LlamaForCausalLM"], model_type="llama")


# Exporting.


@case(is_old=False, rope_parameters=SLOW_ROPE)
def new_spelling_rope(s):
    pass


@case("Llama", is_old=False, rope_parameters=STRETCHED_ROPE)
def new_spelling_rope_scaling(s):
    pass


@case()
def wrong_kv_heads(s):
    s.config["num_key_value_heads"] = 2


@case()
def config_with_a_narrower_network(s):
    s.config["intermediate_size"] = 128


@case("Llama", attention_bias=True)
def config_without_the_biases(s):
    s.config["attention_bias"] = False


@case()
def last_layer_missing(s):
    s.drop(".layers.2.")


@case()
def one_of_three_projections_missing(s):
    s.drop(KEYS)


@case()
def head_missing(s):
    s.drop(HEAD)


@case(tie_word_embeddings=True)
def tied_and_saved_as_the_head(s):
    s.rename(EMBEDDINGS, HEAD)


@case(tie_word_embeddings=True)
def saved_from_the_inner_model(s):
    s.rename("^model.", "")


@case()
def transposed_tensor(s):
    s.tensors[DOWN] = s.tensors[DOWN].T


@case()
def quantization_config_lost(s):
    s.tensors[DOWN.replace("weight", "weight_scale")] = torch.tensor([0.004])
    s.tensors[DOWN] = (s.tensors[DOWN] / 0.004).to(torch.int8)


@case()
def integers_without_scales(s):
    s.tensors[DOWN] = (s.tensors[DOWN] / 0.004).to(torch.int8)


# Copying.


@case()
def cut_off_download(s):
    cut(s.write(), -1000)


@case()
def cut_off_pickle(s):
    cut(s.write("pytorch_model.bin"), -1000)


@case()
def git_lfs_pointer(s):
    s.write().write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")


@case()
def shard_missing(s):
    s.write_shards()[1].unlink()


@case()
def shard_missing_without_index(s):
    s.write_shards(index=False)[1].unlink()


@case()
def stale_index(s):
    for shard in s.write_shards():
        shard.unlink()
    s.write()


@case()
def index_that_lost_a_shard(s):
    last = s.write_shards()[-1].name
    index = json.loads((s.folder / "model.safetensors.index.json").read_text())
    index["weight_map"] = {name: file for name, file in index["weight_map"].items() if file != last}
    s.write_json("model.safetensors.index.json", index)


@case()
def weights_a_level_down(s):
    (s.folder / "checkpoint-500").mkdir()
    s.write("checkpoint-500/model.safetensors")


def write_70b(name, narrow):
    """Its one file is sparse: only the header takes disk."""
    folder = OUT / name
    shutil.copytree(OUT / "sound-with-rotary-tables", folder)
    write_tokenizer(folder)
    config = json.loads((folder / "config.json").read_text())
    config.update(vocab_size=128256, hidden_size=8192, intermediate_size=28672, head_dim=128)
    config.update(num_hidden_layers=80, num_attention_heads=64, num_key_value_heads=8)
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
    header, end = {}, 0
    for key, tensor in model.state_dict().items():
        shape = [8192, 14336] if key == narrow else list(tensor.shape)
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


write_70b("hollow-70b", None)
write_70b("hollow-70b-one-narrow-tensor", "model.layers.61.mlp.down_proj.weight")
