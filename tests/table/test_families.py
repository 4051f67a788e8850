"""Models by name: what is read from vLLM's lists, and what is guessed."""

from pathlib import Path

import pytest

from vllm_compat.table import families, model_lists, records, search

LINES = Path(__file__).with_name("hub_ids.txt").read_text().splitlines()
HUB_IDS = dict(line.split() for line in LINES if not line.startswith("#"))


@pytest.fixture(scope="module")
def shipped():
    return records.load()


def test_most_unlisted_hub_ids_find_their_architecture_and_no_wrong_one_is_sure(shipped):
    right = 0
    for model, architecture in HUB_IDS.items():
        found = search.by_name(shipped, model)
        right += architecture in [match.name for match in found]
        assert all(match.is_guess or match.name == architecture for match in found), model
    assert (len(HUB_IDS), right >= 45) == (50, True), right


KNOWN = ["a/Robin-2-7B", "a/Robin2.5-7B", "a/Robin-2-30B-A3B", "a/Robin-2-VL-7B", "a/Robin-3-8B"]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("b/Robin-2-70B-Instruct-AWQ", ["a/Robin-2-7B"]),
        ("robin2_7-coder-1b", ["a/Robin2.5-7B"]),
        ("Robin-2-8x7B-2507", ["a/Robin-2-30B-A3B"]),
        ("Robin-2-VL-72B", ["a/Robin-2-VL-7B"]),
        ("Heron-2-MedRobin-3-8B", ["a/Robin-3-8B"]),
        ("Robin 2", ["a/Robin-2-7B", "a/Robin-2-30B-A3B"]),
        ("robin/Heron-2-7B", []),
    ],
)
def test_a_name_is_matched_by_family_version_and_kind(model, expected):
    assert families.most_like(model, KNOWN) == expected


def test_parsers_are_taken_only_from_the_same_version_and_variant():
    assert families.closest_recipe("b/Robin-3-70B-Instruct-FP8", KNOWN) == ["a/Robin-3-8B"]
    assert families.closest_recipe("Robin-3.1-8B", KNOWN) == []
    assert families.closest_recipe("Robin-3-Coder-8B", KNOWN) == []


def test_our_own_families_name_real_architectures(shipped):
    named = {name for names in families.examples(shipped).values() for name in names}
    assert named <= shipped.names[records.ARCHITECTURE].keys()


def test_a_releases_lists_are_read_and_its_registry_goes_first(table, monkeypatch):
    registry = """
_TEXT_MODELS = {
    "Owl": Info("a/owl", {"big": "a/owl-2"}, tokenizer="a/words"),
    "Wren": Info("a/converted", hf_overrides={"architectures": ["Wren"]}),
}
_SPECULATIVE_MODELS = {"Wren": Info("a/owl")}
"""
    recipe = """
model: {model_id: a/owl, min_vllm_version: "0.3", base_args: [--reasoning-parser=hoot]}
features: {tools: {args: [--tool-call-parser, claw]}}
variants: {fp8: {model_id: a/owl-fp8, min_vllm_version: nightly}}
"""
    files = {
        model_lists.REGISTRY: registry,
        "docs/models/supported_models.md": "| `Wren` | `a/wren`, `a/owl` |\n| `Owl`, `Wren` | `a/either` |",
        model_lists.TOOL_GUIDE: "# A\n* `a/wren-*`\n\nUse `--tool-call-parser beak`\n"
        "# B\n* `a/lark`\n# C\n--tool-call-parser x",
        "recipes/models/a/owl.yaml": recipe,
    }
    monkeypatch.setattr(model_lists, "source_files", lambda *_: files)
    model_lists.record(table, "0.5")
    assert table.models == {
        "a/owl": records.Listing(("Owl",), "claw", "hoot", "0.3"),
        "a/owl-2": records.Listing(("Owl",)),
        "a/owl-fp8": records.Listing((), "claw", "hoot"),
        "a/wren": records.Listing(("Wren",), "beak"),
    }
