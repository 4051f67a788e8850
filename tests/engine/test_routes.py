import pytest

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def run(compat, tmp_path_factory):
    matrix = tmp_path_factory.mktemp("matrix") / "routes.toml"
    matrix.write_text(f"""
        checks = "pooling"
        weights = "real"

        [[group]]
        vllm = "0.8.5"
        models = "{EMBEDDER}"
        clients = "async-engine"

        [[group]]
        vllm = "latest"
        models = "{RERANKER}"
        clients = "openai"
    """)
    return compat("run", matrix, "--device", "cpu")


@pytest.mark.thorough
def test_real_weights_agree_with_transformers_by_every_route(run):
    cells = run.results["cells"]
    assert [cell["client"] for cell in cells] == [None, "async-engine", None, "openai"]
    for cell in cells:
        assert (cell["status"], "The results are within" in cell["reason"]) == ("pass", True), cell
        assert "Without it" not in cell["reason"]
