"""Revisions of one repository, on a hub on loopback."""

import pytest

pytestmark = pytest.mark.engine
CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
SOUND = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def test_two_revisions_that_differ_get_different_verdicts(compat, mock_hub, tmp_path):
    for ref, template in {"main": SOUND, "broken": SOUND + "{% endif %}"}.items():
        files = {"config.json": CONFIG, "tokenizer_config.json": {"chat_template": template}}
        mock_hub.publish(files, ref)
    (tmp_path / "matrix.toml").write_text(
        'vllm = "0.8.5"\nchecks = "template"\n'
        'models = ["org/model", {id = "org/model", options = {revision = "broken"}}]'
    )
    run = compat("run", tmp_path / "matrix.toml")
    verdicts = {cell["row"]: cell["status"] for cell in run.results["cells"]}
    assert verdicts == {"org/model": "pass", "org/model (revision=broken)": "fail"}
    assert not mock_hub.users_files()
