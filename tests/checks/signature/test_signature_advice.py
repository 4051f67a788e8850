"""Hints, variables and the fitting range, on released vLLM."""

import pytest

pytestmark = pytest.mark.published

HINTS = {
    "from vllm.utils import get_open_port": "vllm.utils.network_utils.get_open_port",
    "from vllm.sampling_params import GuidedDecodingParams": "StructuredOutputsParams",
    "import vllm.entrypoints.openai.tool_parsers": "vllm.tool_parsers",
    "from vllm.utils import FlexibleArgumentParser": "vllm.utils.argparse_utils.FlexibleArgumentParser",
    "vllm.LLM('m', task='embed')": "runner",
    "vllm.SamplingParams(guided_decoding=None)": "structured_outputs",
    "vllm.SamplingParams(use_beam_search=True)": None,
}
VARIABLES = """\
import os, vllm
os.environ["VLLM_USE_V1"] = "0"
os.environ.update(VLLM_ATTENTION_BACKEND="A", VLLM_LOGGING_LEVEL="INFO", VLLM_OF_OUR_OWN="1")
if vllm.__version__ == "0.8.5":
    os.environ.setdefault("VLLM_USE_V1", "1")
print(os.environ.get("VLLM_USE_V1"))
"""


@pytest.fixture
def api(compat, tmp_path):
    def run(source, *releases):
        (tmp_path / "client.py").write_text(source)
        return compat(
            "api", "client.py", *(f"--vllm={release}" for release in releases), cwd=tmp_path
        )

    return run


def test_successors_come_from_moves_and_notices(api):
    run = api(
        "\n".join(f"def f{n}():\n import vllm\n {line}" for n, line in enumerate(HINTS)), "0.35.0"
    )
    found = [finding["details"].get("replacement") for finding in run.results["findings"]]
    assert found == list(HINTS.values())


def test_a_hint_holds_for_each_release_that_it_is_given_for(api):
    run = api("from vllm.utils import get_open_port", "0.1.7", "0.14.1")
    hints = {f["vllm"][0]: f["details"]["replacement"] for f in run.results["findings"]}
    assert hints["0.14.1"] == "vllm.utils.network_utils.get_open_port" != hints["0.1.7"]


def test_a_variable_that_is_no_longer_read_is_a_warning(api):
    run = api(VARIABLES, "0.5.4", "0.8.5", "0.35.0")
    found = [(f["code"], f["name"], f["line"], f["vllm"]) for f in run.results["findings"]]
    names = {"VLLM_USE_V1": 2, "VLLM_ATTENTION_BACKEND": 3}
    assert (run.status, found) == (
        0,
        [("serve.variable", *pair, ["0.35.0"]) for pair in names.items()],
    )


@pytest.mark.parametrize(
    ("releases", "sentence"),
    [
        ([">=0.5.3,<=0.6.3"], "As a requirement: vllm>=0.5.3,<=0.6.2,!=0.5.5\n"),
        (["0.5.3", "0.6.2"], "between those read fit too: vllm>=0.5.3,<=0.6.2\n"),
    ],
)
def test_the_range_that_fits_is_given_as_a_requirement(api, releases, sentence):
    source = "import vllm\nvllm.SamplingParams(use_beam_search=True)\n"
    assert sentence in api(source + "if vllm.__version__ == '0.5.5': vllm.gone", *releases).stdout
