"""Images and audio, on real vLLM: planted faults are found, and their sound twins pass."""

import json
import shutil

import pytest

thorough = pytest.mark.thorough
FAULTS = {
    "wrong-image-token": "image_token_id",
    "no-processor": "preprocessor_config.json",
    "outdated-processor": "preprocessor_config.json",
    "wrong-merge-size": "merge_size",
    "wrong-patch-size": "patch_size",
    "llava-wrong-image-token": "image_token_index",
}


def judge(compat, release, *models, cwd=None, more=()):
    named = [f"--model={model}" for model in models]
    return compat("run", *named, *more, "--vllm", release, "--check=load", "--device=cpu", cwd=cwd)


def error_of(run, name):
    (finding,) = run.findings(run.cell(model=name), severity="error")
    return finding


def assert_passes_with(run, name, media):
    cell = run.cell(model=name)
    assert cell["status"] == "pass", cell["reason"]
    assert media in cell["covered"], cell["reason"]
    return cell


@pytest.fixture(scope="module")
def folder(samples):
    return samples("media")


@pytest.fixture(scope="module", params=["0.8.5", "newest"])
def run(request, compat, folder, newest):
    release = newest if request.param == "newest" else request.param
    return judge(compat, release, "sound-qwen", "sound-llava", *FAULTS, cwd=folder)


def test_a_default_config_gets_a_processor_and_says_so(compat):
    name = "arch:LlavaForConditionalGeneration"
    cell = assert_passes_with(judge(compat, "0.8.5", name), name, "images")
    assert any("transformers' defaults" in note for note in cell["details"]["notes"])


@thorough
@pytest.mark.parametrize("name", ["sound-qwen", "sound-llava"])
def test_sound_checkpoints_pass_with_images(run, name):
    assert_passes_with(run, name, "images")


@thorough
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_of_the_files_is_named(run, name):
    finding = error_of(run, name)
    assert (finding["layer"], finding["name"]) == ("checkpoint", FAULTS[name])
    assert finding["fix"]["summary"]


@thorough
@pytest.mark.parametrize("name", ["wrong-image-token", "wrong-merge-size"])
def test_reproductions_fail_and_their_fixes_work(run, name):
    run.assert_reproduces(error_of(run, name))
    run.assert_fix_works(error_of(run, name))


@thorough
def test_a_setting_that_vllm_does_not_go_by_is_only_a_warning(compat, folder):
    run = judge(compat, "0.8.5", "llava-miscounting-processor", cwd=folder)
    cell = assert_passes_with(run, "llava-miscounting-processor", "images")
    assert run.findings(cell, severity="warning", name="num_additional_image_tokens")


@thorough
def test_pixels_that_a_release_scales_wrongly(compat, folder):
    finding = error_of(judge(compat, "0.36.0", "unstated-scaling", cwd=folder), "unstated-scaling")
    assert (finding["code"], finding["name"]) == ("load.wrong-result", "image_mean")
    assert finding["fix"]["verified"]


@thorough
def test_newer_tensor_names_need_a_newer_release(compat, folder):
    name = "names-of-4.52"
    assert error_of(judge(compat, "0.8.5", name, cwd=folder), name)["code"] == "load.crash"
    assert_passes_with(judge(compat, "0.11.0", name, cwd=folder), name, "images")


@thorough
def test_a_lone_config_is_judged_on_its_images_too(compat, folder, newest, tmp_path):
    config = json.loads((folder / "sound-qwen/config.json").read_text())
    config["vocab_size"] = 512  # A generated tokenizer needs room for the processor's tokens.
    wide = {**config, "hidden_size": 256, "rope_scaling": None}
    wide["vision_config"] = {**config["vision_config"], "out_hidden_size": 256}
    weights = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(folder / "sound-qwen", tmp_path / "no-sections", ignore=weights)
    contents = {"sound": config, "abridged": wide, "no-sections": wide}
    for name, content in contents.items():
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(content))
    run = judge(compat, newest, *contents, cwd=tmp_path)
    assert_passes_with(run, "sound", "images")
    gaps = {gap["name"]: gap["reason"] for gap in run.cell(model="abridged")["not_covered"]}
    assert "has no mrope_section" in gaps["images"]
    # Beside the checkpoint's other files, the config is taken to be whole.
    assert error_of(run, "no-sections")["name"] == "mrope_section"


@thorough
def test_images_that_the_options_switch_off_are_not_sent(compat, folder, tmp_path):
    shutil.copytree(folder / "wrong-merge-size", tmp_path / "model")
    off = ['--option=limit_mm_per_prompt={"image": 0, "video": 0}']
    cell = judge(compat, "0.8.5", "model", cwd=tmp_path, more=off).cell(model="model")
    assert (cell["status"], "images" in cell["covered"]) == ("pass", False)
    assert "images were not compared: the options switch that input off" in cell["details"]["notes"]


def test_audio_with_and_without_an_encoder_decoder(compat, newest):
    names = ["arch:Qwen2AudioForConditionalGeneration", "openai/whisper-tiny"]
    run = judge(compat, newest, *names)
    for name in names:
        assert_passes_with(run, name, "audio")
