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
@pytest.mark.parametrize("check", ["load", "template"])
def test_the_verdict_is_the_clean_files_and_a_note_says_to_save_them_so(run, check, encoding):
    clean, saved = (run.cell(name=name, check=check) for name in ("utf-8", encoding))
    assert saved["status"] == clean["status"] == "pass"
    assert saved["details"].get("capabilities") == clean["details"].get("capabilities")
    further = [note for note in saved["details"]["notes"] if note not in clean["details"]["notes"]]
    assert [note.split()[1] for note in further] == list(EDITED)
    assert all("has no weights" in note for note in clean["details"]["notes"])
