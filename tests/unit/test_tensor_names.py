import json

import pytest
from vllm_compat.subjects.tensors import checkpoint_shapes

from vllm_compat.engine.tensor_names import differences
from vllm_compat.subjects.models import Model


def shapes(layers, width, prefix="model."):
    found = {f"{prefix}layers.{n}.up.weight": [width, width] for n in range(layers)}
    return {**found, f"{prefix}norm.weight": [width], f"{prefix}embed.weight": [100, width]}


BUILT = {**shapes(2, 8), "lm_head.weight": [100, 8]}
REAL = {**shapes(30, 512), "lm_head.weight": [100, 512]}
NOTHING = {"renamed": {}, "dropped": [], "added": {}}


@pytest.mark.parametrize("harmless", [{}, {"model.position_ids": [1, 512]}, {"h.0.attn.bias": [9]}])
def test_a_sound_checkpoint_changes_nothing(harmless):
    assert differences(BUILT, {**REAL, **harmless}) == NOTHING


def test_a_stray_head_is_kept_at_the_small_width():
    changes = differences(BUILT, {**shapes(30, 512), "score.weight": [1, 512]})
    assert changes == {**NOTHING, "dropped": ["lm_head.weight"], "added": {"score.weight": [1, 8]}}


def test_a_missing_prefix_is_kept():
    renamed = differences(shapes(2, 8), shapes(30, 512, prefix=""))["renamed"]
    assert (renamed["model.norm.weight"], len(renamed)) == ("norm.weight", 4)


def test_unrelated_names_are_not_forced_on_it():
    assert differences(BUILT, {"blk.0.ffn.weight": [512]}) is None


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_missing_shard_of_later_layers_reaches_the_miniature(model, is_whole):
    folder = model()
    present = {
        name: {"shape": shape} for name, shape in REAL.items() if is_whole or ".20." not in name
    }
    header = json.dumps(present).encode()
    (folder / "model-1.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(REAL, "")})
    )
    dropped = differences(BUILT, checkpoint_shapes(Model("m", "m", folder)))["dropped"]
    assert dropped == ([] if is_whole else ["model.layers.0.up.weight", "model.layers.1.up.weight"])
