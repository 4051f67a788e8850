"""A checkpoint whose files were saved again on Windows."""

import json

import pytest

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>\n{% endfor %}"
EDITED = ("chat_template.jinja", "config.json", "tokenizer_config.json")


@pytest.fixture(scope="module")
def run(compat, checkpoint, tmp_path_factory):
    models = []
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        folder = checkpoint()
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        for name in EDITED:
            (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
        models.append(f"{{ name = '{encoding}', id = {json.dumps(str(folder))} }}")
    matrix = tmp_path_factory.mktemp("matrix") / "saved.toml"
    matrix.write_text(f"vllm = '0.8.5'\nmodels = [{', '.join(models)}]")
    return compat("run", matrix, "--device", "cpu")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_the_release_cannot_read_fails_and_has_a_tried_fix(run, encoding):
    assert run.cell(name="utf-8", check="load")["status"] == "pass"
    (finding,) = run.findings(run.cell(name=encoding, check="load"))
    assert (finding["layer"], finding["name"]) == ("checkpoint", "config.json")
    assert "byte order mark" in finding["message"]
    assert finding["fix"]["verified"]
    assert all(name in finding["fix"]["summary"] for name in EDITED)


@pytest.mark.thorough
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_its_scripts_work(run, encoding):
    (finding,) = run.findings(run.cell(name=encoding, check="load"))
    run.assert_reproduces(finding)
    run.assert_fix_works(finding)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_template_gets_the_clean_files_verdict_and_a_note_says_to_save_them_so(run, encoding):
    clean, saved = (run.cell(name=name, check="template") for name in ("utf-8", encoding))
    assert saved["status"] == clean["status"] == "pass"
    assert saved["details"]["capabilities"] == clean["details"]["capabilities"]
    further = [note for note in saved["details"]["notes"] if note not in clean["details"]["notes"]]
    assert [note.split()[1] for note in further] == list(EDITED)
