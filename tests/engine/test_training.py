"""The served prompt is held against the ids that the trainer's own code trains on."""

import json
import os
import subprocess

import pytest
import silent_faults

from vllm_compat.checks.model.miniature.reference import cutoff_for, release_for
from vllm_compat.inputs import hub
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request
from vllm_compat.runtime.environments.overlay import build_overlay

CODE = "template.differs-from-training"
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}END\n{% endfor %}"
CHATML = TURNS.replace("END", "<|im_end|>")
ASKING = "{% if add_generation_prompt %}<|im_start|>assistant\nMORE{% endif %}"
PLAIN = CHATML + ASKING.replace("MORE", "")
SYSTEM = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
SPACED = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
SPACED += "{% if add_generation_prompt %}assistant: {% endif %}"
OTHER_END = TURNS.replace("END", "<|endoftext|>") + ASKING.replace("MORE", "")
# The served template, the trained one, and words of the fix.
CASES = {
    "same": (PLAIN, PLAIN, None),
    "system-prompt-lost": (PLAIN, SYSTEM + PLAIN, "the trainer's system prompt, 'Be kind.'"),
    "system-prompt-added": (SYSTEM + PLAIN, PLAIN, "writes what the trainer did"),
    "bos-lost": (PLAIN, "{{ bos_token }}" + PLAIN, "writes what the trainer did"),
    "generation-prompt-lost": (CHATML, PLAIN, "writes what the trainer did"),
    "no-template": (None, PLAIN, "writes what the trainer did"),
    "space-at-the-end": (SPACED, SPACED, "writes what the trainer did"),
    "empty-thinking": (
        CHATML + ASKING.replace("MORE", "{{ '<think>\n\n</think>' if not enable_thinking }}"),
        PLAIN,
        '"enable_thinking": true',
    ),
    "never-stops": (OTHER_END, OTHER_END, '"eos_token_id": [2, 0]'),
}


@pytest.fixture(scope="module")
def run(compat, tmp_path_factory):
    root, entries = tmp_path_factory.mktemp("training"), []
    for name, (served, trained, _) in CASES.items():
        folder = silent_faults.write(root, "chat-sound").rename(root / name)
        silent_faults.edit(folder / "tokenizer_config.json", chat_template=served)
        (root / f"{name}.jinja").write_text(trained)
        entries.append(f'{{id = "{name}", trained_with = "trl:{name}.jinja"}}')
    (root / "matrix.toml").write_text(f'checks = "load"\nmodels = [{", ".join(entries)}]')
    return compat("run", root / "matrix.toml", "--vllm", "0.8.5")


def test_the_trained_template_passes(run):
    cell = run.cell(model="same")
    assert (cell["status"], cell["findings"]) == ("pass", [])
    assert "training-prompt" in cell["covered"]


@pytest.mark.parametrize("name", [name for name in CASES if name != "same"])
def test_another_prompt_or_ending_fails_with_a_tried_fix(run, name):
    (finding,) = run.findings(run.cell(model=name))
    assert (finding["code"], finding["severity"], finding["fix"]["verified"]) == (
        CODE,
        "error",
        True,
    )
    assert CASES[name][2] in finding["fix"]["summary"]
    template = (run.out / finding["fix"]["script"]).with_name("trained.jinja")
    assert template.exists() == ("trained.jinja" in finding["fix"]["serve"])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["system-prompt-lost", "empty-thinking", "never-stops"])
def test_its_scripts_do_what_they_say(run, name):
    (finding,) = run.findings(run.cell(model=name))
    run.assert_reproduces(finding)
    run.assert_fix_works(finding)


@pytest.mark.thorough
def test_the_template_of_a_fix_passes_when_it_is_served(run, compat):
    (finding,) = run.findings(run.cell(model="system-prompt-added"))
    assert finding["fix"]["serve"].endswith("--chat-template trained.jinja")
    template = (run.out / finding["fix"]["script"]).with_name("trained.jinja")
    (template.parent / "plain.jinja").write_text(PLAIN)
    given = "--template", template, "--trained-with", f"trl:{template.parent}/plain.jinja"
    assert compat("run", "--model", silent_faults.CHAT, "--vllm", "0.8.5", *given).status == 0


CONVERSATION = [
    {"role": "user", "content": "Is rain wet?"},
    {"role": "assistant", "content": "Yes."},
]
ONE_STEP = {"max_steps": 1, "use_cpu": True, "report_to": "none", "per_device_train_batch_size": 1}
OWN_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
PROGRAMS = {
    "llamafactory": """
sys.modules["kernels"] = None
from llamafactory.train.tuner import run_exp
tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
info = {"file_name": "chat.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
json.dump({"chat": info}, open("dataset_info.json", "w"))
run_exp(dict(model_name_or_path=model, dataset="chat", dataset_dir=".", do_train=True, finetuning_type="full",
    save_strategy="no", **settings))
""",
    "ms-swift": """
from swift import SftArguments, sft_main
sft_main(SftArguments(model=model, model_type="llama", dataset=["chat.jsonl"], tuner_type="full", add_version=False,
    torch_dtype="float32", save_only_model=True, check_model=False, dataloader_num_workers=0, **settings))
""",
    "trl": """
import datasets, trl
data = datasets.load_dataset("json", data_files="chat.jsonl")["train"]
trainer = trl.SFTTrainer(model, trl.SFTConfig(bf16=False, save_strategy="no", **settings), train_dataset=data)
trainer.train()
trainer.save_model()
""",
}
# Each trainer's settings for the model's own template, and for another.
TRAININGS = {
    "llamafactory": ({}, {"template": "llama3", "resize_vocab": True}),
    "ms-swift": ({"template": "chatml", "system": OWN_SYSTEM}, {"template": "llama"}),
    "trl": ({}, {"chat_template_path": "other.jinja"}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("trainer", TRAININGS)
def test_a_real_trainer_s_output_needs_no_flag(compat, newest, tmp_path, trainer):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": CONVERSATION}))
    (tmp_path / "other.jinja").write_text(
        TURNS.replace("END", "<end>") + ASKING.replace("MORE", "")
    )
    model, release = hub.find(silent_faults.CHAT).folder(True), release_for(trainer, None)
    program = f"import json, sys\nmodel, settings = json.loads(sys.argv[1])\n{PROGRAMS[trainer]}"
    with building.use(Request(newest), print, "cpu") as environment:
        wanted, cutoff = [f"{trainer}=={release.version}"], cutoff_for(environment, release)
        overlay = build_overlay(environment, wanted, cutoff, is_large=True)
        variables = {"PYTHONPATH": str(overlay.folder), "HF_HUB_OFFLINE": "1", "USE_HF": "1"}
        variables |= {"HF_HOME": str(tmp_path), "MODELSCOPE_CACHE": str(tmp_path)}
        for name, settings in zip(("own", "other"), TRAININGS[trainer], strict=True):
            given = json.dumps([str(model), {**ONE_STEP, **settings, "output_dir": name}])
            command = [environment.python, "-c", program, given]
            subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True)
    folders = [next(tmp_path.glob(f"{name}/**/config.json")).parent for name in ("own", "other")]
    run = compat("run", *(f"--model={f}" for f in folders), "--check", "load", "--vllm", newest)
    own, other = run.results["cells"]
    assert (own["status"], own["findings"]) == ("pass", [])
    # LLaMA-Factory's command line does not record a template, so that pass is partial.
    assert (
        ("training-prompt" in own["covered"])
        == (trainer != "llamafactory")
        != bool(own["not_covered"])
    )
    finding = run.findings(other, code=CODE, severity="error")[0]
    run.assert_reproduces(finding)
    run.assert_fix_works(finding)
