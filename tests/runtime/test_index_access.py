"""Refusals and logins, with a private index in front of the default one. Real uv is the judge."""

import base64
import subprocess
import sys

import pytest
from uv import find_uv_bin

from index_fixtures import Handler, Index
from vllm_compat.core.errors import HarnessError
from vllm_compat.inputs.trees import release_tree
from vllm_compat.runtime.index import projects, selection, settings

pytestmark = pytest.mark.slow


class Guarded(Handler):
    def serve(self):
        if self.headers["Authorization"] == self.server.wanted:
            return super().serve()
        return self.answer(self.server.refusal, b"")


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


@pytest.fixture
def private(index, tmp_path):
    """It has the newest vLLM, and refuses all but one login."""
    server = Index()
    server.RequestHandlerClass, server.refusal, server.wanted = Guarded, 403, basic("me:hünter2")
    server.publish("vllm", "1.0", {"vllm/a.py": "x = 1"})

    def declare(*lines, above=""):
        entry = ["[[index]]", 'name = "our.mirror-1"', f'url = "{server.url}"', *lines]
        (tmp_path / "uv.toml").write_text("\n".join([above, *entry]))

    server.declare = declare
    with server.running():
        yield server


def newest_for_us():
    try:
        return selection.select("vllm", ["latest"])[0]
    except HarnessError:
        return None


def newest_for_uv():
    command = [find_uv_bin(), "pip", "compile", "-", "--no-deps", "--no-header", "--no-annotate"]
    command += ["--no-cache", "--python", sys.executable]
    ran = subprocess.run(command, input="vllm", capture_output=True, text=True)
    return ran.stdout.strip().removeprefix("vllm==") or None


@pytest.mark.parametrize(
    ("refusal", "in_entry", "above", "newest"),
    [
        (403, "", "", None),
        (401, "", "", None),
        (403, "ignore-error-codes = [403]", "", "0.11.0"),
        (401, "ignore-error-codes = [403]", "", None),
        (400, "ignore-error-codes = [400]", "", "0.11.0"),
        (403, "", 'index-strategy = "unsafe-best-match"', "0.11.0"),
        (401, "", 'pip.index-strategy = "unsafe-first-match"', "0.11.0"),
        (400, "", 'index-strategy = "unsafe-best-match"', None),
        (400, "ignore-error-codes = [400]", 'index-strategy = "unsafe-best-match"', None),
    ],
)
def test_a_refusal_ends_the_search_only_where_it_ends_uvs(
    private, refusal, in_entry, above, newest
):
    private.refusal = refusal
    private.declare(in_entry, above=above)
    assert (newest_for_us(), newest_for_uv()) == (newest, newest)


@pytest.mark.parametrize(
    ("host", "ignored"), [("wheels.pytorch.invalid", {403}), ("pytorch.mirror.invalid", set())]
)
def test_pytorchs_own_index_answers_403_for_what_it_lacks(index, monkeypatch, host, ignored):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_INDEX", f"https://{host}/cpu")
    assert settings.configured().indexes[0].ignored == ignored


@pytest.mark.parametrize("declared_in", ["uv.toml", "UV_INDEX", "UV_DEFAULT_INDEX"])
def test_a_named_index_gets_its_login_from_the_variables(private, index, monkeypatch, declared_in):
    if declared_in == "uv.toml":
        private.declare()
    else:
        monkeypatch.setenv(declared_in, f"our.mirror-1={private.url}")
    monkeypatch.setenv("UV_INDEX_OUR_MIRROR_1_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_OUR_MIRROR_1_PASSWORD", "hünter2")
    assert (newest_for_us(), newest_for_uv()) == ("1.0", "1.0")
    assert release_tree("1.0").read("vllm/a.py") == b"x = 1"
    assert not projects.releases("absent")
    assert not any(index.logins)


def test_two_indexes_on_one_host_each_get_their_own_login(private, monkeypatch):
    other = f"{private.address.replace('//', '//other:secret@')}/other/simple"
    private.declare(above=f'[[index]]\nurl = "{other}"\nignore-error-codes = [403]')
    monkeypatch.setenv("UV_INDEX_OUR_MIRROR_1_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_OUR_MIRROR_1_PASSWORD", "hünter2")
    assert newest_for_us() == "1.0"
    assert release_tree("1.0").read("vllm/a.py") == b"x = 1"


@pytest.mark.parametrize(("policy", "newest"), [("auto", "1.0"), ("never", None)])
def test_a_neighbours_login_serves_unless_that_is_forbidden(private, monkeypatch, policy, newest):
    neighbour = f"{private.address.replace('//', '//me:h%C3%BCnter2@')}/other/simple"
    monkeypatch.setenv("UV_DEFAULT_INDEX", neighbour)
    private.declare(f'authenticate = "{policy}"')
    assert newest_for_us() == newest


def test_a_refusal_is_not_kept_as_an_empty_listing(private, forget):
    private.declare("ignore-error-codes = [403]")
    assert newest_for_us() == "0.11.0"
    private.wanted = None
    forget()
    assert newest_for_us() == "1.0"


def test_a_wrong_password_is_neither_shown_nor_kept(private, monkeypatch, tmp_path):
    private.declare()
    monkeypatch.setenv("UV_INDEX_OUR_MIRROR_1_PASSWORD", "wrong")
    with pytest.raises(HarnessError, match=r"HTTP 403.*UV_INDEX_OUR_MIRROR_1_USERNAME") as refused:
        projects.releases("vllm")
    assert "wrong" not in f"{refused.value.args} {settings.configured()}"
    files = [path for path in tmp_path.glob("cache/**/*") if path.is_file()]
    assert not any(b"wrong" in path.read_bytes() for path in files)
