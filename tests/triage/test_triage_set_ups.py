"""Reports without an error, and what of a report's set-up reaches the matrix."""

import json

import pytest

pytestmark = pytest.mark.published

CHAT = '{"model": "base", "messages": [{"role": "user", "content": "Hi"}]%s}'
LORA = "vllm serve base --enable-lora --lora-modules mine=/a"


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("vllm 0.12.0 ignores my regex.\n" + CHAT % ', "guided_regex": "a+"', "`structured_outputs.regex`"),
        ("vllm 0.12.0: guided_choice has no effect", "`structured_outputs.choice`"),
        ("vllm 0.8.5 ignores my schema.\n" + CHAT % ', "structured_outputs": {}', "Upgrade to vLLM 0.11.0"),
        ("vllm 0.9.2 ignores enable_thinking.\n" + CHAT % ', "enable_thinking": false', "`chat_template_kwargs."),
        ("vllm 0.9.2: max_new_tokens is ignored.\n" + CHAT % ', "max_new_tokens": 9', "as `max_tokens`"),
        ("vllm 0.20.0: reasoning_content is always empty", "Read `reasoning`"),
        ("VLLM_USE_V1 has no effect in vllm 0.12.0", "Install vLLM 0.11.0"),
        (f"vllm 0.8.5: my adapter has no effect.\n{LORA}\n" + CHAT % "", "Send `mine`"),
        ("vllm 0.8.5 gives truncated answers.\nllm.generate(prompts)", "Pass `max_tokens`"),
        ('vllm 0.8.0 gives empty output.\nLLM("/m/gemma-2-9b-it", dtype="half")', "`--dtype bfloat16`"),
    ],
)  # fmt: skip
def test_a_fault_that_shows_as_the_symptom_is_the_cause(triage, text, change):
    run = triage(text, "--no-run")
    assert (run.triage["verdict"], run.triage["questions"]) == ("explained", [])
    assert change in run.triage["fix"]["summary"]


@pytest.mark.parametrize(
    "text",
    [
        "vllm 0.11.0 ignores my regex.\n" + CHAT % ', "guided_regex": "a+"',
        "vllm ignores my regex.\n" + CHAT % ', "guided_regex": "a+"',
        "vllm 0.12.0 gives garbage.\n" + CHAT % ', "guided_regex": "a+"',
        "vllm 0.12.0 ignores my prompt.\n" + CHAT % ', "trace_tag": 1',
        "vllm 0.10.0: reasoning_content is always empty",
        "VLLM_USE_V1 has no effect in vllm 0.9.2",
        f"vllm 0.8.5: my adapter has no effect.\n{LORA}\n" + (CHAT % "").replace("base", "mine"),
        "vllm 0.8.5 gives truncated answers.\nllm.generate(prompts, SamplingParams(max_tokens=99))",
        "vllm 0.8.5 gives garbage.\nvllm serve /m/gemma-3-4b-it --dtype bfloat16",
        "vllm 0.8.5 gives garbage.\nvllm serve /m/Llama-3-8B --dtype float16",
        "vllm 0.8.5 is slow.\nvllm serve /m/gemma-3-4b-it --dtype float16",
    ],
)
def test_a_symptom_makes_no_cause(triage, text):
    run = triage(text, "--no-run")
    assert (run.triage["verdict"], run.triage["fix"]) == ("needs-info", None)


def test_a_question_is_for_what_the_report_lacks_and_has_its_command(triage):
    run = triage("Tool calls are not parsed.\nvllm 0.8.5\nvllm serve /m/Qwen2.5-7B", "--no-run")
    first, second = run.triage["questions"]
    assert "`vllm-compat run --model MODEL_FOLDER --vllm 0.8.5 --tool-parser auto`" in first
    assert "`curl`" in second


def test_the_matrix_has_the_dtype_the_request_and_the_adapter(triage, reports):
    def cells(name):
        return triage(reports / name, "--no-run").cells_of_matrix

    assert any(
        c.model and c.model.options.get("dtype") == "float16"
        for c in cells("garbage-in-float16.txt")
    )
    assert any(
        c.requests and "guided_json" in c.requests.requests[0].body
        for c in cells("schema-ignored.txt")
    )
    adapters = [c.model.own_adapter for c in cells("adapter-with-head.txt") if c.model]
    assert ["lm_head"] in [adapter.config["modules_to_save"] for adapter in adapters if adapter]


def test_no_code_and_no_address_of_a_report_reaches_a_cell(triage):
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/owl.png"}}
    body = {
        "messages": [{"role": "user", "content": [image]}],
        "chat_template": "{{ owl }}",
        "chat_template_kwargs": {"chat_template": "{{ owl }}"},
        "logits_processors": ["owl.run"],
        "guided_json": {"$ref": "http://127.0.0.1:9/owl.json"},
    }
    command = "VLLM_PLUGINS=owl vllm serve /m/Llama-3-8B --trust-remote-code --worker-cls owl.W"
    run = triage(f"vllm 0.8.5 ignores it.\n{command}\n{json.dumps(body)}", "--no-run")
    inputs = [*run.out.glob("requests-*"), *run.out.glob("command-*"), run.out / "matrix.toml"]
    assert len(inputs) == 3
    assert not any("owl" in path.read_text() for path in inputs)
    assert not any(
        c.model and c.model.options.get("trust_remote_code") for c in run.cells_of_matrix
    )
