import pytest

from vllm_compat.core.settings import Settings
from vllm_compat.run.planning import plan

pytestmark = pytest.mark.published

MATRIX = """
vllm = ["0.11.0", "0.8.5", "0.36.0"]
requests = ["a.json", "b.json"]
[[exclude]]
request = "b.json"
vllm = "0.8.5"
"""


def cells_in(folder, body='{"prompt": "a"}'):
    (folder / "matrix.toml").write_text(MATRIX)
    for name in ("a.json", "b.json"):
        (folder / name).write_text(body)
    return plan([str(folder / "matrix.toml")], {}, Settings())


def test_each_file_gets_a_cell_on_each_release_with_another_beside_it(tmp_path):
    assert sorted((cell.id, cell.baseline.vllm) for cell in cells_in(tmp_path)) == [
        ("requests[a.json, vllm 0.11.0]", "0.8.5"),
        ("requests[a.json, vllm 0.36.0]", "0.8.5"),
        ("requests[a.json, vllm 0.8.5]", "0.36.0"),
        ("requests[b.json, vllm 0.11.0]", "0.8.5"),
        ("requests[b.json, vllm 0.36.0]", "0.8.5"),
    ]


def test_a_changed_request_is_judged_anew(tmp_path):
    first, again = (cells_in(tmp_path)[0].fingerprint for _ in range(2))
    assert first == again != cells_in(tmp_path, '{"prompt": "a", "n": 2}')[0].fingerprint
