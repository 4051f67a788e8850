"""What transformers' default configs leave open, and every published checkpoint settles."""

from __future__ import annotations

from ..sizes.keys import Config

# In place of None, with which the model cannot run.
UNSET = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
# transformers has one behaviour built in, where vLLM reads from the config which is meant.
BIASED_SIGMOID_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
BUILT_IN: dict[str, Config] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": {**BIASED_SIGMOID_ROUTING, "moe_layer_freq": 1},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {**BIASED_SIGMOID_ROUTING, "first_k_dense_replace": 1},
    "glm4v_moe_text": {"head_dim": 128, "use_qk_norm": False},
    "hy_v3": {"first_k_dense_replace": 1},
    "modernbert": {"layer_norm_eps": 1e-5},
    "glm4v_text": {"attention_bias": True},
}
GLM_SECTIONS = {"mrope_section": [8, 12, 12]}
ROTATIONS: dict[str, Config] = {
    "glm4v_moe_text": GLM_SECTIONS,
    "glm4v_text": {**GLM_SECTIONS, "partial_rotary_factor": 0.5},
    "glm_ocr_text": {**GLM_SECTIONS, "partial_rotary_factor": 1.0},
}


def complete(config: Config) -> Config:
    nested = {
        key: complete(value)
        for key, value in config.items()
        if isinstance(value, dict) and key.endswith("_config")
    }
    unset = {key: value for key, value in UNSET.items() if config.get(key, value) is None}
    kind = config.get("model_type", "")
    if kind in ROTATIONS and "rope_parameters" in config:
        nested["rope_parameters"] = {**ROTATIONS[kind], **config["rope_parameters"]}
    return {**BUILT_IN.get(kind, {}), **config, **nested, **unset}
