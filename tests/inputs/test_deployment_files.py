from pathlib import Path

import pytest

from vllm_compat.core.errors import UsageError
from vllm_compat.inputs.deployments.reading import find_deployments

FORMS = sorted((Path(__file__).parents[1] / "deployments").iterdir())
VALUES = {"--num-scheduler-steps": "8", "--limit-mm-per-prompt": "image=2", "--task": "generate"}


def read(folder, text):
    (folder / "file").write_bytes(text.encode())
    return find_deployments("file", folder)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("form", FORMS, ids=lambda path: path.name)
@pytest.mark.published
def test_every_form_gives_the_same_options_at_their_lines(tmp_path, form, ending):
    lines = form.read_text().splitlines()
    (deployment,) = read(tmp_path, ending.join(lines) + ending)
    for flag, value in VALUES.items():
        option = deployment.last(flag)
        assert option.value == value
        assert flag[2:] in lines[option.words[0].line - 1].replace("_", "-")
    assert "hunter2" not in str([option.typed for option in deployment.options])


def test_an_unknown_value_keeps_its_name(tmp_path):
    (deployment,) = read(tmp_path, "vllm serve $MODEL --port ${PORT:-80}")
    model, port = deployment.options
    assert (model.value, deployment.shown(model.values[0]), port.value) == (None, "$MODEL", "80")


@pytest.mark.parametrize("ending", [" \\", " \\\n", " \\\n\necho done\n"])
def test_a_backslash_after_the_last_flag_is_harmless(tmp_path, ending):
    (deployment,) = read(tmp_path, f"vllm serve a \\\n --port 80{ending}")
    assert [option.typed for option in deployment.options] == [["a"], ["--port", "80"]]


def test_a_terminals_colours_are_no_part_of_a_command(tmp_path):
    (deployment,) = read(tmp_path, "\x1b[32m# vllm serve a\x1b[0m\n\x1b[1m$ \x1b[0mvllm serve b")
    assert [option.typed for option in deployment.options] == [["b"]]


def test_a_file_that_only_talks_of_a_server_is_refused(tmp_path):
    with pytest.raises(UsageError, match="has no vLLM server"):
        read(tmp_path, "# vllm serve a\necho vllm serve b\n")
