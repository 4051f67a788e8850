from vllm_compat.report.downloads import Downloads


def test_a_script_comes_in_an_archive_only_with_files_that_it_names(tmp_path):
    files = {"repro.py": "print(1)", "fix.py": "open('trained.jinja')", "trained.jinja": "{{ 1 }}"}
    (tmp_path / "repro/a").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "repro/a" / name).write_text(text)
    downloads = Downloads(tmp_path, [f"repro/a/{name}" for name in files])
    assert downloads.offer("repro/a/repro.py")["name"] == "repro.py"
    assert downloads.offer("repro/a/fix.py")["name"] == "a.zip"
