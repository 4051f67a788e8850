"""Quantized checkpoints, sound and broken, on the releases' real loaders for a described card."""

import pytest

thorough = pytest.mark.thorough
COVERED = "quantization-without-kernels"
LAYER = "model.layers.1"
IGNORE = "quantization_config.ignore"
FP8_IGNORE = "quantization_config.ignored_layers"
SOUND = ["fp8", "fp8-static", "w8a8", "w4a16", "awq", "gptq", "modelopt", "nvfp4", "nf4"]
SOUND += ["fp8-ignoring", "w8a8-ignoring", "fp8-experts", "fp8-static-experts", "awq-experts"]
SOUND += ["gptq-without-its-index", "modelopt-without-cache-scales"]
# For each sample: the finding's code, the end of its name, and words of its tried fix.
BROKEN = {
    "fp8-without-scales": ("load.wrong-result", "weight_scale_inv", None),
    "fp8-without-one-scale": (
        "load.wrong-result",
        f"{LAYER}.self_attn.v_proj.weight_scale_inv",
        None,
    ),
    "fp8-without-input-scales": ("load.wrong-result", "input_scale", None),
    "fp8-without-an-experts-scale": ("load.wrong-result", "experts.2.w3.weight_scale_inv", None),
    "fp8-without-a-norm": ("load.wrong-result", f"{LAYER}.input_layernorm.weight", None),
    "awq-without-zeros": ("load.wrong-result", "qzeros", None),
    "nvfp4-without-global-scales": ("load.wrong-result", "weight_scale_2", None),
    "nf4-without-states": ("load.wrong-result", "weight.absmax", None),
    "mixed-attention": ("load.crash", "q_proj.weight", None),
    "ignore-splits-attention": ("load.crash", IGNORE, "out of ignore"),
    "ignore-splits-config": ("load.crash", IGNORE, 'add "re:.*up_proj$"'),
    "ignore-lacks-a-module": ("load.wrong-result", FP8_IGNORE, f'add "{LAYER}.mlp.down_proj"'),
    "ignore-has-a-quantized-module": ("load.crash", FP8_IGNORE, "out of ignored_layers"),
    "awq-wrong-group": ("load.crash", "group_size", '"group_size": 128'),
    "gptq-wrong-bits": ("load.crash", "bits", '"bits": 4'),
    "fp8-resized": ("load.crash", "embed_tokens.weight", '"vocab_size": 320'),
}


@pytest.fixture(scope="module")
def judge(compat, samples):
    def run(release, names, *more):
        models = [f"--model={name}" for name in names]
        arguments = "--vllm", release, "--check", "load", "--device", "cpu"
        return compat("run", *models, *arguments, *more, cwd=samples("quantized"))

    return run


@pytest.fixture(scope="module")
def run(judge):
    names = [*(f"sound-{name}" for name in SOUND), *BROKEN, "sound-config", "unknown-method"]
    return judge("0.11.0", names)


def error_of(run, name):
    (finding,) = run.findings(run.cell(model=name), severity="error")
    return finding


@thorough
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_checkpoint_passes_and_says_what_did_not_run(run, name):
    cell = run.cell(model=f"sound-{name}")
    assert (cell["status"], cell["findings"]) == ("pass", []), cell
    assert {"full-size-load", COVERED, "arithmetic"} <= set(cell["covered"])
    (gap,) = [gap for gap in cell["not_covered"] if gap["name"] == "quantized-kernels"]
    assert "H100" in gap["reason"]


@thorough
def test_a_config_alone_is_built_and_not_loaded(run):
    cell = run.cell(model="sound-config")
    assert (cell["status"], COVERED in cell["covered"]) == ("pass", True)
    assert "full-size-load" not in cell["covered"]


@thorough
def test_a_method_that_the_release_lacks_is_unsupported(run):
    cell = run.cell(model="unknown-method")
    assert (cell["status"], "fp7" in cell["reason"]) == ("unsupported", True)


@thorough
@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_is_named_and_has_a_fix_or_advice(run, name):
    finding, (code, ending, words) = error_of(run, name), BROKEN[name]
    assert (finding["code"], finding["layer"]) == (code, "checkpoint"), finding
    assert finding["name"].endswith(ending)
    assert finding["fix"]["verified"] == bool(words)
    assert (words or "") in finding["fix"]["summary"]


@thorough
@pytest.mark.parametrize(
    "name", ["fp8-without-scales", "ignore-splits-config", "ignore-lacks-a-module"]
)
def test_its_scripts_work(run, name):
    finding = error_of(run, name)
    run.assert_reproduces(finding)
    if finding["fix"]["verified"]:
        run.assert_fix_works(finding)


@thorough
def test_the_newest_release_is_judged_alike(judge):
    broken = ["fp8-without-scales", "ignore-splits-attention", "mxfp4-without-scales"]
    sound = ["sound-fp8", "sound-w8a8-ignoring", "sound-nvfp4", "sound-gptq-experts"]
    run = judge("latest", [*broken, *sound, "sound-mxfp4"])
    statuses = {cell["model"]: cell["status"] for cell in run.results["cells"]}
    assert [statuses[name] for name in (*broken, *sound)] == ["fail"] * 3 + ["pass"] * 4
    assert not any(run.cell(model=name)["findings"] for name in sound)
    assert COVERED in run.cell(model="sound-mxfp4")["covered"]


@pytest.fixture(scope="module")
def older(judge):
    return judge("0.8.5", ["sound-fp8", "fp8-without-scales", "sound-modelopt"])


def test_missing_scales_fail_and_their_twin_passes(older):
    assert error_of(older, "fp8-without-scales")["name"].endswith("weight_scale_inv")
    sound = older.cell(model="sound-fp8")
    assert (sound["status"], sound["findings"], COVERED in sound["covered"]) == ("pass", [], True)


def test_a_file_that_an_old_release_passes_over_needs_its_option(older):
    finding = error_of(older, "sound-modelopt")
    assert finding["name"] == "hf_quant_config.json"
    assert "--quantization modelopt" in finding["fix"]["serve"]


@thorough
def test_only_a_named_card_refuses_a_scheme(judge):
    run = judge("0.11.0", ["sound-modelopt"], "--for-gpu", "t4")
    assert error_of(run, "sound-modelopt")["code"] == "gpu.refused"


@thorough
def test_quantizing_as_it_loads_is_judged_whatever_the_size(judge, checkpoint):
    huge = checkpoint(hidden_size=14336, num_hidden_layers=64, max_window_layers=64)
    (cell,) = judge("0.11.0", [huge], "--option", "quantization=fp8").results["cells"]
    assert (cell["status"], COVERED in cell["covered"]) == ("pass", True), cell
