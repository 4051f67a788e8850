"""A server that cannot be asked is never said to be wrong. These mocks only inject the trouble."""

import json
import socket
import time

import pytest

import loopback
from vllm_compat.cli import main

KEY = "a-key-that-no-report-has"
MODELS = {"data": [{"id": "chat", "owned_by": "vllm", "root": "some/model"}]}


class Handler(loopback.Handler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers.get("Authorization")))
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.command = "GET"  # So that the body is sent.
        if self.server.failures[:1] == ["slow"]:
            time.sleep(10)
        else:
            super().do_GET()

    do_POST = do_GET

    def serve(self):
        status, reply, *headers = self.server.pages.get(self.path, self.server.otherwise)
        self.answer(status, json.dumps(reply).encode(), *headers)


@pytest.fixture
def server():
    with loopback.Server(Handler).running() as running:
        running.seen, running.otherwise = [], (404, {})
        running.pages = {"/v1/models": (200, MODELS), "/version": (200, {"version": "0.11.0"})}
        yield running


@pytest.fixture
def ask(tmp_path, capsys):
    def run(*words):
        status = main(["server", *words, "--out", str(tmp_path)])
        text = (tmp_path / "results.json").read_text()
        (cell,) = json.loads(text)["cells"]
        assert (status, cell["status"], cell["findings"]) == (3, "untested", [])
        assert cell["reason"] in (printed := capsys.readouterr().out)
        assert KEY not in text + printed
        return cell["reason"]

    return run


def test_down(ask):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "cannot be reached" in ask(f"127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.parametrize("after", [0, 2, 3])
@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        (401, "VLLM_API_KEY"),
        (429, "limiting"),
        (503, "not available"),
        ("slow", "--timeout"),
        ("cut", "broke off"),
    ],
)
def test_trouble_ends_the_asking(ask, server, trouble, said, after):
    server.failures = [*[None] * after, trouble]
    assert said in ask(server.address, "--timeout", "2" if trouble == "slow" else "60")
    assert len(server.seen) == after + 1


@pytest.mark.parametrize(
    "models", [(404, {}), (200, "<html>"), (200, {"data": [{"id": "a"}]}), (200, [1])]
)
def test_not_vllm(ask, server, models):
    server.pages = {"/v1/models": models}
    assert "does not seem to be vLLM" in ask(f"{server.address}/v1/chat/completions")
    assert [path for path, _ in server.seen] == ["/v1/models", "/version"]


@pytest.mark.parametrize(
    "reply", [(403, {}), (500, {}), (200, {}), (200, {"choices": 1}), (200, [])]
)
def test_closed_routes_and_strange_replies_are_gaps(ask, server, reply):
    server.otherwise = reply
    assert ask(server.address)


def test_only_the_given_address_is_contacted_and_the_key_stays_out_of_reports(
    ask, server, monkeypatch
):
    with loopback.Server(Handler).running() as elsewhere:
        elsewhere.seen = []
        monkeypatch.setenv("VLLM_API_KEY", KEY)
        monkeypatch.setenv("http_proxy", elsewhere.address)
        monkeypatch.setenv("no_proxy", "")
        server.otherwise = 307, {"error": KEY}, {"Location": elsewhere.address}
        assert "closed (status 307)" in ask(server.address)
        assert not elsewhere.seen
    assert {key for _, key in server.seen} == {f"Bearer {KEY}"}


def test_a_second_server_that_is_away_is_no_pass(ask, server):
    with loopback.Server(Handler).running() as other:
        other.seen, other.failures = [], [401]
        assert "VLLM_AGAINST_API_KEY" in ask(server.address, "--against", other.address)


@pytest.mark.parametrize("url", ["ftp://a", "http://", "http://a:b", "http://me:secret@127.0.0.1"])
def test_a_wrong_address_is_bad_input(url, capsys):
    assert main(["server", url]) == 2
    assert "secret" not in capsys.readouterr().err
