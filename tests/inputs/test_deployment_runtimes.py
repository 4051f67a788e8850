"""Each kind of file is read by its runtime's rules, and what is not understood is named."""

import json
import subprocess
import textwrap

import pytest
import yaml

from vllm_compat.core import diffs
from vllm_compat.core.errors import UsageError
from vllm_compat.inputs.deployments.reading import NoServer, find_deployments

IMAGE = "vllm/vllm-openai:latest"


@pytest.fixture
def read(tmp_path):
    def read(text, **others):
        for name, content in {"file": text, **others}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(content))
        return find_deployments("file", tmp_path)

    return read


def words(deployment):
    return [deployment.revealed(word) for option in deployment.options for word in option.typed]


def pod(name="chat", spec=None, **container):
    containers = [{"image": IMAGE, **container}]
    return {
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {"containers": containers, **(spec or {})},
    }


def manifests(*resources):
    return yaml.safe_dump_all(resources)


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("$TWO", ["--a", "1"]),
        ("${TWO}", ["--a 1"]),
        ("--x=$TWO", ["--x=$TWO"]),
        ("--x '${ONE}' $$ 100%%", ["--x", "file", "$", "100%"]),
        ('--x "a\\sb" #c $(d)', ["--x", "a b", "#c", "$(d)"]),
        ("--x \\\n# a comment\n  y", ["--x", "y"]),
    ],
)
def test_systemd_expands_and_quotes_in_its_own_way(read, line, wanted):
    unit = '[Service]\nEnvironmentFile=-./set\nEnvironment="TWO=--a 1" ONE=unit\n'
    (server,) = read(f"{unit}ExecStart=/bin/vllm serve m {line}\n", set='ONE="file"\n')
    assert words(server) == ["m", *wanted]


def test_a_drop_in_replaces_the_units_command(read):
    drop_in = {"file.d/own.conf": "[Service]\nExecStart=\nExecStart=vllm serve new\n"}
    (server,) = read("[Service]\nExecStart=vllm serve old --a\n", **drop_in)
    assert words(server) == ["new"]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f'FROM {IMAGE} AS a\nCMD ["old"]\nFROM a\nENTRYPOINT ["vllm", "serve"]', []),
        (f'FROM {IMAGE}\nCMD ["m"]\nENTRYPOINT ["vllm", "serve"]', ["m"]),
        ('FROM a\nENTRYPOINT vllm serve m\nCMD ["--lost"]', ["m"]),
        ("ARG M=outer\nFROM a\nENV N=${M:-inner}\nCMD vllm serve $N", ["inner"]),
        ("ARG M=outer\nFROM a\nARG M\nENV N=$M\nCMD vllm serve $N", ["outer"]),
        (f'FROM {IMAGE}\nCMD ["a\\/b",\t"--x", "\\ud83d\\ude00"]', ["a/b", "--x", "\U0001f600"]),
        (f'FROM {IMAGE}\nCMD ["m"]\nRUN <<END\nfrom a import b\ncmd x\nEND', ["m"]),
        (
            'FROM a\nCOPY <<"END" /go.sh\nvllm serve m "$@"\nEND\nCMD ["/go.sh", "--a"]',
            ["m", "--a"],
        ),
        ('FROM a\nRUN cat > /go <<END\n#!/bin/sh\nvllm serve m\nEND\nCMD ["/go"]', ["m"]),
    ],
)
def test_a_dockerfile_is_read_as_docker_builds_it(read, text, wanted):
    (server,) = read(text)
    assert (words(server), server.launch.obstacle) == (wanted, None)


def test_compose_follows_a_build_to_its_target(read):
    stages = f"ARG M\nFROM {IMAGE} AS a\nARG M\nENV M=$M\nENTRYPOINT vllm serve $M\nFROM b\n"
    text = "services: {a: {build: {context: ., target: a, args: {M: mine}}}}"
    assert words(read(text, Dockerfile=stages)[0]) == ["mine"]


@pytest.mark.parametrize(
    ("arguments", "repeated"),
    [
        (["vllm", "serve", "m"], ["vllm", "serve"]),
        (["serve", "m"], ["serve"]),
        (["bash", "-c", "vllm serve m"], ["bash"]),
        (["m"], []),
    ],
)
def test_a_command_after_the_images_entry_point_is_only_its_arguments(read, arguments, repeated):
    (server,) = read(manifests(pod(args=arguments)))
    assert ([word.text for word in server.launch.repeated], words(server)) == (repeated, ["m"])


@pytest.mark.parametrize(
    ("text", "construct"),
    [
        (manifests(pod(image="own/vllm:1", args=["--model", "m"])), "own/vllm:1"),
        (manifests(pod(command=["/start.sh"])), "script"),
        (manifests(pod(command=["sh", "-c"], args=["vllm", "serve", "m"])), "one word"),
        (manifests(pod(command=["vllm serve m"])), "spaces"),
        (manifests(pod(command=["\u201c/bin/sh\u201d", "-c", "vllm serve m"])), "quotes"),
        (manifests(pod(command=["python", "-m", "wrap", "--max-model-len=1"])), "flags"),
        (manifests({"kind": "LLMInferenceService", "spec": {"model": {"uri": "m"}}}), "LLMInf"),
        (manifests({"kind": "Model", "spec": {"engine": "VLLM"}}), "kind Model"),
        (manifests({"image": {"repository": "vllm/vllm-openai"}}), "chart"),
        (f"apptainer run --nv docker://{IMAGE} m", "apptainer"),
        (f"[Container]\nImage={IMAGE}\nExec=m\n[Service]\n", "not followed"),
        ("ssh host <<END\nvllm serve m --port 1\nEND\n", "here-document"),
        ("python -m vllm.entrypoints.api_server --model m", "not the OpenAI"),
    ],
)
@pytest.mark.published
def test_what_only_looks_like_a_server_names_its_construct(read, text, construct):
    (server,) = read(text)
    assert construct in server.launch.obstacle


@pytest.mark.parametrize(
    "container",
    [
        {"image": "vllm/vllm-router", "args": ["--policy", "round_robin"]},
        {"command": ["sleep", "infinity"]},
        {"command": ["vllm", "bench", "throughput", "--max-model-len", "8"]},
        {"command": ["sh", "-c", "echo vllm serve m --port 1"]},
    ],
)
def test_an_image_is_no_server_for_its_name(read, container):
    with pytest.raises(NoServer):
        read(manifests(pod(**container)))


@pytest.mark.parametrize(
    ("service", "own", "is_set"),
    [
        ({}, {}, True),
        ({"clusterIP": "None"}, {}, False),
        ({}, {"spec": {"enableServiceLinks": False}}, False),
        ({}, {"env": [{"name": "VLLM_PORT", "value": "1"}]}, False),
    ],
)
def test_a_service_called_vllm_sets_the_port_variable(read, service, own, is_set):
    named = {
        "kind": "Service",
        "metadata": {"name": "vllm"},
        "spec": {"ports": [{"port": 80}], **service},
    }
    (server,) = read(manifests(named, pod(args=["m"], **own)))
    assert any(variable.setter for variable in server.launch.variables.values()) == is_set


def test_a_config_map_gives_variables_with_its_prefix(read):
    data = {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"MODEL": "m"}}
    source = [{"prefix": "MY_", "configMapRef": {"name": "c"}}]
    (server,) = read(manifests(data, pod(args=["$(MY_MODEL)", "--x=$$(MY_MODEL)"], envFrom=source)))
    assert words(server) == ["m", "--x=$(MY_MODEL)"]


def test_a_leader_has_the_cards_of_its_whole_group(read):
    leader = pod(args=["m", "-pp=$(LWS_GROUP_SIZE)"], resources={"limits": {"nvidia.com/gpu": 8}})
    group = {"size": 2, "leaderTemplate": {"spec": leader["spec"]}}
    (server,) = read(
        manifests({"kind": "LeaderWorkerSet", "spec": {"leaderWorkerTemplate": group}})
    )
    assert (words(server), server.launch.host.gpus) == (["m", "-pp=2"], 16)


def test_ray_serve_and_the_production_stack_give_their_keys_as_flags(read):
    config = {"model_loading_config": {"model_id": "m"}, "engine_kwargs": {"max_model_len": 8}}
    serve = yaml.safe_dump({"applications": [{"args": {"llm_configs": [config]}}]})
    (ray,) = read(manifests({"kind": "RayService", "spec": {"serveConfigV2": serve}}))
    model = {"modelURL": "m", "vllmConfig": {"maxModelLen": 8, "extraArgs": ["--a"]}}
    (stack,) = read(manifests({"servingEngineSpec": {"modelSpec": [model]}}))
    assert words(ray) == ["--max_model_len", "8", "m"]
    assert words(stack) == ["m", "--max-model-len", "8", "--a"]


def test_json_is_read_as_json(read):
    (server,) = read(json.dumps(pod(args=["m", "--x", "\U0001f600"]), indent="\t"))
    assert (words(server), server.options[1].words[0].line) == (["m", "--x", "\U0001f600"], 12)


def test_a_large_chart_gives_the_server_at_its_line(read):
    other = manifests(pod(image="nginx", args=["é" * 100] * 100))
    data = {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"M": "m"}}
    server = pod(args=["$(M)", "--last"], envFrom=[{"configMapRef": {"name": "c"}}])
    text = "---\n".join([manifests(data), *[other] * 100, manifests(server)])
    (found,) = read(text)
    assert len(text) > 2**21
    assert words(found) == ["m", "--last"]
    assert "--last" in text.splitlines()[found.options[1].words[0].line - 1]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a: " + "[" * 100_000, "nest"),
        ("services: {a: {extends: b}, b: {extends: a}}", "extends this one"),
        ("services:\n\ta: b", "with a tab"),
        ("include: [file]", "includes itself"),
        ("services: {a: {image: b, command: '${A'}}", "not closed"),
    ],
)
def test_a_file_that_its_runtime_refuses_names_the_cause(read, text, problem):
    with pytest.raises(UsageError, match=problem):
        read(text)


@pytest.mark.parametrize(
    "tool", [["patch", "-p0", "--binary", "-i"], ["git", "apply", "--unidiff-zero", "-p0"]]
)
@pytest.mark.parametrize("context", [0, 3])
@pytest.mark.parametrize("real", [b"a\nb\nc\n", b"\xef\xbb\xbfa\r\nb\r\nc", b"a\nb\r\nc\n"])
def test_a_patch_applies_to_the_files_own_bytes(tmp_path, monkeypatch, tool, context, real):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "my file").write_bytes(real)
    old = file.read_text("utf-8-sig")
    new = old.replace("a", "A").replace("c", "C")
    (tmp_path / "diff").write_bytes(diffs.patch_for(file.name, old, new, context).encode())
    (hunks,) = diffs.hunks_in(diffs.patch_for(file.name, old, new)).values()
    subprocess.run([*tool, "diff"], check=True)
    assert file.read_bytes() == real.replace(b"a", b"A").replace(b"c", b"C")
    assert diffs.applied(old, hunks) == new
