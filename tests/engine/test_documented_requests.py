"""The requests of vLLM's own docs and examples get the verdicts that real servers give them."""

import ast
import contextlib
import json
import re
from pathlib import Path

import pytest
import requests
from real_servers import SERVING, serving
from silent_faults import CHAT

from vllm_compat.core.errors import UsageError
from vllm_compat.inputs import hub
from vllm_compat.inputs.requests import bodies, curl
from vllm_compat.runtime.index.source_packages import source_files
from vllm_compat_worker.serving.exchanges import read_response, reply_shape

SOURCES = ("0.6.6", "0.8.5", "0.11.0")
ROUTES = {"chat.completions": "/v1/chat/completions", "completions": "/v1/completions"}
ENOUGH = 40
# The same for the check and for the real server. Answers are cut short, since each is computed.
FLAGS = ["--override-generation-config", '{"max_new_tokens": 4}', "--generation-config", "auto"]
LOGGED = re.compile(r"(?s)SamplingParams\(.*?(?=, (?:prompt_token_ids|lora_request))")


def documents(release):
    return source_files(release, r"/(docs|examples)/.*\.(md|rst|py|sh)$").values()


def in_commands(text):
    for command in re.findall(r"(?s)curl [^`]*?-d '.*?'", text):
        with contextlib.suppress(UsageError):
            yield from (record for _, record in curl.records_in(command, Path("doc")))


def in_python(text):
    """Yield the calls of OpenAI's client whose settings are written out."""
    blocks = re.findall(r"(?ms)^( *)```python\n(.*?)^ *```", text) or [("", text)]
    for indent, block in blocks:
        with contextlib.suppress(SyntaxError):
            tree = ast.parse(re.sub(rf"(?m)^{indent}", "", block))
            named = {
                ast.unparse(n.targets[0]): n.value for n in ast.walk(tree) if type(n) is ast.Assign
            }
            for call in (node for node in ast.walk(tree) if type(node) is ast.Call):
                if method := re.search(
                    r"\.((?:chat\.)?completions)\.create$", ast.unparse(call.func)
                ):
                    yield {"url": ROUTES[method[1]], "body": body_of(call, named)}


def body_of(call, named):
    def value(node):
        match node:
            case ast.Name():
                return value(named.pop(node.id)) if node.id in named else ast.literal_eval(node)
            case ast.Dict():
                return {value(k): value(v) for k, v in zip(node.keys, node.values, strict=True)}
        return ast.literal_eval(node)

    body, named = {}, dict(named)
    texts = {"messages": [{"role": "user", "content": "Hello"}], "prompt": "Hello"}
    for keyword in call.keywords:
        try:
            body[keyword.arg] = value(keyword.value)
        except (ValueError, TypeError):
            body.update({k: v for k, v in texts.items() if k == keyword.arg})
    return {**body.pop("extra_body", {}), **body}


@pytest.fixture(scope="module")
def collected():
    texts = [text for release in SOURCES for text in documents(release)]
    found = {}
    for record in (one for text in texts for one in (*in_commands(text), *in_python(text))):
        route = next((r for r in ROUTES.values() if str(record["url"]).endswith(r)), None)
        body = {**record["body"], "model": "chat"} if route else {}
        if body.keys() & {"messages", "prompt"} and not bodies.media_in(body):
            found[json.dumps(body, sort_keys=True)] = {"url": route, "body": body}
    # Those with the most settings say the most.
    return sorted(found.values(), key=lambda record: -len(record["body"]))[:100]


@pytest.mark.thorough
@pytest.mark.parametrize("release", ["0.8.5", "0.11.0", "latest"])
def test_verdicts_agree_with_a_real_server(compat, collected, tmp_path, newest, release):
    assert len(collected) >= ENOUGH
    release, log = newest if release == "latest" else release, tmp_path / "log"
    (tmp_path / "requests").write_text("".join(f"{json.dumps(one)}\n" for one in collected))
    # On a CPU the real 0.8.5 runs its first engine, so the check is told to as well.
    command = f"VLLM_USE_V1=0 vllm serve {CHAT}" if release == "0.8.5" else f"vllm serve {CHAT}"
    words = " ".join(f"'{word}'" for word in FLAGS)
    (tmp_path / "serve.sh").write_text(f"{command} --max-model-len 2048 {words}")
    run = compat(
        "requests", "requests", "--deployment", "serve.sh", "--vllm", release, cwd=tmp_path
    )
    sizes = f"--hf-overrides={json.dumps(SERVING['SIZES'])}"
    flags = [
        *FLAGS,
        sizes,
        "--load-format=dummy",
        *["--enable-log-requests"] * (release != "0.8.5"),
    ]
    # A call that is required does not fit into so short an answer, so those get no verdict.
    unjudged = re.findall(r"line (\d+)", str(run.cell()["not_covered"]))
    wrong, count, urls = [], 0, []
    with contextlib.ExitStack() as running:

        def observed(route, body):
            if not urls:
                folder = hub.find(CHAT).folder()
                urls.append(
                    running.enter_context(serving(release, folder, *flags, length=2048, log=log))
                )
            start, response = log.stat().st_size, requests.post(urls[0] + route, json=body)
            answer = read_response(response.status_code, response.text)
            params = LOGGED.findall(log.read_bytes()[start:].decode())
            length = re.findall(r'"prompt_tokens":(\d+)', response.text)
            if response.status_code == 500:  # The engine may have died of it.
                running.close()
                urls.clear()
            return answer["error"], params, length, reply_shape(answer["reply"]).keys()

        for line, record in enumerate(collected, 1):
            if str(line) in unjudged:
                continue
            route, body = record["url"], record["body"]
            found = [f for f in run.results["findings"] if line in f["details"]["lines"]]
            real = observed(route, body)
            said = {"": any(finding["code"] == "request.refused" for finding in found)}
            truth = {"": bool(real[0])}
            for key in () if real[0] else body.keys() - {"model", "messages", "prompt"}:
                is_idle = observed(route, bodies.without(body, (key,))) == real
                is_named = any(f["code"] == "request.ignored" and f["name"] == key for f in found)
                # A field at its default is idle, and rightly gets no finding.
                said[key], truth[key] = (
                    is_named,
                    is_idle and (is_named or body[key] not in (0, 1, None, "auto")),
                )
            count += len(said)
            wrong += [
                (line, key, truth[key], real[0], body) for key in said if said[key] != truth[key]
            ]
    print(
        f"{release}: {count - len(wrong)} of {count} verdicts on {len(collected) - len(unjudged)} requests agree"
    )
    assert not wrong, "\n".join(str(one)[:700] for one in wrong)
