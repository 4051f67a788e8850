"""The check of the checks: each verdict is held against real vLLM on the real weights."""

import shutil

import pytest
import truth

DOWN = "model.layers.2.mlp.down_proj.weight"
# Those on which the newest release differs from 0.8.5, or that it loads in another way.
TELLING = ["new-spelling-rope", "tied-flag-on-trained-head", "one-of-three-projections-missing"]
TELLING += ["sound-pickled-shards", "tensor-of-a-further-layer"]


def judge(compat, folder, release, names=None):
    names = names or sorted(p.name for p in folder.iterdir() if p.is_dir())
    models = [f"--model={name}" for name in names]
    return compat(
        "run", *models, "--vllm", release, "--check", "load", "--device", "cpu", cwd=folder
    )


def assert_agrees(run, folder):
    cells = [cell for cell in run.results["cells"] if not cell["model"].startswith("hollow")]
    with truth.worker_of(run) as worker:
        real = {cell["model"]: truth.code_for(worker, folder / cell["model"]) for cell in cells}
    assert {cell["model"]: truth.verdict_of(run, cell) for cell in cells} == real
    assert not any(code for name, code in real.items() if name.startswith("sound"))
    return real


@pytest.fixture(scope="module")
def folder(samples):
    return samples("checkpoints")


@pytest.fixture(scope="module")
def run(compat, folder):
    return judge(compat, folder, "0.8.5")


def error_of(run, name):
    (finding,) = run.findings(run.cell(model=name), severity="error")
    return finding


def test_every_verdict_is_real_vllms(run, folder):
    real = assert_agrees(run, folder)
    assert all(code for name, code in real.items() if not name.startswith("sound"))


@pytest.mark.thorough
def test_the_newest_release_is_judged_by_what_it_does(compat, folder):
    real = assert_agrees(judge(compat, folder, "latest", TELLING), folder)
    assert real["new-spelling-rope"] is None


@pytest.mark.thorough
@pytest.mark.parametrize("release", ["0.11.0", "latest"])
def test_every_verdict_is_real_vllms_on_later_releases(compat, folder, release):
    assert_agrees(judge(compat, folder, release), folder)


@pytest.mark.parametrize(
    ("model", "name", "cause", "fix"),
    [
        ("resized-embeddings", "model.embed_tokens.weight", "328 rows", '"vocab_size": 328'),
        ("wrong-kv-heads", "model.layers.0.self_attn.k_proj.weight", "fit 1", 'heads": 1'),
        ("new-spelling-rope", "rope_parameters", "10000.0 in place of", '"rope_theta": 1000000'),
        ("new-spelling-rope-scaling", "rope_parameters", "transformers 5", '"rope_scaling"'),
        ("tied-flag-on-trained-head", "lm_head.weight", "differs", 'embeddings": false'),
        ("compile-prefix", "_orig_mod.lm_head.weight", "torch.compile", "Rename"),
        ("compiled-and-resized", "_orig_mod.lm_head.weight", "torch.compile", "vocab_size"),
        ("peft-names", "model.layers.0.self_attn.q_proj.base_layer.bias", "PEFT", "Rename"),
        ("value-head", "v_head.summary.bias", "value head", "Leave out"),
        ("more-layers-than-the-config", "model.layers.3.input_layernorm.weight", "3 layers", ": 4"),
        ("config-without-the-biases", "model.layers.0.self_attn.k_proj.bias", "fit", 'bias": true'),
        ("stale-index", "model.safetensors.index.json", "stale", "Delete"),
        ("adapter-left-beside-the-merge", "adapter_model.safetensors", "no index", "Move"),
    ],
)
def test_a_fault_has_a_cause_and_a_tried_fix(run, model, name, cause, fix):
    finding = error_of(run, model)
    assert (finding["layer"], finding["name"]) == ("checkpoint", name)
    assert cause in finding["message"]
    assert (finding["fix"]["verified"], fix in finding["fix"]["summary"]) == (True, True)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("hollow-70b-one-narrow-tensor", "model.layers.61.mlp.down_proj.weight has the shape"),
        ("nan-weights", f"NaN in {DOWN}"),
        ("last-layer-missing", "all of layer 2"),
        ("head-missing", "lacks lm_head.weight"),
        ("config-of-another-family", "k_norm"),
        ("zero3-never-gathered", "never gathered"),
        ("transposed-tensor", "transposed"),
        ("tokens-added-without-resizing", "'<tool>' has id 320"),
        ("cut-off-download", "cut off"),
        ("shard-missing-without-index", "model-00002-of-00003.safetensors"),
    ],
)
def test_what_is_lost_has_a_cause_and_no_fix_that_only_hides_it(run, model, cause):
    finding = error_of(run, model)
    assert cause in finding["message"]
    assert not finding["fix"]["verified"]


def test_a_pass_says_what_it_covered_and_zeros_only_warn(run):
    for name, severities in (("sound", []), ("hollow-70b", ["warning"])):
        cell = run.cell(model=name)
        assert cell["status"] == "pass"
        assert cell["covered"] == [
            "tokens",
            "sampling-defaults",
            "full-size-load",
            "weights-sampled",
            "arithmetic",
            "config",
            "long-context",
        ]
        assert [finding["severity"] for finding in run.findings(cell)] == severities


def test_a_repaired_copy_answers_as_its_author_meant_and_the_original_is_untouched(run, folder):
    original, finding = folder / "lora-never-merged", error_of(run, "lora-never-merged")
    before = {path: path.read_bytes() for path in original.iterdir()}
    run.assert_fix_works(finding)
    assert {path: path.read_bytes() for path in original.iterdir()} == before
    repaired = (run.out / finding["fix"]["script"]).with_name("repaired")
    with truth.worker_of(run) as worker:
        assert truth.code_for(worker, repaired, meant=original) is None


def test_a_misread_key_reproduces(run):
    run.assert_reproduces(error_of(run, "new-spelling-rope"))


@pytest.mark.thorough
def test_every_reproduction_fails_and_every_tried_fix_works(run):
    for finding in run.results["findings"]:
        run.assert_reproduces(finding)
        if finding["fix"] and finding["fix"]["verified"]:
            run.assert_fix_works(finding)


def test_real_weights_are_read_whole(compat, folder, tmp_path):
    shutil.copytree(folder / "sound", tmp_path / "m")
    with open(tmp_path / "m/model.safetensors", "r+b") as file:
        file.seek(-20_000, 2)
        file.write(b"\xff\x7f")
    run = compat(
        "run", "--model", tmp_path / "m", "--vllm", "0.8.5", "--real-weights", "--check", "load"
    )
    (finding,) = run.results["findings"]
    assert ("NaN" in finding["message"], "weights" in run.cell()["covered"]) == (True, True)
