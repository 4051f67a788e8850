import pytest

from vllm_compat.checks.model.checkpoint.renames import match_names, rules_for
from vllm_compat.checks.model.miniature.tensor_names import differences
from vllm_compat_worker.weights.names import renamed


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


EXPECTED = [*shapes(12, 8), "lm_head.weight", "model.layers.0.attn.LayerNorm.weight"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: f"module.{name}".replace(".up.", "._fsdp_wrapped_module.up."),
        lambda name: name.removeprefix("model."),
        lambda name: name.replace("model.", "model.language_model."),
        lambda name: name.replace("model.", "transformer."),
        lambda name: name.replace(".up.", ".up.base_layer."),
        lambda name: name.replace("lm_head.", "lm_head.0."),
        lambda name: name.replace("LayerNorm.weight", "LayerNorm.gamma"),
    ],
)
def test_a_wrappers_names_are_undone_by_a_few_rules(wrap):
    real = list(map(wrap, EXPECTED))
    rules = rules_for(match_names(real, EXPECTED), real)
    assert [renamed(name, rules) for name in real] == EXPECTED
    assert 0 < len(rules) <= 3


@pytest.mark.parametrize(
    "stranger", ["v_head.weight", "model.layers.12.up.weight", "model.layers.1.fused.weight"]
)
def test_a_tensor_of_its_own_is_not_taken_for_a_missing_one(stranger):
    real = [name for name in EXPECTED if name not in ("lm_head.weight", "model.layers.1.up.weight")]
    assert match_names([*real, stranger], EXPECTED) == {}
