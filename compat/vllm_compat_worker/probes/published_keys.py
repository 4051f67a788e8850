"""What every published checkpoint of a model type says, and transformers' default config omits.

Each value is the one that equals what transformers' code does.
"""

from __future__ import annotations

from collections.abc import Callable

from ..sizes.keys import Config

# transformers has one behaviour built in, where vLLM reads from the config which is meant.
BIASED_SIGMOID_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
BUILT_IN: dict[str, Config] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": {**BIASED_SIGMOID_ROUTING, "moe_layer_freq": 1},
    "deepseek_v32": BIASED_SIGMOID_ROUTING,
    "deepseek_v4": {"topk_method": "noaux_tc"},
    "glm_moe_dsa": {**BIASED_SIGMOID_ROUTING, "indexer_rope_interleave": True},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4_moe_lite": BIASED_SIGMOID_ROUTING,
    "glm5_next_text": {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True},
    "glm4v_moe_text": {"use_qk_norm": False},
    "glm4v_text": {"attention_bias": True},
    "hy_v3": {"route_norm": True, "qk_norm": True},
    "kimi_linear": {"mla_use_nope": True},
    "lighton_ocr": {
        "vision_feature_layer": -1,
        "multimodal_projector_bias": False,
        "projector_hidden_act": "gelu",
    },
    "longcat_flash": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
    },
    "mimo_v2_flash": {
        **BIASED_SIGMOID_ROUTING,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    },
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True},
    "moss_transcribe_diarize_audio": {"scale_embedding": False},
    "mpt": {"no_bias": True, "attn_config": {"alibi": True, "qk_ln": False}},
    "nomic_bert": {
        "activation_function": "swiglu",
        "mlp_fc1_bias": False,
        "mlp_fc2_bias": False,
        "qkv_proj_bias": False,
        "rotary_emb_scale_base": None,
        "rotary_emb_interleaved": False,
    },
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "step3p5": {"use_moe_router_bias": True, "need_fp32_gate": True, "norm_expert_weight": True},
    "xlm-roberta": {"position_embedding_type": "absolute"},
}

# In place of None, with which the model cannot run.
UNSET = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
LLAMA3_ROTATION = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
QWEN_MEDIA_TOKENS = {
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "image_token_id": 151655,
    "video_token_id": 151656,
}
# Where the default has no value, or None. Checkpoints differ in these.
OPEN: dict[str, Config] = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 3, "IMGIMGAZ": 4}},
    "gemma4_unified_vision": {"num_soft_tokens": 280},
    "gemma4_vision": {"default_output_length": 280},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "glm4v_moe_text": {"head_dim": 128},
    "granite4_vision": {"downsample_rate": "4/8", "deepstack_layer_map": [[-1, 0]]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hy_v3": {"first_k_dense_replace": 1},
    "kimi_linear": {"first_k_dense_replace": 1},
    "minimax": {"head_dim": 128},
    "mllama_text_model": {"rope_scaling": LLAMA3_ROTATION},
    "modernbert": {"layer_norm_eps": 1e-5},
    "nemotron": {"num_key_value_heads": 8},
    "qwen2_5_vl": QWEN_MEDIA_TOKENS,
    "qwen2_vl": QWEN_MEDIA_TOKENS,
    "qwen3_asr_encoder": {"conv_chunksize": 500},
    "qwen4_exp_text": {
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
}
# The parts that a default config may leave out, and without which it is another architecture.
PARTS = {
    "gemma4": ("vision_config",),
    "gemma4_unified": ("vision_config",),
    "phi4_multimodal": ("vision_config", "audio_config"),
}

COMPASS_ROTATION = {
    "rope_type": "default",
    "rope_theta": 10000.0,
    "mrope_section": [24, 20, 20],
    "mrope_interleaved": True,
}
GLM_SECTIONS = {"mrope_section": [8, 12, 12]}
ROTATIONS: dict[str, Config] = {
    "glm4v_moe_text": GLM_SECTIONS,
    "glm4v_text": {**GLM_SECTIONS, "partial_rotary_factor": 0.5},
    "glm_ocr_text": {**GLM_SECTIONS, "partial_rotary_factor": 1.0},
    "qwen4_exp_text": {"partial_rotary_factor": 0.25},
}

# Before transformers 5, only `rope_scaling` says that positions have three axes.
SECTIONS = {kind: {"mrope_section": [16, 24, 24]} for kind in ("qwen2_vl", "qwen2_5_vl")}

# The checkpoints' name for a value, and transformers'.
OTHER_NAMES = {
    "hy_v3": {"expert_hidden_dim": "moe_intermediate_size"},
    "lfm2": {"block_dim": "hidden_size", "conv_dim": "hidden_size"},
    "mimo_v2_flash": {
        "layernorm_epsilon": "rms_norm_eps",
        "swa_num_attention_heads": "num_attention_heads",
        "swa_head_dim": "head_dim",
        "swa_v_head_dim": "v_head_dim",
    },
    "minimax_m2": {"rotary_dim": "head_dim"},
    "nomic_bert": {
        "layer_norm_epsilon": "layer_norm_eps",
        "n_inner": "intermediate_size",
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
    },
}


def _lfm2(config: Config) -> Config:
    """The default has no convolutions, which every checkpoint has."""
    layers = range(config["num_hidden_layers"])
    kinds = ["full_attention" if layer % 3 == 2 else "conv" for layer in layers]
    numbers = {"full_attn_idxs": list(layers[2::3])} if "full_attn_idxs" in config else {}
    return {"layer_types": kinds, **numbers}


def _granite_hybrid(config: Config) -> Config:
    """The default has no attention, which every checkpoint has."""
    kinds = config["layer_types"] or ["mamba"] * config["num_hidden_layers"]
    attention = "attention" if kinds[0] == "mamba" else "full_attention"
    return {"layer_types": [kinds[0], attention, *kinds[2:]]}


def _kimi_linear(config: Config) -> Config:
    """Checkpoints number the layers of each kind, from 1."""
    kinds = list(enumerate(config["layer_types"], start=1))
    return {
        "linear_attn_config": {
            "kda_layers": [number for number, kind in kinds if kind == "linear_attention"],
            "full_attn_layers": [number for number, kind in kinds if kind == "full_attention"],
            "head_dim": config["linear_head_dim"],
            "num_heads": config["linear_num_heads"],
            "short_conv_kernel_size": config["linear_conv_kernel_dim"],
        }
    }


def _mimo_v2(config: Config) -> Config:
    full, sliding = (config["rope_parameters"][f"{k}_attention"] for k in ("full", "sliding"))
    return {
        "hybrid_layer_pattern": [int("sliding" in kind) for kind in config["layer_types"]],
        "moe_layer_freq": [int(kind == "sparse") for kind in config["mlp_layer_types"]],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "sliding_window_size": config["sliding_window"] - 1,
        "rope_theta": full["rope_theta"],
        "swa_rope_theta": sliding["rope_theta"],
        "partial_rotary_factor": full["partial_rotary_factor"],
    }


# What follows from the other values. It replaces the default's.
DERIVED: dict[str, Callable[[Config], Config]] = {
    "cohere_compass": lambda _: {"tie_word_embeddings": True},
    "cohere_compass_text": lambda _: {"rope_parameters": {"full_attention": COMPASS_ROTATION}},
    "dbrx": lambda config: {"attn_config": {**config["attn_config"], "clip_qkv": 8.0}},
    "granitemoehybrid": _granite_hybrid,
    "hunyuan_v1_moe": lambda _: {"num_experts": 8, "moe_topk": 2},
    "kimi_linear": _kimi_linear,
    "lfm2": _lfm2,
    "lfm2_moe": _lfm2,
    "mimo_v2_flash": _mimo_v2,
    "minicpm_ocr": lambda c: {"text_config": {**c["text_config"], "tie_word_embeddings": True}},
    "phi4_multimodal": lambda _: {"tie_word_embeddings": True},
    "phimoe": lambda _: {"attention_bias": True, "lm_head_bias": True},
}
