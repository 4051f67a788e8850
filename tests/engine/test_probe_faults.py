"""Whichever probe has a bug, hangs or dies, its cell is no plain pass.

To cover a new probe, name it in a `scenario` whose cell calls it.
"""

import dataclasses
import functools
import inspect
from pathlib import Path

import pytest
from injecting import FAULTS, SETTINGS, Injector, bug, sharing_workers

from vllm_compat.inputs.suites import ProjectTest, Suite
from vllm_compat.matrix.cells import Cell
from vllm_compat.run.planning import plan
from vllm_compat.runtime.environments.environment import Request
from vllm_compat_worker import protocol

RELEASE = "0.8.5"
TEMPLATE = Path(__file__).parents[2] / "matrices/templates/calling.jinja"
PROBES = {
    name
    for name, function in inspect.getmembers(protocol, inspect.isfunction)
    if hasattr(function, "__wrapped__")
}
# Only the checks of models call these, and they have no scenario yet.
MODEL_PROBES = set(
    """
    add_adapter add_weights attach_adapter count_parameters describe_build
    describe_engine describe_requests expected_tensors find_class find_lost_keys find_misfits
    finish_requests generate generate_long generate_processor join_towers joins_pairs
    layer_settings load_at_full_size load_for_card loading_report log_probabilities
    long_log_probabilities make_adapter media_log_probabilities media_requests media_taken
    mend_misfits merge_with_llamafactory model_outputs open_processor own_length placeholder_ids
    pool read_config read_engine_config rehearse rename_tensors run_client score_pairs send_media
    send_request start_engine submit_generation takes_float16 tokens_past try_merge
    unstated_scaling unstated_sections
    """.split()  # noqa: SIM905
)
SCENARIOS = {}
CASES = []


def scenario(probes, thorough=False):
    """Register a function that returns a sound cell, in which each of these probes is called.

    Its parameters are fixtures, and `folder` is an empty one. Each fault is injected once for each
    place in the checks from which the cell calls the probe.
    """

    def register(make_cell):
        SCENARIOS[make_cell.__name__] = make_cell
        marks = [pytest.mark.thorough] if thorough else []
        CASES.extend(pytest.param(make_cell.__name__, name, marks=marks) for name in probes.split())
        return make_cell

    return register


def cell_of(check, **axes):
    (cell,) = plan([], {"checks": check, "vllm": RELEASE, **axes}, SETTINGS)
    return cell


@scenario(
    "default_config generate_tokenizer write_config open_chat_handler render_as_server "
    "render_with_transformers limit_memory"
)
def template_file():
    return cell_of("template", templates=str(TEMPLATE))


@scenario("open_tokenizer describe_tokenizer tokenize render_with_transformers")
def template_of_a_model(checkpoint, folder):
    (messages := folder / "chat.json").write_text('[{"role": "user", "content": "Hello"}]')
    model = str(checkpoint())
    return cell_of("template", models=model, base=model, via="transformers", messages=str(messages))


@scenario(
    "describe_parsers parser_strings generate_marked_model limit_memory open_tokenizer "
    "render_with_transformers open_scripted_server start_scripted_server send_turn"
)
def tool_parser():
    return cell_of("tools", templates=str(TEMPLATE), tool_parsers="hermes")


@scenario("describe_flags describe_defaults parse_server_command read_variable")
def deployment(folder):
    (folder / "serve.sh").write_text("VLLM_LOGGING_LEVEL=INFO vllm serve m --max-model-len 64")
    cell = cell_of("serve", deployments=str(folder / "serve.sh"))
    return dataclasses.replace(cell, baseline=cell.environment)  # It spares a second worker.


def project_cell(folder, fixture, call):
    file = folder / "test_it.py"
    file.write_text(f"import pytest\n@pytest.mark.each_vllm\ndef test_it({fixture}): {call}")
    suite = Suite(folder, folder, [file.name], marking=(file,))
    return Cell("test", Request(RELEASE), test=ProjectTest(suite, "test_it.py::test_it"))


@scenario("start_tests run_test resume finish_tests")
def project(folder):
    return project_cell(folder, "engine_options", "engine_options()")


@scenario("describe_release", thorough=True)
def project_with_a_miniature(folder):
    return project_cell(folder, "miniature", "miniature('arch:LlamaForCausalLM')")


@pytest.fixture(scope="module")
def injector_for(request, tmp_path_factory):
    @functools.cache
    def make(name):
        arguments = [
            tmp_path_factory.mktemp(name) if wanted == "folder" else request.getfixturevalue(wanted)
            for wanted in inspect.signature(SCENARIOS[name]).parameters
        ]
        return Injector(SCENARIOS[name](*arguments))

    with sharing_workers():
        yield make


def is_plain_pass(result):
    return result.status == "pass" and not result.not_covered


def test_every_probe_has_a_scenario():
    assert {case.values[1] for case in CASES} == PROBES - MODEL_PROBES


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("name", "probe"), CASES)
def test_a_fault_in_a_probe_is_no_plain_pass(injector_for, name, probe, fault):
    injector = injector_for(name)
    assert is_plain_pass(injector.sound), injector.sound.reason
    assert injector.sites[probe], f"The scenario {name} never calls {probe}."
    wrong = []
    for site in injector.sites[probe]:
        result = injector.judge_with(fault, probe, site)
        if result.status != "error" if fault is bug else is_plain_pass(result):
            wrong.append(f"{result.status} ({result.reason}) from {' < '.join(site)}")
    assert not wrong, "\n".join(wrong)
