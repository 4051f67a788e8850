import json
import shlex
import subprocess

import pytest

from vllm_compat.core.errors import UsageError
from vllm_compat.inputs.requests import bodies, reading
from vllm_compat.inputs.requests.reading import read_requests

CHAT = "/v1/chat/completions"
BODY = {"model": "m", "messages": [{"role": "user", "content": 'It\'s "北京"\n'}], "top_k": 3}
TEXT, PRETTY = json.dumps(BODY), json.dumps(BODY, indent=2)
POST = {"url": f"https://gateway.invalid/team{CHAT}?key=1", "postData": {"text": TEXT}}
ENTRIES = [{"request": {"url": "/style.css"}}, {"request": {"postData": {"text": "a=1"}}}]
HAR = {"log": {"entries": [*ENTRIES, {"request": POST}]}}
ESCAPED = TEXT.replace("\\", "\\\\").replace("'", "\\'")
FORMS = {
    "body": (TEXT, 1),
    "pretty": (f"\n{PRETTY}\n", 2),
    "fenced body": (f"```json\n// One:\n{PRETTY}\n```", 3),
    "commented": (f"# One:\n{TEXT}", 2),
    "list": (f"[\n{PRETTY}\n]", 2),
    "batch": (json.dumps({"custom_id": "a", "method": "POST", "url": CHAT, "body": BODY}), 1),
    "log": (json.dumps({"time": 1, "request": {"path": CHAT, "body": TEXT}}), 1),
    "har": (json.dumps(HAR, indent=1), 19),
    "curl": (
        f"# Try:\n$ curl -s localhost:8000{CHAT} \\\n -H 'A: b' -d {shlex.quote(PRETTY)} | jq",
        2,
    ),
    "fenced": (f'```bash\ncurl "$BASE{CHAT}" --data={shlex.quote(TEXT)}\n```', 2),
    "copied from a browser": (f"curl 'http://a.invalid{CHAT}' --data-raw $'{ESCAPED}'", 1),
    "here-document": (f"curl $URL -d @- <<'END'\n{PRETTY}\nEND\n", 1),
    "body in a file": (f"curl http://a.invalid{CHAT} --json @body.json", 1),
}


def read(folder, text, encoding="utf-8"):
    (folder / "body.json").write_text(TEXT)
    (folder / "file").write_bytes(text.encode(encoding))
    return read_requests("file", folder)


def lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_each_form_gives_the_same_request(tmp_path, form, encoding, ending):
    text, line = FORMS[form]
    (request,) = read(tmp_path, text.replace("\n", ending), encoding).requests
    assert (request.route, request.body, request.line) == (CHAT, BODY, line)


@pytest.mark.parametrize("form", ["curl", "copied from a browser"])
def test_a_body_is_read_as_bash_passes_it(form):
    script = FORMS[form][0].replace("$ curl", "curl").replace(" | jq", "")
    passed = subprocess.check_output(
        ["bash", "-c", f'curl() {{ printf %s "${{@: -1}}"; }}\n{script}']
    )
    assert json.loads(passed) == BODY


@pytest.mark.parametrize(
    ("record", "route"),
    [
        ({"prompt": "a"}, "/v1/completions"),
        ({"input": "a"}, "/v1/embeddings"),
        ({"input": "a", "instructions": "b"}, "/v1/responses"),
        ({"query": "a", "documents": ["b"]}, "/rerank"),
        ({"text_1": "a", "text_2": "b"}, "/score"),
        ({"url": "http://a.invalid/v2/rerank/", "body": {"query": "a"}}, "/v2/rerank"),
        ({"url": "/openai/deployments/x/embeddings", "body": {"input": "a"}}, "/v1/embeddings"),
        ({"url": "/tokenize", "body": {"prompt": "a"}}, "/tokenize"),
    ],
)
def test_routes(tmp_path, record, route):
    assert read(tmp_path, json.dumps(record)).requests[0].route == route


def test_another_route_is_not_passed_over_in_silence(tmp_path):
    found = read(tmp_path, lines([BODY, {"url": "/v1/messages", "body": BODY}]))
    assert (len(found.requests), found.passed_over) == (1, [2])


def test_nothing_in_a_command_is_run(tmp_path):
    text = f"""touch {tmp_path}/a; curl $(touch {tmp_path}/b) -d "{{\\"prompt\\": \\"$(touch {tmp_path}/c)\\"}}" """
    assert read(tmp_path, text).requests[0].body == {"prompt": "x"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["body.json", "file"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no request"),
        ("Hello", "has no request"),
        (f"{TEXT}\n{TEXT[:-9]}", "file:2:.*not valid JSON"),
        (PRETTY.replace("3", "3,"), "not valid JSON"),
        ('{"name": "a"}', "file:1: this is no request"),
        ("[1]", "must be a JSON object"),
        ("curl a -d '{", "not closed"),
        ('curl a -d "$BODY"', "a variable that the file does not set"),
        ("curl a -d @absent.json", "does not exist"),
        ('{"prompt": ' + "[" * 60 + "]" * 60 + "}", "nested"),
    ],
)
def test_bad_input_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)


def logged(number, **fields):
    turns = [{"role": "user", "content": f"Question {number}"}] * (1 + number % 5)
    return {**BODY, "messages": turns, "user": f"u{number}", "max_tokens": 9 + number, **fields}


def test_a_log_is_grouped_by_shape(tmp_path):
    records = [logged(number) for number in range(300)]
    records[200] = logged(200, guided_choice=["a"])
    records[250] = logged(250, max_tokens=-1)
    records[260:262] = logged(1, tool_choice="auto"), logged(1, tool_choice="none")
    found = [(one.line, one.count) for one in read(tmp_path, lines(records)).requests]
    assert found == [(1, 296), (201, 1), (251, 1), (261, 1), (262, 1)]


def test_a_short_file_is_sent_whole(tmp_path):
    assert [one.count for one in read(tmp_path, lines(map(logged, range(7)))).requests] == [1] * 7


def test_limits(tmp_path, monkeypatch):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(reading.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="over 1 GiB"):
        read_requests("large", tmp_path)
    monkeypatch.setattr(reading, "MAX_SHAPES", 3)
    with pytest.raises(UsageError, match=r"file:4: .* 3 shapes"):
        read(tmp_path, lines({**BODY, f"field_{number}": 1} for number in range(9)))


def test_what_is_shown_has_the_settings_and_no_text():
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": "SECRET"}'}}
    image = {"type": "image_url", "image_url": {"url": "http://SECRET.invalid/a.png"}}
    rules = {"guided_regex": r"\d+ or \w+", "stop": ["The end"], "tool_choice": "auto", "top_k": 3}
    body = {
        "messages": [
            {"role": "user", "content": [image]},
            {"role": "assistant", "tool_calls": [call]},
        ],
        "promt": "SECRET",
        "persona": "Be SECRET",
        "api_key": "SECRET",
        "user": "SECRET",
        "extra_body": {"prompt": "SECRET", "headers": {"Authorization": "SECRET"}},
        "tools": [{"function": {"name": "f", "description": "SECRET"}}],
        **rules,
    }
    shown = bodies.shown(body)
    assert "SECRET" not in json.dumps(shown)
    assert rules.items() <= shown.items()
    assert [message["role"] for message in shown["messages"]] == ["user", "assistant"]


def test_a_message_that_quotes_a_prompt_is_recognised():
    body = {"prompt": "The launch is on Friday", "top_k": -5}
    assert bodies.quotes("cannot read 'launch is on Fri...'", body)
    assert not bodies.quotes("top_k must be at least 1, got -5", body)
