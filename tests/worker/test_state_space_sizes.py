import pytest

from vllm_compat_worker.sizes.shrinking import shrink

LARGE = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}


def test_state_space_sizes_that_do_not_fit_each_other_stay():
    state = {"mamba_n_heads": 100, "mamba_d_head": 64, "mamba_expand": 2, "mamba_n_groups": 8}
    assert shrink({**LARGE, **state}, {}).items() >= state.items()


def test_heads_that_do_not_follow_the_width_keep_several_groups():
    small = shrink({**LARGE, "mamba_num_heads": 128, "n_groups": 8, "ssm_state_size": 128}, {})
    assert (small["mamba_num_heads"], small["n_groups"], small["ssm_state_size"]) == (4, 2, 16)


@pytest.mark.parametrize("values", [16, 32, 48])
def test_a_delta_net_keeps_its_ratios(values):
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": values}
    sizes = {"linear_key_head_dim": 96, "linear_value_head_dim": 192}
    small = shrink({**LARGE, **heads, **sizes}, {})
    assert [small[key] for key in (*heads, *sizes)] == [2, values // 8, 32, 64]


def test_layers_that_are_only_listed_keep_every_kind():
    kinds = ["mamba", "moe", "mamba", "attention"] * 8
    config = {"hidden_size": 4096, "num_attention_heads": 32, "layers_block_type": kinds}
    assert shrink(config, {})["layers_block_type"] == kinds[:4]


def test_layers_that_are_numbered_from_one_keep_every_kind():
    numbers = {"full_attn_layers": [4, 8], "kda_layers": [1, 2, 3, 5, 6, 7]}
    small = shrink({**LARGE, "num_hidden_layers": 8, "linear_attn_config": numbers}, {})
    assert small["num_hidden_layers"] == 4
    assert small["linear_attn_config"] == {"full_attn_layers": [4], "kda_layers": [1, 2, 3]}
