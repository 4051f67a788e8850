from vllm_compat.checks.model.miniature import tensor_names
from vllm_compat_worker.sizes.shrinking import shrink

TEXT = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 36}
TOWER = {"depth": 27, "hidden_size": 1024, "num_heads": 16, "out_hidden_size": 4096}


def small_tower(**tower):
    small = shrink({"text_config": TEXT, "vision_config": {**TOWER, **tower}}, {})
    return small["vision_config"], small["text_config"]


def test_a_tower_feeds_the_smaller_language_model():
    tower, text = small_tower(deepstack_visual_indexes=[8, 16, 24], fullatt_block_indexes=[7, 15])
    assert tower["out_hidden_size"] == text["hidden_size"] < TEXT["hidden_size"]
    assert (tower["deepstack_visual_indexes"], tower["fullatt_block_indexes"]) == ([0, 1], [1])


def test_a_tower_that_does_not_fit_is_not_made_to():
    tower, text = small_tower(out_hidden_size=2048)
    assert tower["out_hidden_size"] != text["hidden_size"]


def test_a_projector_takes_the_smaller_towers_merged_patches():
    tower = {"hidden_size": 1536, "num_attention_heads": 16, "merge_size": 2}
    config = {"text_config": TEXT, "vision_config": tower}
    small = shrink({**config, "out_hidden_size": 6144}, {})
    assert small["out_hidden_size"] == 4 * small["vision_config"]["hidden_size"] < 6144
    assert shrink({**config, "out_hidden_size": 6000}, {})["out_hidden_size"] == 6000


def test_tensors_take_the_checkpoints_wrappers_and_nothing_else():
    built = {"visual.a.weight": [1], "model.norm.weight": [1], "visual.b.weight": [1]}
    real = {"model.visual.a.weight": [1], "model.norm.weight": [1], "vision.b.weight": [1]}
    assert tensor_names.as_in_checkpoint(built, real) == {
        "visual.a.weight": "model.visual.a.weight"
    }
