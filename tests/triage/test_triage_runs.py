"""Reports reproduced on real vLLM. Verdicts that other tests have reached are reused."""

import json
import zipfile
from pathlib import Path

import pytest

from vllm_compat.inputs.clients import find_client
from vllm_compat.inputs.model_lookup import find_model

pytestmark = pytest.mark.engine


@pytest.fixture
def triaged(compat, reports):
    def run(name, *options):
        ran = compat("triage", reports / name, "--device", "cpu", *options, fresh=False)
        ran.triage, ran.reply = ran.results["triage"], (ran.out / "reply.md").read_text()
        findings = {finding["id"]: finding for finding in ran.results["findings"]}
        ran.finding = findings.get(ran.triage["finding"])
        return ran

    return run


@pytest.mark.thorough
def test_a_reward_model_behind_a_client(triaged):
    run = triaged("reward-model.zh.txt")
    assert run.triage["packages"] == {"vllm": "0.8.5", "ms-swift": "3.4.0"}
    assert (run.status, run.triage["verdict"], run.triage["layer"]) == (1, "reproduced", "client")
    assert run.finding["error"] == "AttributeError: 'NoneType' object has no attribute 'dimensions'"
    assert "### Verified fix" in run.reply
    assert "PoolerConfig(softmax=False)" in run.reply
    run.assert_fix_works(run.finding)


@pytest.mark.thorough
def test_the_same_crash_with_no_version_and_no_client_named(triaged):
    run = triaged("no-versions.txt")
    assert run.triage["packages"] == {"vllm": "0.8.5"}
    assert (run.triage["verdict"], run.triage["layer"]) == ("reproduced", "client")
    assert run.triage["fix"]["verified"]


@pytest.mark.thorough
def test_a_cut_off_traceback_gets_its_end_and_the_matrix_reruns(triaged, compat):
    run = triaged("export-cut-off.txt")
    error = 'TypeError: can only concatenate str (not "NoneType") to str'
    assert (run.triage["verdict"], run.triage["layer"]) == ("reproduced", "template")
    assert run.triage["error"] == error
    assert error in run.reply
    assert "in the exported template, and not in vLLM" in run.reply
    again = compat("run", run.out / "matrix.toml", "--device", "cpu", fresh=False)
    assert run.finding["id"] in again.cell(check="template")["findings"]


def test_the_reporters_own_source_is_run(triaged, reports, tmp_path):
    report = tmp_path / "report.txt"
    report.write_text((reports / "own-wrapper.txt").read_text().replace("0.5.4", "0.5.3"))
    with zipfile.ZipFile(find_client("llamafactory==0.9.0", tmp_path).location) as wheel:
        wheel.extractall(tmp_path)
    engine = tmp_path / "llamafactory/chat/vllm_engine.py"
    before, chat, after = engine.read_text().partition("async def chat(")
    engine.write_text(before + chat + after.replace('video: Optional["VideoInput"] = None,', "", 1))
    run = triaged(report, "--client", tmp_path)
    assert (run.triage["verdict"], run.triage["layer"]) == ("reproduced", "client")
    runnable = run.cell(check="load", client=str(tmp_path))
    assert [finding["error"] for finding in run.findings(runnable)] == [run.triage["error"]]


def test_a_line_of_the_reporters_script_is_tried_in_the_release(triaged):
    run = triaged("own-script-keyword.txt")
    assert run.triage["verdict"] == "reproduced"
    assert run.finding["details"]["confirmation"] == "confirmed on 0.8.5"


def test_a_fault_that_the_set_up_does_not_have(triaged):
    run = triaged("does-not-reproduce.txt")
    assert (run.status, run.triage["verdict"], run.triage["layer"]) == (0, "not-reproduced", None)
    assert run.cell(check="load")["status"] == "pass"


@pytest.mark.thorough
def test_a_flag_that_was_not_rebuilt_is_asked_about(triaged, reports, tmp_path):
    text = (reports / "does-not-reproduce.txt").read_text()
    (tmp_path / "report.txt").write_text(f"{text}\nvllm serve /m --port 1 --cpu-offload-gb 900")
    triage = triaged(tmp_path / "report.txt").triage
    assert triage["verdict"] == "needs-info"
    assert "Does it also fail without `--cpu-offload-gb`?" in triage["questions"]


def test_a_refused_flag_is_put_to_the_releases_parser(compat, tmp_path):
    text = "vllm 0.8.5\nvllm serve m --dtype bflaot16\nvllm serve: error: argument --dtype: invalid choice: 'bflaot16'"
    (tmp_path / "report.txt").write_text(text)
    triage = compat("triage", tmp_path / "report.txt", "--device=cpu").results["triage"]
    assert (triage["verdict"], triage["fix"]["verified"]) == ("reproduced", True)
    assert triage["fix"]["serve"] == "vllm serve YOUR_MODEL --dtype bfloat16"


@pytest.fixture
def refused(compat, tmp_path):
    def run(flags, file, function, error):
        lines = [
            "vllm 0.8.5 on a Tesla T4",
            f"vllm serve HuggingFaceTB/SmolLM2-135M-Instruct {flags}",
        ]
        lines += [f'  File "/v/site-packages/vllm/{file}", line 1, in {function}', error]
        (tmp_path / "report.txt").write_text("\n".join(lines))
        return compat("triage", tmp_path / "report.txt", "--device=cpu").results["triage"]

    return run


@pytest.mark.thorough
def test_a_refusal_is_quoted_and_mended_by_leaving_its_flag_out(refused):
    error = "Cannot find the config file for awq"
    place = "model_executor/model_loader/weight_utils.py", "get_quant_config"
    triage = refused("--max-model-len 64 --quantization awq", *place, f"ValueError: {error}")
    assert (triage["verdict"], error in triage["cause"]) == ("reproduced", True)
    assert triage["fix"] == {"summary": "Leave out `--quantization`.", "verified": True}


@pytest.mark.thorough
def test_the_reports_card_is_rehearsed(refused):
    error = (
        "ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0. "
        "Your Tesla T4 GPU has compute capability 7.5. You can use float16 instead by explicitly "
        "setting the `dtype` flag in CLI, for example: --dtype=half."
    )
    triage = refused("--dtype bfloat16", "worker/worker.py", "_check_if_gpu_supports_dtype", error)
    assert (triage["verdict"], triage["fix"]["verified"]) == ("reproduced", True)
    assert triage["fix"]["serve"].endswith("--dtype float16")


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def told(triaged, tmp_path):
    def run(text):
        (tmp_path / "report.txt").write_text(text)
        return triaged(tmp_path / "report.txt")

    return run


@pytest.mark.thorough
def test_an_adapter_is_rebuilt_from_what_the_report_says_of_it(triaged):
    run = triaged("lora-rank-over-limit.txt")
    assert run.triage["verdict"] == "reproduced"
    assert "`--max-lora-rank 64`" in run.reply


def test_an_adapter_that_is_only_a_config_runs_on_an_architecture(compat, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 8}')
    words = "--model=arch:Qwen2ForCausalLM", f"--adapter={tmp_path}/adapter", "--vllm=0.8.5"
    run = compat("run", *words, "--check=load", "--device=cpu", fresh=False)
    (cell,) = [cell for cell in run.results["cells"] if cell["adapter"]]
    assert (cell["status"], "arithmetic" in cell["covered"]) == ("pass", True)
    assert "adapter-load" in [gap["name"] for gap in cell["not_covered"]]


def test_an_ignored_field_is_sent_to_the_releases_server(told, reports):
    run = told((reports / "schema-ignored.txt").read_text().replace("0.23.0", "0.36.0"))
    assert (run.triage["verdict"], run.finding["name"]) == ("explained", "guided_json")
    assert run.cell(check="requests")["status"] == "fail"
    assert "json" in run.triage["fix"]["request"]["structured_outputs"]


@pytest.mark.parametrize(
    ("complaint", "verdict"),
    [("The tool calls are always empty.", "explained"), ("It never stops.", "needs-info")],
)
def test_a_symptom_selects_among_the_findings_and_makes_none(told, complaint, verdict):
    flags = "--enable-auto-tool-choice --tool-call-parser hermes"
    run = told(f"{complaint}\nvllm 0.8.5\nvllm serve {SMOL} {flags}")
    assert run.triage["verdict"] == verdict
    assert ("silently loses tool" in run.triage["cause"]) == (verdict == "explained")


@pytest.mark.parametrize(("share", "verdict"), [(0.01, "explained"), (0.9, "out-of-scope")])
def test_a_lack_of_memory_gets_the_rehearsals_smallest_change(told, share, verdict):
    run = told(
        "INFO 05-01 10:00:00 [api_server.py:1] vLLM API server version 0.8.5\n"
        f"INFO 05-01 10:00:00 [api_server.py:2] args: Namespace(model_tag='{SMOL}', dtype='half', "
        f"gpu_memory_utilization={share})\nGPU 0: Tesla T4\ntorch.OutOfMemoryError: CUDA out of memory."
    )
    assert run.triage["verdict"] == verdict
    assert ("--gpu-memory-utilization 0.95" in run.reply) == (verdict == "explained")


@pytest.mark.parametrize(
    ("eos", "verdict"), [("<|endoftext|>", "explained"), ("<|im_end|>", "needs-info")]
)
@pytest.mark.thorough
def test_a_model_that_never_stops(told, request, eos, verdict):
    files = {name: path.read_bytes() for name, path in find_model(SMOL, Path()).small_files.items()}
    files["generation_config.json"] = {"eos_token_id": 0}
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    settings = {
        "chat_template": "{% for m in messages %}" + turn + "{% endfor %}",
        "eos_token": eos,
    }
    files["tokenizer_config.json"] = json.loads(files["tokenizer_config.json"]) | settings
    request.getfixturevalue("mock_hub").publish(files)
    run = told("My model never stops.\nvllm 0.8.5\nvllm serve org/model")
    assert run.triage["verdict"] == verdict
    assert (run.finding and run.finding["code"]) == (
        "template.no-stop" if verdict == "explained" else None
    )
