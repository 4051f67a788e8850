"""A package index on loopback, and fixtures that plan against it."""

import io
import json
import threading
import time
import zipfile

import pytest

import loopback
from vllm_compat.inputs import advice, history, parsers
from vllm_compat.inputs.requests import fields
from vllm_compat.runtime.index import http, projects, settings
from vllm_compat.runtime.index.builds import wheel_builds
from vllm_compat.triage import model_types, sources

RELEASES = ("0.5.3", "0.8.4", "0.8.5", "0.9.0rc1", "0.10.0", "0.11.0")
# These go by a release's number, which a test's index and the real one share.
FROM_THE_INDEX = (
    *(settings.configured, projects.releases, history.names_read_by),
    *(parsers.names_in, parsers._by_series, fields.declared_by, fields.elsewhere),
    *(advice._newest_definitions, advice.advised_for),
    *(sources.files_with, sources.spells, sources._contents, model_types.tables),
    *(wheel_builds.of_main_branch, wheel_builds._at_address),
)


class Index(loopback.Server):
    """A package index on loopback, whose faults a test can set."""

    def __init__(self):
        super().__init__(Handler)
        self.url = f"{self.address}/simple"
        self.files, self.listings, self.logins = {}, {}, []
        self.has_ranges, self.has_times = True, True
        # Requests for paths with this ending get no answer.
        self.stall, self.stalled = None, threading.Event()

    def publish(self, name, version, sources=None, requires=(), uploaded="2025-01-01"):
        buffer, info = io.BytesIO(), f"{name}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as wheel:
            for path, content in (sources or {}).items():
                wheel.writestr(path, content)
            wheel.writestr(
                f"{info}/METADATA", metadata + "".join(f"Requires-Dist: {r}\n" for r in requires)
            )
            wheel.writestr(
                f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            listed = "".join(f"{path},,{len(text)}\n" for path, text in (sources or {}).items())
            wheel.writestr(f"{info}/RECORD", listed)
        filename = f"{name}-{version}-py3-none-any.whl"
        self.files[f"/files/{filename}"] = buffer.getvalue()
        entry = {
            "filename": filename,
            "url": f"/files/{filename}",
            "hashes": {},
            "size": buffer.tell(),
        }
        self.listings.setdefault(name, []).append((entry, f"{uploaded}T00:00:00Z"))


class Handler(loopback.Handler):
    content_type = "application/vnd.pypi.simple.v1+json"

    def serve(self):
        index, name = self.server, self.path.strip("/").rpartition("simple/")[2]
        index.logins.append(self.headers["Authorization"])
        if index.stall and self.path.endswith(index.stall):
            index.stalled.set()
            return time.sleep(30)
        if name in index.listings:
            files = [
                {**e, **({"upload-time": t} if index.has_times else {})}
                for e, t in index.listings[name]
            ]
            page = {"meta": {"api-version": "1.1"}, "name": name, "files": files}
            return self.answer(200, json.dumps(page).encode())
        if (data := index.files.get(self.path)) is None:
            return self.answer(404, b"")
        if not (index.has_ranges and self.headers["Range"]):
            return self.answer(200, data)
        start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        return self.answer(
            206, data[start : end + 1], {"Content-Range": f"bytes {start}-{end}/{len(data)}"}
        )


@pytest.fixture
def forget():
    def clear():
        for remembered in FROM_THE_INDEX:
            remembered.cache_clear()

    yield clear
    clear()


@pytest.fixture
def index(monkeypatch, tmp_path, forget):
    """The only index, with an empty cache. Its wheels are empty, and nothing imports them."""
    server = Index()
    for version in RELEASES:
        server.publish("vllm", version, requires=["transformers>=4.44", "pyairports"])
    monkeypatch.setenv("UV_DEFAULT_INDEX", server.url)
    monkeypatch.setenv("VLLM_COMPAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(http, "RETRY_DELAYS", (0, 0))
    monkeypatch.chdir(tmp_path)
    forget()
    with server.running():
        yield server


@pytest.fixture
def model(tmp_path):
    def make(name="chat", architecture="LlamaForCausalLM", **config):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(
            json.dumps({"architectures": [architecture], **config})
        )
        return tmp_path / name

    return make
