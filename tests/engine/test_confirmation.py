from vllm_compat.checks.signature.confirm import confirm
from vllm_compat.core.results import Finding, Outcome
from vllm_compat.runtime.environments.environment import inspect_interpreter


def test_a_source_finding_is_confirmed_where_it_holds_and_refuted_where_not(compat, tmp_path):
    (tmp_path / "app.py").write_text("import vllm\nvllm.SamplingParams(use_beam_search=True)\n")
    run = compat("api", tmp_path / "app.py", "--vllm", "0.8.5", "--confirm")
    (found,) = run.results["findings"]
    assert (run.status, found["details"]["confirmation"]) == (1, "confirmed on 0.8.5")

    older = compat("run", "--model", "arch:LlamaForCausalLM", "--vllm", "0.5.3", "--check", "load")
    files = {
        str(path.relative_to(run.out)): path.read_text() for path in run.out.glob("repro/**/*.py")
    }
    finding = Finding(**found)
    confirm(
        finding, Outcome("fail", "", files=files), inspect_interpreter(older.python("0.5.3")), 600
    )
    assert (finding.severity, finding.details["confirmation"]) == ("note", "refuted on 0.5.3")
