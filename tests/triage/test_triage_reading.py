import contextlib
from pathlib import Path

import pytest

from vllm_compat.core.errors import UsageError
from vllm_compat.triage.intake import decode
from vllm_compat.triage.reading.frames import frame_at
from vllm_compat.triage.reading.report import Report
from vllm_compat.triage.reading.text import redact

REPORTS = Path(__file__).parent / "reports"
HEADER = "Traceback (most recent call last):\n"
CAUSE = "\n\nThe above exception was the direct cause of the following exception:\n\n"
CONTEXT = "\n\nDuring handling of the above exception, another exception occurred:\n\n"


def frame(file, function="run", code="go()"):
    return f'  File "/v/site-packages/{file}", line 7, in {function}\n    {code}\n'


def errors(text):
    return [str(failure.error) for failure in Report(text).failures]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("vllm=0.8.5, transformer 4.44.0", {"vllm": ["0.8.5"], "transformers": ["4.44.0"]}),
        ("环境：vLLM版本是０.８.５，swift＝3.4.0。", {"vllm": ["0.8.5"], "ms-swift": ["3.4.0"]}),
        ("用的是0.8.5版本的vllm", {"vllm": ["0.8.5"]}),
        ("vLLM Version    : 0.9.1.dev12+g1a2b3c4 (git sha: 1a2b)", {"vllm": ["0.9.1.dev12+g1a2b3c4"]}),
        ("vLLM Version: 0.5.4@4db5176d9758", {"vllm": ["0.5.4"]}),
        ("PyTorch version: 2.6.0+cpu\n[pip3] transformers==4.51.3", {"torch": ["2.6.0+cpu"], "transformers": ["4.51.3"]}),
        ("- `llamafactory` version: 0.9.1.dev0", {"llamafactory": ["0.9.1.dev0"]}),
        ("LLaMA Factory v0.8.3", {"llamafactory": ["0.8.3"]}),
        ("Name: vllm\nVersion: 0.6.3.post1", {"vllm": ["0.6.3.post1"]}),
        ("| lm_eval | 0.4.9.1 |", {"lm-eval": ["0.4.9.1"]}),
        ("docker run vllm/vllm-openai:v0.11.0 --model x", {"vllm": ["0.11.0"]}),
        ("vllm @ file:///w/vllm-0.8.5+cu118-cp38-abi3-linux_x86_64.whl", {"vllm": ["0.8.5+cu118"]}),
        ("INFO Initializing a V1 LLM engine (v0.11.0) with config", {"vllm": ["0.11.0"]}),
        ("vllm 0.6.2 works, vllm 0.8.5 does not.", {"vllm": ["0.8.5"]}),
        ("It worked with vllm 0.6.2 but fails with 0.8.5.", {"vllm": ["0.8.5"]}),
        ("I upgraded vllm from 0.6.2 to 0.8.5", {"vllm": ["0.8.5"]}),
        ("vllm 0.6.2 升级到 0.8.5 之后报错", {"vllm": ["0.8.5"]}),
        ("Is vllm 0.6.2 needed?\n\nvllm    0.8.5", {"vllm": ["0.8.5", "0.6.2"]}),
        ("vllm>=0.4.3, vllm 0.8.x, trl<0.9", {}),
        ("vllm-flash-attn 2.6.1\nsentence-transformers 3.0.1\ntorchvision 0.21.0", {}),
    ],
)  # fmt: skip
def test_versions(text, expected):
    assert Report(text).versions == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("vllm serve a/b --revision refs/pr/3 --port 80", {"revision": "refs/pr/3"}),
        ("LLM('a/b', tokenizer_revision='v1.0')", {"tokenizer_revision": "v1.0"}),
        ("config: revision=12fd25f, tokenizer_revision=None, seed=0", {"revision": "12fd25f"}),
        ("non-default args: {'revision': 'step-9'}", {"revision": "step-9"}),
        ("Revision=21767\nthe latest revision fails --code-revision a", {}),
    ],
)
def test_revisions(text, expected):
    assert Report(text).revisions == expected


def test_the_version_of_any_package_in_a_traceback_is_read():
    text = f"my-server==1.2.0\nprivate-thing==3.0\n{frame('my_server/app.py')}KeyError: 'a'"
    assert Report(text).versions == {"my-server": ["1.2.0"]}


@pytest.mark.parametrize(
    ("path", "file", "package"),
    [
        ("/usr/local/lib/python3.12/dist-packages/vllm/a.py", "vllm/a.py", "vllm"),
        ("C:\\Users\\li\\env\\Lib\\site-packages\\trl\\a.py", "trl/a.py", "trl"),
        ("/work/vllm/vllm/engine/a.py", "vllm/engine/a.py", "vllm"),
        ("/work/verl/utils/vllm/a.py", "verl/utils/vllm/a.py", "verl"),
        ("/work/ms-swift/swift/llm/a.py", "swift/llm/a.py", "swift"),
        ("/opt/conda/envs/vllm/lib/python3.10/asyncio/tasks.py", "tasks.py", "python"),
        ("/home/swift/secret-project/serve.py", "serve.py", None),
    ],
)
def test_paths(path, file, package):
    found = frame_at(path, 1, "f")
    assert (found.file, found.package) == (file, package)


def test_the_root_of_a_chain_is_the_one_that_the_worker_would_name():
    inner, outer = f"{HEADER}{frame('vllm/a.py')}KeyError: 'a'", f"{HEADER}{frame('vllm/b.py')}"
    (failure,) = Report(f"{inner}{CAUSE}{outer}RuntimeError: it died").failures
    assert str(failure.error) == "KeyError: 'a'"
    assert [f.file for f in failure.frames] == ["vllm/b.py", "vllm/a.py"]
    assert errors(f"{inner}{CONTEXT}{outer}ValueError: no such type") == [
        "ValueError: no such type"
    ]
    assert errors(f"{inner}{CONTEXT}{outer}ValueError") == ["KeyError: 'a'"]


def test_exceptions_in_code_and_in_warnings_are_not_the_error():
    logged = f"{HEADER}{frame('vllm/a.py')}ImportError: optional".splitlines()
    warning = "".join(f"WARNING 05-14 09:12:03 [x.py:3] {line}\n" for line in logged)
    text = (
        f"{warning}{HEADER}{frame('vllm/b.py', code='raise NotImplementedError')}AssertionError\n"
    )
    assert errors(text) == ["AssertionError"]


def test_the_error_inside_pydantics_is_taken_out():
    text = (
        f"{frame('pydantic/a.py')}pydantic_core._pydantic_core.ValidationError: 1 validation error "
        "for ModelConfig\n  Value error, It is not supported. [type=value_error, input_value=1]"
    )
    (failure,) = Report(text).failures
    assert (str(failure.error), failure.lacks_inner_frames) == (
        "ValueError: It is not supported.",
        True,
    )


@pytest.mark.parametrize(
    "text",
    [
        "File ~/v/site-packages/vllm/a.py:7, in LLM.run(self, x)\n      6 y = 1\n----> 7 go()\n\nKeyError: 'a'",
        "│ /v/site-packages/vllm/a.py:7 in run │\n│   6 │ y = 1 │\n│ ❱ 7 │   go()   │\n╰───╯\nKeyError: 'a'",
        "../v/site-packages/vllm/a.py:7: in run\n    go()\nE   KeyError: 'a'",
    ],
    ids=["ipython", "rich", "pytest"],
)  # fmt: skip
def test_other_printers(text):
    assert Report(text).failures == Report(f"{frame('vllm/a.py')}KeyError: 'a'").failures


def test_a_title_completes_a_traceback_that_is_cut_off():
    (failure,) = Report(f"`KeyError: 'a'` at start\n\n{HEADER}{frame('vllm/a.py')}").failures
    assert (str(failure.error), failure.lacks_inner_frames) == ("KeyError: 'a'", True)


def test_commands_and_yaml():
    report = Report(
        "vllm serve /data/Qwen2.5-7B --task=classify --worker-cls evil.Worker -tp 4\n"
        "model_name_or_path: THUDM/glm-4-9b-chat\ntemplate: glm4\nnum_labels: 2\n"
        'Later: config.json has "architectures": ["ChatGLMModel"]'
    )
    assert report.models[:2] == ["/data/Qwen2.5-7B", "THUDM/glm-4-9b-chat"]
    assert report.options == {"task": "classify", "worker_cls": None, "tensor_parallel_size": "4"}
    assert report.not_rebuilt == ["several GPUs"]
    assert (report.template, report.labels, report.architectures) == ("glm4", 2, ["ChatGLMModel"])


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve m --dtype float16 --max_model_len=64",
        'CMD ["python3", "-m", "vllm.entrypoints.openai.api_server", "--dtype", "float16", "--max-model-len", "64"]',
        'args:\n  - --dtype\n  - "float16"\n  - "--max-model-len"\n  - "64"\nports:',
        'LLM(model=path(1), dtype="float16", max_model_len=64, quantization=args.q)',
        "INFO 05-01 10:00:00 [utils.py:1] non-default args: {'dtype': 'float16', 'max_model_len': 64}",
        "args: Namespace(dtype='float16', kv_cache_dtype='auto', max_model_len=64, enable_lora=False)",
        "Initializing a V1 LLM engine (v0.8.5) with config: dtype=torch.float16, max_seq_len=64, seed=0",
        "swift infer --dtype float16 --max_model_len 64\nValueError: Try `--runner pooling` for this model.",
    ],
)
def test_options_wherever_they_are_given(text):
    assert Report(text).options == {"dtype": "float16", "max_model_len": "64"}


@pytest.mark.parametrize(
    ("text", "card"),
    [
        ("GPU 0: NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("GPU 0: NVIDIA A100 80GB PCIe", "a100"),
        ("on one L40S", "l40s"),
        ("2x RTX 4090", "8.9:23.6"),
        ("Tesla V100-PCIE-16GB", "7.0:15.8"),
        ("Tesla T4. GPU 0 has a total capacity of 14.58 GiB", "t4"),
        ("the current vLLM instance can use total_gpu_memory (23.69GiB)", "8.0:23.7"),
        ("the GPU is fine, see port 4090a and flan-t4", None),
    ],
)
def test_cards(text, card):
    assert Report(text).card == card


@pytest.mark.parametrize(
    "text",
    [
        """curl http://h:8000/v1/completions -d '{"prompt": "Hi", "echo": true, "seed": -1}'""",
        'client.completions.create(prompt="Hi", echo=True, extra_body={"seed": -1})',
    ],
)
def test_requests(text):
    assert Report(text).requests == [("completions", {"prompt": "Hi", "echo": True, "seed": -1})]


@pytest.mark.parametrize(
    ("text", "symptoms"),
    [
        ("The model never stops.", ["never-stops"]),
        ("对话无法停止", ["never-stops"]),
        ("All I get is gibberish", ["garbage"]),
        ("My schema is ignored", ["ignored"]),
        ("The tool call ends up in content", ["tool-calls"]),
        ("Scores differ from transformers'", ["differs"]),
        (
            "It is slow.\n```\ngarbage is ignored\n```\nWARNING 05-01 10:00:00 output is truncated",
            [],
        ),
    ],
)
def test_symptoms_are_the_reporters_own_words(text, symptoms):
    assert Report(text).symptoms == symptoms


def test_an_error_that_another_library_wraps_is_taken_out():
    inner = "LLM.chat() got an unexpected keyword argument 'owl'"
    (failure,) = Report(f"{frame('agents/a.py')}AgentError: In step 1:\\n{inner}, sorry").failures
    assert (str(failure.error), failure.raiser) == (f"TypeError: {inner}", None)
    assert Report("I think it has no attribute like that").failures == []


def test_the_architectures_that_an_error_lists_as_supported_are_not_the_reporters():
    listed = "['AquilaForCausalLM', 'BloomForCausalLM', 'GemmaForCausalLM', 'LlamaForCausalLM']"
    report = Report(f"Qwen3ForCausalLM is not supported. Supported: {listed}")
    assert report.architectures == ["Qwen3ForCausalLM"]


def test_messages_are_read_as_literals_and_never_evaluated():
    message = {"role": "user", "content": "a ] b"}
    assert Report(f"messages = [{message}]").conversations == [{"messages": [message]}]
    assert Report("[{'role': 'user', 'content': str(1)}]").conversations == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "gb18030"])
def test_encodings(encoding):
    text = (REPORTS / "reward-model.zh.txt").read_text(encoding="utf-8")
    assert vars(Report(decode(text.replace("\n", "\r\n").encode(encoding)))) == vars(Report(text))


def test_a_stray_byte_does_not_turn_utf8_into_another_encoding():
    text = (REPORTS / "reward-model.zh.txt").read_text(encoding="utf-8")
    with pytest.raises(UsageError, match="save it as UTF-8"):
        decode(text.encode() + b"\xe4")


@pytest.mark.parametrize("path", sorted(REPORTS.iterdir()), ids=lambda path: path.name)
def test_every_report_is_read_as_it_is_and_a_stray_byte_in_a_log_does_no_harm(path):
    text = path.read_text(encoding="utf-8")
    assert decode(text.encode()) == text
    if text.isascii():
        with contextlib.suppress(UsageError):  # A short text may be refused, with the advice.
            assert Report(decode(text.encode() + b"\n\xe4\n")).failures == Report(text).failures


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/li/m and /mnt/nas/home/li/m and /root/m", "~/m and ~/m and ~/m"),
        ("C:\\Users\\li\\m or /Users/li/m", "~\\m or ~/m"),
        ("hf_" + "a1" * 17, "[hidden]"),
        ("HF_TOKEN=abcd1234 --api-key abcd1234", "HF_TOKEN=[hidden] --api-key [hidden]"),
        ("Authorization: Bearer abcd1234", "Authorization: Bearer [hidden]"),
        ("https://li:word@example.org/x", "https://example.org/x"),
        ("max_tokens=4096 in vllm/root.py", "max_tokens=4096 in vllm/root.py"),
    ],
)
def test_redaction(text, expected):
    assert redact(text) == expected
