"""Write small quantized checkpoints, sound and broken, with each format's names, types and shapes.

The values mean nothing, since no quantized kernel runs.
"""

import json
import sys
from pathlib import Path

import torch
from writing import Sample

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SIZES.update(num_attention_heads=4, num_key_value_heads=2)
FP8 = torch.float8_e4m3fn
Q_PROJ, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"


def floats(*shape, dtype=torch.float32):
    return (torch.rand(shape) + 0.5).to(dtype)


def integers(*shape, dtype=torch.int32):
    return torch.randint(1, 100, shape).to(dtype)


def fp8(rows, columns):
    scales = floats(rows // 128, columns // 128)
    return {"weight": floats(rows, columns, dtype=FP8), "weight_scale_inv": scales}


def fp8_static(rows, columns):
    scales = {"weight_scale": floats(), "input_scale": floats()}
    return {"weight": floats(rows, columns, dtype=FP8), **scales}


def w8a8(rows, columns):
    scales = floats(rows, 1, dtype=torch.bfloat16)
    return {"weight": floats(rows, columns, dtype=FP8), "weight_scale": scales}


def w4a16(rows, columns):
    return {
        "weight_packed": integers(rows, columns // 8),
        "weight_scale": floats(rows, columns // 128, dtype=torch.bfloat16),
        "weight_shape": torch.tensor([rows, columns]),
    }


def awq(rows, columns):
    return {
        "qweight": integers(columns, rows // 8),
        "qzeros": integers(columns // 128, rows // 8),
        "scales": floats(columns // 128, rows, dtype=torch.float16),
    }


def gptq(rows, columns):
    groups = torch.arange(columns, dtype=torch.int32) // 128
    return {**awq(rows, columns), "qweight": integers(columns // 8, rows), "g_idx": groups}


def nvfp4(rows, columns):
    return {
        "weight": integers(rows, columns // 2, dtype=torch.uint8),
        "weight_scale": floats(rows, columns // 16, dtype=FP8),
        "weight_scale_2": floats(),
        "input_scale": floats(),
    }


def nf4(rows, columns):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [rows, columns]}
    text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    return {
        "weight": integers(rows * columns // 2, 1, dtype=torch.uint8),
        "weight.absmax": floats(rows * columns // 64),
        "weight.quant_map": floats(16),
        "weight.quant_state.bitsandbytes__nf4": text,
    }


def compressed(form, weights, activations=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, "dynamic": False, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"group_0": {**group, "input_activations": activations}},
        "ignore": ["lm_head"],
    }


def modelopt(algorithm, **more):
    table = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    return {"producer": {"name": "modelopt"}, "quantization": {**table, **more}}


FLOAT8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
PER_TOKEN = {**FLOAT8, "strategy": "token", "dynamic": True}
BLOCKS = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GROUPS = {"bits": 4, "group_size": 128}
NF4 = {"load_in_4bit": True, "load_in_8bit": False, "bnb_4bit_quant_type": "nf4"}
FORMATS = {
    "fp8": (fp8, {"quant_method": "fp8", **BLOCKS}),
    "fp8-static": (fp8_static, {"quant_method": "fp8", "activation_scheme": "static"}),
    "w8a8": (w8a8, compressed("float-quantized", {**FLOAT8, "strategy": "channel"}, PER_TOKEN)),
    "w4a16": (w4a16, compressed("pack-quantized", INT4)),
    "awq": (awq, {"quant_method": "awq", "zero_point": True, "version": "gemm", **GROUPS}),
    "gptq": (gptq, {"quant_method": "gptq", "sym": True, "desc_act": False, **GROUPS}),
    "modelopt": (fp8_static, modelopt("FP8")),
    "nvfp4": (nvfp4, modelopt("NVFP4", group_size=16)),
    "nf4": (nf4, {"quant_method": "bitsandbytes", **NF4}),
}


def write(name, form, *, plain=(), drop=None, weights=True, experts=False, change=None, **settings):
    """`plain` modules stay in 16 bits, `drop` is a part of tensor names, `settings` are the method's."""
    more = {"num_local_experts": 4} if experts else {}
    sample = Sample(Path(sys.argv[1], name), "Mixtral" if experts else "Qwen2", **SIZES, **more)
    sample.spell_as_transformers_4()
    if experts:
        name_experts(sample)
    store, config = FORMATS[form]
    for tensor in list(sample.tensors):
        module = tensor.removesuffix(".weight")
        if module.endswith(("_proj", "w1", "w2", "w3")) and not module.endswith(plain):
            parts = store(*sample.tensors.pop(tensor).shape)
            sample.tensors.update({f"{module}.{part}": value for part, value in parts.items()})
    if "producer" in config:
        config = {**config, "quantization": {**config["quantization"], **settings}}
        sample.write_json("hf_quant_config.json", config)
    else:
        sample.config["quantization_config"] = {**config, **settings}
    if drop:
        sample.drop(drop)
    if change:
        change(sample)
    sample.has_weights = not weights
    sample.finish()


def name_experts(sample):
    """As published checkpoints have them: three tensors for each expert."""
    sample.drop(".experts.")
    sample.rename(".mlp.", ".block_sparse_moe.")
    shapes = {"w1": (512, 256), "w2": (256, 512), "w3": (512, 256)}
    for layer in range(2):
        for expert in range(4):
            prefix = f"model.layers.{layer}.block_sparse_moe.experts.{expert}"
            sample.tensors.update({f"{prefix}.{n}.weight": floats(*s) for n, s in shapes.items()})


def as_mxfp4(name, drop=None):
    """gpt-oss keeps each layer's experts in blocks of 32 values, with a scale for each."""
    sizes = {**SIZES, "intermediate_size": 256, "num_local_experts": 4, "num_experts_per_tok": 2}
    sample = Sample(Path(sys.argv[1], name), "GptOss", **sizes)
    for tensor in [n for n in sample.tensors if n.endswith("_proj")]:
        experts, columns, rows = sample.tensors.pop(tensor).shape
        scales = experts, rows, columns // 32
        sample.tensors[f"{tensor}_blocks"] = integers(*scales, 16, dtype=torch.uint8)
        sample.tensors[f"{tensor}_scales"] = integers(*scales, dtype=torch.uint8)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    sample.config["quantization_config"] = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": spared,
    }
    if drop:
        sample.drop(drop)
    sample.finish()


def main():
    attention = tuple(f"model.layers.0.self_attn.{part}_proj" for part in "qkv")
    for form in FORMATS:
        write(f"sound-{form}", form)
    write("sound-fp8-ignoring", "fp8", plain=attention, ignored_layers=attention)
    write("sound-w8a8-ignoring", "w8a8", plain=attention, ignore=["lm_head", *attention])
    write("sound-fp8-experts", "fp8", experts=True)
    write("sound-fp8-static-experts", "fp8-static", experts=True)
    write("sound-awq-experts", "awq", experts=True, modules_to_not_convert=["gate"])
    write("sound-gptq-experts", "gptq", experts=True)
    write("sound-gptq-without-its-index", "gptq", drop="g_idx")
    write("sound-modelopt-without-cache-scales", "modelopt", kv_cache_quant_algo="FP8")
    write("sound-config", "w8a8", weights=False)
    as_mxfp4("sound-mxfp4")

    write("fp8-without-scales", "fp8", drop="weight_scale_inv")
    write("fp8-without-one-scale", "fp8", drop="1.self_attn.v_proj.weight_scale")
    write("fp8-without-input-scales", "fp8-static", drop="input_scale")
    write("fp8-without-an-experts-scale", "fp8", experts=True, drop="experts.2.w3.weight_scale")
    write("fp8-without-a-norm", "fp8", drop="1.input_layernorm")
    write("awq-without-zeros", "awq", drop="qzeros")
    write("nvfp4-without-global-scales", "nvfp4", drop="weight_scale_2")
    write("nf4-without-states", "nf4", drop=".weight.")
    as_mxfp4("mxfp4-without-scales", drop="down_proj_scales")
    write("ignore-splits-attention", "w8a8", ignore=["lm_head", Q_PROJ])
    write("ignore-splits-config", "w8a8", weights=False, ignore=["lm_head", "re:.*gate_proj$"])
    write("mixed-attention", "w8a8", plain=Q_PROJ, ignore=["lm_head", Q_PROJ])
    write("ignore-lacks-a-module", "fp8", plain=DOWN)
    write("ignore-has-a-quantized-module", "fp8", ignored_layers=[DOWN])
    write("exclusions-lack-a-module", "nvfp4", plain=DOWN)
    write("awq-config-on-plain-weights", "awq", plain="_proj")
    write("awq-wrong-group", "awq", group_size=64)
    write("gptq-wrong-bits", "gptq", bits=8)
    write("fp8-resized", "fp8", change=lambda sample: sample.config.update(vocab_size=384))
    write("unknown-method", "fp8", quant_method="fp7")


main()
