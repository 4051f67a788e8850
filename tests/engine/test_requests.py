"""Requests through the real HTTP applications of two releases."""

import json
import shlex
import socket
import subprocess
from pathlib import Path

import pytest
import requests
import silent_faults
from real_servers import serving
from silent_faults import CHAT, EMBEDDER

from vllm_compat.inputs import hub

OLD = "0.8.5"
BATCH = Path(__file__).parents[1] / "request_files/batch.jsonl"
SECRET = "the launch is on Friday"
MESSAGES = [{"role": "user", "content": SECRET}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": SCHEMA}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}


def chat(**fields):
    return {"model": "chat", "messages": MESSAGES, **fields}


# They follow the batch file's five lines. None of these deserves an error or a warning of its own.
SOUND = {
    "defaults": chat(temperature=1.0, top_p=1.0, n=1, stream=False, stop=None, presence_penalty=0),
    "of-openai": chat(user="me", store=False, metadata={"a": "b"}, parallel_tool_calls=True),
    "masked": chat(temperature=0, top_p=0.5, max_tokens=5, max_completion_tokens=6),
    "both-forms": chat(guided_regex="a+", structured_outputs={"regex": "a+"}),
    "logprobs": chat(logprobs=True, top_logprobs=2, n=2, seed=1, response_format=FORMAT),
    "echo": {"model": "chat", "prompt": SECRET, "echo": True, "logprobs": 1, "best_of": None},
    "tokenize": {"url": "/tokenize", "body": chat(add_generation_prompt=False)},
    "streamed": chat(stream=True, stream_options={"include_usage": True}),
}
BROKEN = {
    "schema": chat(guided_json=SCHEMA, guided_whitespace_pattern=" "),
    "wrapped": chat(extra_body={"top_k": 3}),
    "nested": chat(
        stream=True, stream_options={"include_usage": True, "continous_usage_stats": True}
    ),
    "wrong-value": chat(temperature=-1, top_k=3),
    "wrong-type": chat(max_tokens="many", api_key=SECRET),
    "required": chat(tools=TOOLS, tool_choice="required"),
    "too-long": {"model": "chat", "prompt": SECRET * 2000},
}
LINES = {name: line for line, name in enumerate({**SOUND, **BROKEN}, 6)}


def write(path, records, start=""):
    path.write_text(start + "".join(f"{json.dumps(record)}\n" for record in records))
    return path


@pytest.fixture(scope="module")
def run(compat, tmp_path_factory, newest):
    file = tmp_path_factory.mktemp("requests") / "log.jsonl"
    write(file, [*SOUND.values(), *BROKEN.values()], BATCH.read_text())
    return compat("requests", file, "--model", CHAT, "--vllm", OLD, "--vllm", newest)


def on_line(run, release, line, **wanted):
    found = run.findings(run.cell(vllm=release), **wanted)
    return [finding for finding in found if line in finding["details"]["lines"]]


def errors(run, release, line):
    return [(f["code"], f["name"]) for f in on_line(run, release, line, severity="error")]


def test_a_plain_request_passes_and_its_reply_has_changed(run, newest):
    assert errors(run, OLD, 1) == errors(run, newest, 1) == []
    assert on_line(run, OLD, 1) == []
    changed = {f["name"]: f["message"] for f in on_line(run, newest, 1, severity="warning")}
    assert "became `reasoning`" in changed["reasoning_content"]
    assert "left out, where it was empty" in changed["tool_calls"]


@pytest.mark.parametrize("name", SOUND)
def test_sound_requests_raise_no_alarm(run, newest, name):
    for release in (OLD, newest):
        found = on_line(run, release, LINES[name])
        found = [
            f for f in found if f["severity"] != "note" and f["code"] != "request.reply-changed"
        ]
        assert not found


def test_a_field_that_moved_is_rewritten_in_both_directions(run, newest):
    assert errors(run, OLD, 2) == errors(run, newest, 3) == []
    bodies = [json.loads(line)["body"] for line in BATCH.read_text().splitlines()]
    for release, line, name, other in (
        (newest, 2, "guided_choice", 3),
        (OLD, 3, "structured_outputs", 2),
    ):
        (finding,) = on_line(run, release, line, severity="error")
        assert (finding["code"], finding["name"], finding["line"]) == (
            "request.ignored",
            name,
            line,
        )
        placeholder = {"messages": [{"role": "user", "content": "Hello."}]}
        assert finding["fix"]["request"] == bodies[other - 1] | placeholder
        assert finding["fix"]["verified"]
        assert finding["details"]["rollout"] == bodies[1] | bodies[2] | placeholder
    rules = {"json": SCHEMA, "whitespace_pattern": " "}
    (schema,) = on_line(run, newest, LINES["schema"], name="guided_json")
    assert schema["fix"]["verified"]
    for body in (schema["fix"]["request"], schema["details"]["rollout"]):
        assert body["structured_outputs"] == rules


@pytest.mark.parametrize(
    ("line", "code", "name", "mended"),
    [
        (4, "ignored", "repetition_penality", {"repetition_penalty": 1.5}),
        (LINES["wrapped"], "ignored", "extra_body", {"top_k": 3}),
        (
            LINES["nested"],
            "ignored",
            "stream_options.continous_usage_stats",
            {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
        ),
        (LINES["wrong-value"], "refused", "temperature", {"top_k": 3}),
        (LINES["wrong-type"], "refused", "max_tokens", {}),
    ],
)
def test_faults_on_both_releases(run, newest, line, code, name, mended):
    for release in (OLD, newest):
        (finding,) = on_line(run, release, line, severity="error")
        assert (finding["code"], finding["name"]) == (f"request.{code}", name)
        assert finding["fix"]["verified"] == (code == "ignored")
        assert mended.items() <= finding["fix"]["request"].items()
        assert name not in finding["fix"]["request"]


def test_a_refusal_that_flags_mend_and_the_shape_of_errors(run, newest):
    for release in (OLD, newest):
        (finding,) = on_line(run, release, 5, severity="error")
        assert finding["code"] == "request.refused"
        assert finding["fix"]["serve"].startswith("--enable-auto-tool-choice --tool-call-parser")
        assert finding["fix"]["verified"]
    assert errors(run, OLD, LINES["required"]) == []
    assert on_line(run, newest, LINES["required"], severity="error")[0]["fix"]["verified"]
    (moved,) = on_line(run, newest, 5, name="message")
    assert "moved under `error`" in moved["message"]


def test_a_prompt_counts_for_the_verdict_and_reaches_no_report(run, newest):
    assert errors(run, newest, LINES["too-long"]) == [("request.refused", None)]
    written = [path.read_bytes() for path in run.out.rglob("*") if path.is_file()]
    assert not [text for text in [*written, run.stdout.encode()] if b"on Friday" in text]


def test_a_reproduction_fails(run):
    (finding,) = on_line(run, OLD, 3, severity="error")
    run.assert_reproduces(finding)


@pytest.mark.thorough
def test_every_script_does_what_it_says(run):
    for finding in {
        f["code"] + f["vllm"][0]: f for f in run.results["findings"] if f["repro"]
    }.values():
        run.assert_reproduces(finding)
        if (finding["fix"] or {}).get("verified"):
            run.assert_fix_works(finding)


@pytest.mark.thorough
@pytest.mark.parametrize("is_old", [True, False])
def test_each_rewrite_does_its_job_on_a_real_server(run, newest, is_old):
    release = OLD if is_old else newest
    found = {f["line"]: f for f in run.findings(run.cell(vllm=release), severity="error")}
    flags = shlex.split(found[5]["fix"]["serve"])
    with serving(release, hub.find(CHAT).folder(True), *flags) as url:

        def as_sent(finding):
            words = shlex.split(finding["details"]["curl"].replace("http://localhost:8000", url))
            return json.loads(subprocess.check_output([*words, "-s", "--noproxy", "*"]))["choices"][
                0
            ]

        def mended(finding, body):
            return requests.post(url + finding["details"]["route"], json=body).json()["choices"][0]

        moved = found[3 if is_old else 2]
        assert as_sent(moved)["message"]["content"] not in ("mauve", "taupe")
        for body in (moved["fix"]["request"], moved["details"]["rollout"]):
            assert mended(moved, body)["message"]["content"] in ("mauve", "taupe")
        repeating = {"prompt": "One, two, one, two, one, two,"}
        sent = json.loads(shlex.split(found[4]["details"]["curl"])[-1])
        assert mended(found[4], found[4]["fix"]["request"] | repeating) != mended(
            found[4], sent | repeating
        )
        assert "message" in as_sent(found[5])


POOLING = [
    {"input": [SECRET], "encoding_format": "base64", "dimensions": 256},
    {"url": "/classify", "body": {"input": SECRET}},
    {"text_1": SECRET, "text_2": [SECRET, "b"]},
    {"query": SECRET, "documents": ["a", "b"], "top_n": 1},
    {"input": SECRET, "instructions": "Be brief.", "max_output_tokens": 20},
    {"messages": MESSAGES, "logit_bias": {"90000": 5}, "guided_regex": "a+", "best_of": 1},
    {"input": SECRET, "normalize": False},
]


def test_without_a_model_stand_ins_take_every_route(compat, tmp_path, newest):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        address = f"http://127.0.0.1:{listening.getsockname()[1]}/a.png"
        part = {"type": "image_url", "image_url": {"url": address}}
        image = {
            "url": f"{address}/v1/chat/completions",
            "body": {"messages": [{"role": "user", "content": [part]}]},
        }
        run = compat("requests", write(tmp_path / "log", [*POOLING, image]), "--vllm", newest)
        listening.setblocking(False)
        with pytest.raises(BlockingIOError):
            listening.accept()
    found = {f["name"]: f for f in run.results["findings"] if f["severity"] == "error"}
    assert {name: f["line"] for name, f in found.items()} == {"guided_regex": 6, "normalize": 7}
    assert "0.11.2" in found["guided_regex"]["message"]
    assert found["guided_regex"]["fix"]["request"]["structured_outputs"] == {"regex": "a+"}
    assert not found["guided_regex"]["fix"]["verified"]
    assert found["normalize"]["fix"]["request"]["use_activation"] is False
    assert {gap["name"] for gap in run.cell()["not_covered"]} == {"model", "unsent"}


@pytest.mark.thorough
def test_an_embedder_on_both_engines(compat, tmp_path, newest):
    records = [{"input": SECRET}, {"input": SECRET, "dimensions": 8}, {"messages": MESSAGES}]
    file = write(tmp_path / "log", records)
    run = compat("requests", file, "--model", EMBEDDER, "--vllm", OLD, "--vllm", newest)
    for release in (OLD, newest):
        assert [errors(run, release, line) for line in (1, 2, 3)] == [
            [],
            [("request.refused", "dimensions")],
            [("request.refused", None)],
        ]


@pytest.mark.thorough
def test_a_matrix_with_a_deployment(compat, tmp_path):
    flags = "--served-model-name chat --max-model-len 64 --enable-auto-tool-choice --tool-call-parser pythonic"
    (tmp_path / "serve.sh").write_text(f"vllm serve {CHAT} {flags} --ssl-keyfile key.pem")
    write(tmp_path / "log", [chat(tools=TOOLS, tool_choice="auto"), chat(max_tokens=100)])
    keys = f'vllm = "{OLD}"\nchecks = "requests"\ndeployments = "serve.sh"\nrequests = "log"'
    (tmp_path / "matrix.toml").write_text(keys)
    run = compat("run", tmp_path / "matrix.toml")
    assert (errors(run, OLD, 1), errors(run, OLD, 2)) == ([], [("request.refused", "max_tokens")])
    assert "--ssl-keyfile" in run.cell()["not_covered"][0]["reason"]


@pytest.mark.thorough
def test_a_default_that_the_later_release_takes_from_the_checkpoint(compat, tmp_path):
    folder = silent_faults.write(tmp_path, "chat-sound")
    silent_faults.edit(folder / "generation_config.json", temperature=0.6)
    file = write(tmp_path / "log", [chat(temperature=0.2), chat()])
    run = compat("requests", file, "--model", folder, "--vllm", "0.6.6", "--vllm", OLD)
    (finding,) = run.findings(run.cell(vllm=OLD), code="request.default-changed")
    assert (finding["name"], finding["details"]["lines"]) == ("temperature", [2])
    assert run.status == 0
