"""Input, output and the verdicts that need no source."""

import io
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vllm_compat.core.errors import HarnessError, UsageError
from vllm_compat.triage import intake, reply, scope
from vllm_compat.triage.answer import Account, Answer
from vllm_compat.triage.reading.report import Report
from vllm_compat.triage.sentences import sentence

ISSUE = "/repos/owner/name/issues/7"


@pytest.mark.published
def test_running_out_of_memory_is_out_of_scope(triage, reports):
    run = triage(reports / "out-of-memory.txt")
    assert (run.triage["verdict"], run.triage["packages"]) == ("out-of-scope", {"vllm": "0.11.0"})
    assert (run.status, run.results["environments"], run.results["cells"]) == (0, [], [])
    assert run.cells_of_matrix


@pytest.mark.parametrize("name", ["driver.txt", "dataset-error.txt"])
def test_other_faults_that_are_not_about_compatibility(triage, reports, name):
    assert triage(reports / name).triage["verdict"] == "out-of-scope"


@pytest.mark.parametrize(
    ("message", "is_the_machines"),
    [
        ("CUDA error: an illegal memory access was encountered", True),
        ("The length is too great. This may lead to incorrect outputs or CUDA errors.", False),
        ("The batch is too large, which could cause it to run out of memory.", False),
        ("gpu_memory_utilization must be at most 1.", False),
        ("The cache holds 80 tokens. Try increasing `gpu_memory_utilization`.", True),
        ("CUDA out of memory. Fragments can cause this.", True),
    ],
)
def test_what_a_message_only_warns_of_has_not_happened(message, is_the_machines):
    report = Report(f'File "/v/site-packages/vllm/a.py", line 1, in f\nValueError: {message}')
    assert bool(scope.machine_trouble(report.failures[0])) == is_the_machines


def test_an_error_that_follows_from_the_machines_is_not_followed_up(triage, reports):
    wrapper = (reports / "does-not-reproduce.txt").read_text()
    memory = 'File "/v/site-packages/vllm/a.py", line 1, in f\nMemoryError: none left'
    assert triage(wrapper + memory).triage["verdict"] == "out-of-scope"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "vllm crashes when I load my Qwen2ForCausalLM. Help!",
        "File \"/w/run.py\", line 3, in <module>\nKeyError: 'a'",
        "vllm 0.8.5 is slow",
        "vllm 0.8.5 says\nRuntimeError: failed",
    ],
)
@pytest.mark.published
def test_too_little_is_answered_with_questions(triage, text):
    run = triage(text)
    assert (run.triage["verdict"], run.status, run.results["environments"]) == ("needs-info", 3, [])
    assert "### Questions" in run.reply


@pytest.mark.published
def test_the_saved_matrix_takes_a_further_group(triage, reports):
    run = triage(reports / "out-of-memory.txt")
    before = len(run.cells_of_matrix)
    with (run.out / "matrix.toml").open("a") as file:
        file.write('[[group]]\nvllm = "0.8.5"\nmodels = "arch:GPT2LMHeadModel"\nchecks = "load"\n')
    assert len(run.cells_of_matrix) == before + 1


def test_standard_input(triage, reports, monkeypatch):
    data = (reports / "out-of-memory.txt").read_text().encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert triage("-").triage["packages"] == {"vllm": "0.11.0"}


def test_the_json_of_gh_is_read_and_what_fails_is_the_authors_to_say(triage):
    author, other = {"login": "author"}, {"login": "other"}
    comments = [
        {"author": other, "body": "Same here.\nvllm==0.9.1\ntorch==2.7.0\nKeyError: 'theirs'"},
        {"author": author, "body": "MemoryError: none left"},
    ]
    issue = {
        "title": "It stops",
        "body": "I use vllm 0.8.5",
        "author": author,
        "comments": comments,
    }
    found = triage(json.dumps(issue)).triage
    assert found["packages"] == {"vllm": "0.8.5", "torch": "2.7.0"}
    assert found["error"] == "MemoryError: none left"


def test_over_five_megabytes_is_refused_before_anything_is_written(triage, capsys):
    run = triage("x" * (intake.MAX_BYTES + 1))
    assert (run.status, run.out.exists()) == (2, False)
    assert "over 5 MB" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["reply.md", "matrix.toml"])
@pytest.mark.parametrize("was_ours", [False, True])
@pytest.mark.published
def test_only_our_own_unedited_files_are_written_over(triage, tmp_path, capsys, name, was_ours):
    path = tmp_path / "out" / name
    if was_ours:
        assert (triage("").status, triage("").status) == (3, 3)
    text = "# mine\n" + (path.read_text() if was_ours else "")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    assert (triage("").status, path.read_text()) == (2, text)
    assert name in capsys.readouterr().err


def test_the_reporters_text_stays_text_and_keeps_no_secret(triage):
    token = "hf_" + "a1" * 17
    run = triage(f"vllm 0.8.5\nMemoryError: /home/li/m {token} `` <b>@all</b> \x1b]0;x\x07")
    assert "\n```text\nMemoryError: ~/m [hidden] `` <b>@all</b> \\x1b]0;x\\x07\n```\n" in run.reply
    written = "".join(path.read_text() for path in run.out.iterdir())
    assert token not in written
    assert "/home/li" not in written


def test_text_in_a_sentence_is_escaped():
    cause = sentence("stopped", reason="`a` [x](https://example.org) @all <b> `")
    text = reply.render(Answer("needs-info", cause), Account(), is_chinese=True)
    assert all(markup not in text for markup in ("[x]", "://", "@all", "<b>", " `"))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        status, body, headers = self.server.pages.get(self.path, (404, {}, {}))
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def github(monkeypatch):
    """An issue with two pages of comments, on loopback."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
    body = f"vllm 0.8.5, see {server.url}/attachment\nMemoryError: none left"
    author, other = {"login": "author"}, {"login": "other"}
    server.pages = {
        ISSUE: (200, {"title": "It stops", "body": body, "user": author, "comments": 3}, {}),
        f"{ISSUE}/comments?per_page=100": (
            200,
            [{"body": "Mine is LlamaForCausalLM", "user": other}, {"body": None, "user": None}],
            {"Link": f'<{server.url}/more>; rel="next"'},
        ),
        "/more": (200, [{"body": "It is Qwen2ForCausalLM, torch 2.6.0", "user": author}], {}),
    }
    monkeypatch.setenv("GITHUB_TOKEN", "made-up")
    monkeypatch.delenv("GITHUB_API_URL", raising=False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_an_issue_is_read_with_its_comments_and_no_address_in_it(github, triage):
    address = f"{github.url}/owner/name/issues/7#issuecomment-1"
    assert triage(address).triage["packages"] == {"vllm": "0.8.5", "torch": "2.6.0"}
    assert Report(intake.fetch(address)).architectures == ["Qwen2ForCausalLM", "LlamaForCausalLM"]
    assert {path for path, _ in github.asked} == {f"/api/v3{ISSUE}", *github.pages}


def test_the_token_goes_only_to_its_own_api(github, monkeypatch):
    intake.fetch(f"{github.url}/owner/name/issues/7")
    assert {token for _, token in github.asked} == {None}
    monkeypatch.setenv("GITHUB_API_URL", github.url)
    intake.fetch(f"{github.url}/owner/name/issues/7")
    assert github.asked[-1][1] == "Bearer made-up"


def test_a_redirect_is_followed_only_on_the_same_origin(github):
    github.pages["/moved"] = github.pages[ISSUE]
    github.pages[ISSUE] = 301, {}, {"Location": "/moved"}
    assert "It stops" in intake.fetch(f"{github.url}/owner/name/issues/7")
    # This same server, under another name.
    github.pages[ISSUE] = 301, {}, {"Location": f"http://localhost:{github.server_port}/moved"}
    with pytest.raises(HarnessError, match="another host"):
        intake.fetch(f"{github.url}/owner/name/issues/7")


def test_an_issue_that_cannot_be_had(github):
    with pytest.raises(UsageError, match="has no issue 8"):
        intake.fetch(f"{github.url}/owner/name/issues/8")
    with pytest.raises(UsageError, match="has the form"):
        intake.fetch(f"{github.url}/owner/name")
    github.pages["/more"] = 200, [{"body": "x" * (intake.MAX_BYTES + 1)}], {}
    with pytest.raises(UsageError, match="over 5 MB"):
        intake.fetch(f"{github.url}/owner/name/issues/7")
    github.pages[ISSUE] = 403, {}, {}
    with pytest.raises(HarnessError, match="HTTP 403"):
        intake.fetch(f"{github.url}/owner/name/issues/7")
