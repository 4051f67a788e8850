"""Messages that are traced to their place in the real releases' sources."""

import re

import pytest

from vllm_compat.triage import templates
from vllm_compat.triage.reading.report import Report
from vllm_compat.triage.sentences import CATALOGUES

pytestmark = pytest.mark.published

FRAME = '  File "/env/site-packages/{}", line {}, in {}\n    {}\n'
RANK = "ValueError: LoRA rank 128 is greater than max_lora_rank 32."


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("vl-renamed-weights.zh.md", ["transformers v4.52", "vLLM 0.9.1 or later", "旧名称"]),
        ("tokenizer-saved-by-v5.md", ["from 5.0.0 on", "`tokenizer_class` to `PreTrainedTokenizerFast`"]),
        ("lora-rank-over-limit.txt", ["`--max-lora-rank 64`"]),
        ("removed-flag.txt", ["last in vLLM 0.9.2, and gone from 0.10.0", "`--reasoning-parser` is enough"]),
        ("keyword-too-new.txt", ["0.5.5 is the next release that takes"]),
        ("wrapped-error.txt", ["0.10.0 is the last release that takes `guided_options_request`"]),
        ("schema-ignored.txt", ["`guided_json` is no field", "`structured_outputs.json`"]),
        ("garbage-in-float16.txt", ["does not support float16", "`--dtype bfloat16`", "or float32"]),
        ("service-named-vllm.txt", ["Service called `vllm`", "`enableServiceLinks: false`"]),
        ("adapter-with-head.txt", ["lm_head", "`modules_to_save`", "Merge the adapter into its base"]),
        ("no-chat-template-400.md", ["`--chat-template FILE`", "`/v1/completions`"]),
    ],
)  # fmt: skip
def test_the_reply_leads_with_the_cause_and_the_change(triage, reports, name, words):
    run = triage(reports / name, "--no-run")
    lead = run.reply.partition("### Details")[0]
    assert (run.triage["verdict"], run.triage["questions"]) == ("explained", [])
    assert [word for word in words if word not in lead] == []
    assert lead.startswith("**原因**" if ".zh." in name else "**Cause.**")


@pytest.mark.parametrize(
    ("text", "change"),
    [
        (
            "vllm 0.8.5\nValueError: Total number of attention heads (14) must be divisible by tensor parallel size (4).",
            "a divisor of 14: 1, 2, 7, 14.",
        ),
        (
            "vllm 0.8.5\nValueError: max_lora_rank (24) must be one of (8, 16, 32, 64, 128, 256, 320, 512).",
            "`--max-lora-rank 32`",
        ),
        (
            "vllm 0.36.0\nvllm serve: error: argument --max-lora-rank: invalid choice: 24 (choose from 8, 32)",
            "Choose one of 8, 32.",
        ),
        ("vllm 0.8.5\nERROR 05-01 10:00:00 [core.py:1] " + RANK.partition(": ")[2], "rank 128`"),
        ('vllm 0.8.5 tells me "LoRA rank 128 is greater than max_lora_rank 32." Why?', "rank 128`"),
        ("vllm 0.8.5\nvllm: error: unrecognized arguments: --runner pooling", "Upgrade to vLLM 0.10.1"),
        ("vllm 0.8.5\nvllm: error: unrecognized arguments: --max-modle-len 8", "`--max-model-len`"),
        (
            "vllm 0.8.5\nvllm serve: error: argument --reasoning-parser: invalid choice: 'glm45' (choose from 'granite')",
            "Upgrade to vLLM 0.10.1",
        ),
        (
            "vllm 0.5.1\n"
            + FRAME.format("vllm/config.py", 1420, "_get_and_verify_max_len", 'rope_scaling["type"] != "su"')
            + "KeyError: 'type'",
            "where that line is gone",
        ),
        (
            "vllm 0.8.5, transformers 5.0.0\n"
            + FRAME.format("vllm/transformers_utils/tokenizer.py", 83, "get_cached_tokenizer", "x")
            + FRAME.format("transformers/tokenization_utils_base.py", 1, "__getattr__", "raise y")
            + "AttributeError: GPT2Tokenizer has no attribute all_special_tokens_extended",
            "Install transformers 4.57",
        ),
        (
            "transformers 4.54.0\nValueError: 'aimv2' is already used by a Transformers config, pick another name.",
            "Install transformers 4.53.3",
        ),
        (
            "transformers 4.42.0\nValueError: `rope_scaling` must be a dictionary with two fields, `type` and "
            "`factor`, got {'factor': 8.0, 'low_freq_factor': 1.0}",
            "Upgrade to transformers 4.43.0",
        ),
        ("vllm 0.8.5 has a problem:LoRA rank 128 is greater than max_lora_rank 32.how do I go on?", "rank 128`"),
        (
            "vllm 0.8.5\nKeyError: 'invalid tool call parser: openai (chose from { hermes,llama3_json,phi4_mini_json })'",
            "Upgrade to vLLM 0.10.2",
        ),
        (
            "vllm serve: error: argument --limit-mm-per-prompt: Value video=3 cannot be converted to <function loads>.",
            """--limit-mm-per-prompt '{"video": 3}'""",
        ),
        (
            """vllm 0.5.4: {"message": "[{'type': 'extra_forbidden', 'loc': ('body', 'reasoning_effort'), 'msg': ''}]"}""",
            "Or drop `reasoning_effort`",
        ),
        (
            "vllm 0.4.0\nValueError: Unknown quantization method: bitsandbytes. Must be one of ['awq', 'gptq'].",
            "Install one of vLLM 0.5.0 to 0.27.1.",
        ),
        (
            "vllm 0.11.0\nValueError: LLM.encode() is only supported for pooling models. Try passing `--runner",
            "`--runner pooling`",
        ),
        ('vllm 0.8.5 {"message": "The model does not support Embeddings API"}', "`--task embed`"),
        ('vllm 0.11.0 {"message": "The model does not support Embeddings API"}', "`--convert embed`"),
        ('vllm 0.6.6 {"message": "At most 2 image(s) may be provided in one request."}', "prompt image=3`"),
        ('vllm 0.8.5 {"message": "The model `owl` does not exist."}', "`--served-model-name owl`"),
        ("vllm 0.8.5\nvllm serve /m -q awq\nValueError: Cannot find the config file for awq", "`--quantization awq`"),
        ("vllm 0.8.5\nValueError: vLLM V1 does not support per request user provided logits processors.", "V1=0"),
        ("vllm 0.8.5\nAttributeError: 'AsyncLLM' object has no attribute 'engine'", "`VLLM_USE_V1=0`"),
        ("vllm 0.8.5\nvllm: error: unrecognized arguments: -enforce-eager", "`--enforce-eager`"),
        ("vllm 0.6.3 gives Unexpected keyword argument 'use_beam_search'", "0.6.2 is the last release"),
        ("vllm\nTypeError: OwlTokenizer._pad() got an unexpected keyword argument 'padding_side'", "transformers 4.44.2"),
        (
            "vllm 0.8.5\nTypeError: OpenAIServingChat.__init__() missing 1 required keyword-only argument: "
            "'chat_template_content_format'",
            "Install vLLM 0.6.4.post1",
        ),
        (
            "vllm 0.8.5\nImportError: cannot import name 'LlamaFlashAttention2' from "
            "'transformers.models.llama.modeling_llama'",
            "does not allow transformers 4.47.1",
        ),
        ("vllm 0.7.3\nAttributeError: 'Gemma3Config' object has no attribute 'vocab_size'", "0.8.0 is the first"),
        ("vllm 0.9.1\nValueError: There is no module or parameter named 'base_model' in Owl", "merge_and_unload"),
        ("vllm 0.9.1\nValueError: There is no module or parameter named '_orig_mod' in Owl", "`_orig_mod.` out"),
        ("vllm 0.6.3\nKeyError: 'layers.0.mlp.down_proj.weight.absmax'", "--quantization bitsandbytes"),
        (
            "vllm 0.8.5\nValueError: The model's max seq len (8192) is larger than the maximum number of tokens that "
            "can be stored in KV cache (4096). Try increasing `gpu_memory_utilization` or decreasing",
            "`--max-model-len 4096`",
        ),
        (
            "vllm 0.11.0\nValueError: To serve at least one request with the models's max seq len (40960), (5.00 GiB KV "
            "cache is needed, which is larger than the available KV cache memory (2.50 GiB). Based on the available "
            "memory, the estimated maximum model length is 20480. Try increasing `gpu_memory_utilization` or decreasing "
            "`max_model_len` when initializing the engine.",
            "`--max-model-len 20272`",
        ),
        (
            "vllm 0.11.0\nValueError: Free memory on device (10.0/20.0 GiB) on startup is less than desired GPU memory "
            "utilization (0.8, 16.0 GiB). Decrease GPU memory utilization or reduce GPU memory used by other processes.",
            "`--gpu-memory-utilization 0.5`",
        ),
        ("vllm 0.8.5\nowls.errors.Failed: The request to the owl server came back with this: " + RANK, "rank 128`"),
        (
            """vllm 0.6.6: {"message": "[{'type': 'literal_error', 'loc': ('body', 'tool_choice'), """
            """'msg': 'Input should be none or auto', 'input': 'required'}]"}""",
            "vLLM 0.8.3, the first release that takes `required`",
        ),
        (
            "vllm 0.5.1\nValueError: `rope_scaling` must be a dictionary with two fields, `type` and "
            "`factor`, got {'factor': 8.0, 'low_freq_factor': 1.0}",
            "Upgrade to transformers 4.43.0",
        ),
        (
            "trl 0.25.0\n"
            + FRAME.format("trl/trainer/grpo_trainer.py", 1, "__init__", "raise ImportError(")
            + "ImportError: vLLM is not available and `use_vllm` is set to True. Please install",
            "Please install vLLM with",
        ),
        ("vllm fails:\nImportError:\ncannot import name 'SamplerOutput'\nfrom vllm.sequence", "0.5.5 is the last"),
        (
            "vllm\n> Value error, The checkpoint you are trying to load has model type `qwen3` but Transformers does not",
            "transformers 4.51.0",
        ),
        ("vllm 0.8.5\njinja2.exceptions.TemplateError: Owls may not speak first", "`--chat-template`"),
    ],
)  # fmt: skip
def test_the_change_follows_from_the_source(triage, text, change):
    run = triage(text, "--no-run")
    assert run.triage["verdict"] == "explained"
    assert change in run.triage["fix"]["summary"]


@pytest.mark.parametrize(
    "error",
    [
        "ValueError: The owl rank 64 is greater than the nest allows.",
        "RuntimeError: Engine core initialization failed. See root cause above.",
        "vllm: error: unrecognized arguments: --enable-lora",
        "ValueError: `limit_mm_per_prompt` is only supported for multimodal models.",
        "ValueError: LoRA rank 8 is greater than max_lora_rank 16.",
        "ValueError: Model architectures ['LlamaForCausalLM'] failed to be inspected. Please check the logs.",
        "ValueError: Following weights were not initialized from checkpoint: {'lm_head.weight'}",
        "KeyError: 'layers.0.mlp.down_proj.qweight'",
        "AttributeError: 'LLMEngine' object has no attribute 'model_executor'",
        "WARNING 05-01 10:00:00 [c.py:1] Default sampling parameters have been overridden by the model's Hugging Face",
        "vllm serve m --limit-mm-per-prompt image=2\n"
        "ValueError: `limit_mm_per_prompt` is only supported for multimodal models.",
        'It says "Something that nobody in vLLM has ever written down here".',
    ],
)
def test_a_message_that_shows_no_cause_is_not_explained(triage, error):
    run = triage(f"vllm 0.8.5\n{error}", "--no-run")
    assert (run.triage["verdict"], run.triage["fix"]) == ("needs-info", None)
    assert 1 <= len(run.triage["questions"]) <= 2
    assert not any("Which versions" in question for question in run.triage["questions"])


def test_a_message_that_the_stated_release_lacks_is_only_a_lead(triage):
    error = "ValueError: vLLM V1 does not support per request user provided logits processors."
    run = triage(f"vllm 0.6.3\n{error}", "--no-run")
    assert (run.triage["verdict"], run.triage["fix"]) == ("needs-info", None)
    assert "and not of 0.6.3" in run.reply.partition("### Leads (not confirmed)")[2]


@pytest.mark.parametrize(("release", "leads"), [("0.8.3", 1), ("0.8.5", 0)])
def test_a_models_name_alone_gives_a_lead(triage, release, leads):
    run = triage(f"vllm {release}, model=/data/Qwen3-8B\nRuntimeError: failed", "--no-run")
    assert run.triage["verdict"] == "needs-info"
    assert (
        sum("first release that registers Qwen3For" in lead for lead in run.triage["leads"])
        == leads
    )


def test_a_message_of_few_plain_words_is_found_in_the_stated_release(triage):
    run = triage("vllm 0.36.0\nValueError: max_cpu_loras (2) must be >= max_loras (4).", "--no-run")
    assert (run.triage["cause"][:20], run.triage["questions"]) == ("vLLM 0.36.0 refuses ", [])


def test_a_message_dates_a_report_without_a_version(triage):
    run = triage(RANK, "--no-run")
    assert (run.triage["verdict"], run.triage["questions"]) == ("explained", [])
    assert run.triage["affected"].startswith("vLLM 0.3.0 to ")


@pytest.mark.parametrize(
    ("text", "versions"),
    [
        ("vllm [0.8.5]", ["0.8.5"]),
        ("| vllm | 0.8.5 |", ["0.8.5"]),
        ("### vLLM version\n\n0.8.5", ["0.8.5"]),
        ("vllm fails.\n**Version:** [0.8.5]", ["0.8.5"]),
        ("image: runner:cuda12.8-vllm0.8.5", ["0.8.5"]),
        ("It supports vLLM 0.6.3 only. You have version 0.8.5 installed.", ["0.8.5"]),
        ("vllm fails.\nName: owls\nVersion: 0.8.5", None),
    ],
)
def test_a_version_is_read_wherever_it_is_stated(text, versions):
    assert Report(text).versions.get("vllm") == versions


def test_no_path_and_no_code_in_a_command_is_passed_on():
    words = "--config own --chat-template /a.jinja --worker-cls a.B --max-model-len 8 \\\n --enforce-eager"
    flags = Report(f"vllm serve m {words}").flags
    assert {flag: value for flag, value in flags.items() if value is not None} == {
        "--max-model-len": "8",
        "--enforce-eager": "",
    }


@pytest.mark.parametrize("value", ["bfloat16 ", "bfloat16 --enforce-eager", "bfloat16,half"])
def test_a_valid_choice_is_not_blamed_for_what_follows_it(triage, value):
    refusal = f"argument --dtype: invalid choice: {value!r} (choose from 'half', 'bfloat16')"
    run = triage(f"vllm 0.8.5\nvllm serve: error: {refusal}", "--no-run")
    assert run.triage["verdict"] == "explained"
    assert f"no value `{value!r}` for `--dtype`" in run.triage["cause"]


@pytest.mark.parametrize(("value", "is_passed_on"), [("half, own", True), ("/own/half", False)])
def test_a_refused_choice_is_passed_on_unless_it_is_a_path(triage, tmp_path, value, is_passed_on):
    refusal = f"argument --dtype: invalid choice: {value!r} (choose from 'half')"
    triage(f"vllm 0.8.5\nvllm serve: error: {refusal}", "--no-run")
    scripts = [script.read_text() for script in tmp_path.rglob("command-*.sh")]
    assert any(value in text for text in scripts) == is_passed_on


@pytest.mark.parametrize(("file", "renders"), [("hf.py", True), ("registry.py", False)])
def test_loading_the_tokenizer_is_no_rendering(file, renders):
    text = FRAME.format(f"vllm/renderers/{file}", 1, "f", "g()") + "ValueError: No file found."
    assert templates.is_about_template(Report(text).failures[0]) == renders


def test_the_command_and_the_card_are_rebuilt(triage, reports):
    text = (reports / "does-not-reproduce.txt").read_text()
    run = triage(f"{text}\nGPU 0: Tesla T4\nvllm serve /m -tp 2 --dtype bfloat16", "--no-run")
    cell = run.cells_of_matrix[0]
    assert (cell.for_gpu.source, cell.model.options) == (
        "t4",
        {"tensor_parallel_size": 2, "dtype": "bfloat16"},
    )


@pytest.mark.parametrize(
    "name",
    ["lora-rank-over-limit.txt", "removed-flag.txt", "keyword-too-new.txt", "openrlhf-module.txt"],
)
def test_a_chinese_report_is_answered_in_chinese_too(triage, reports, name):
    run = triage("启动失败了。\n" + (reports / name).read_text(), "--no-run")
    sentences = run.reply.partition("---")[0].split("。")[:-1]
    assert len(sentences) > 1
    assert all(re.search("[\u4e00-\u9fff]", part) and ". " not in part for part in sentences)


@pytest.mark.parametrize("release", ["", "0.20.0"])
def test_a_flag_that_went_and_came_back_is_not_said_to_be_new(triage, release):
    error = "vllm: error: unrecognized arguments: --disable-log-requests"
    cause = triage(f"vllm {release}\n{error}", "--no-run").triage["cause"]
    assert re.fullmatch(
        r"\S+ is last in vLLM \S+ and gone from \S+ It is back from 0.33.0 on.", cause
    )


def test_a_flag_that_came_and_went_is_not_said_to_be_in_every_later_release(triage):
    run = triage("vllm 0.6.3\nvllm: error: unrecognized arguments: --enable-reasoning", "--no-run")
    assert run.triage["cause"] == "`--enable-reasoning` is only in vLLM 0.7.1 to 0.9.2."
    assert run.triage["fix"]["summary"].startswith("Install one of vLLM 0.7.1 to 0.9.2.")


@pytest.mark.parametrize("name", ["lora-rank-over-limit.txt", "removed-flag.txt"])
def test_rewording_changes_neither_the_verdict_nor_the_findings_id(
    triage, reports, monkeypatch, name
):
    before = triage(reports / name, "--no-run").triage
    reworded = {id: f"Well. {text}" for id, text in CATALOGUES["en"].items()}
    monkeypatch.setitem(CATALOGUES, "en", reworded)
    after = triage(reports / name, "--no-run").triage
    assert after["cause"] != before["cause"]
    assert before["finding"]
    assert (after["verdict"], after["finding"]) == (before["verdict"], before["finding"])
