import re
import subprocess
from pathlib import Path

import pytest

from vllm_compat.core import cache
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request

RECURRENT_AND_LATENT = ("convolution", "delta_rule", "latent", "state_space")


def printed_by(*scripts, release="0.8.5"):
    words = set()
    with building.use(Request(release), print, "cpu") as environment:
        for script in scripts:
            path = Path(__file__).parent / "samples" / script
            command = [environment.python, "-B", path, cache.worker_folder().parent]
            ran = subprocess.run(command, capture_output=True, text=True)
            assert ran.returncode == 0, ran.stderr
            words.update(ran.stdout.split())
    return words


def kernels_in(*names):
    folder = cache.worker_folder() / "standins"
    source = "".join(path.read_text() for name in names for path in folder.glob(f"{name}.py"))
    kernels = set(re.findall(r"(?ms)^@stand_in\(.*?^def (\w+)", source))
    assert len(kernels) > 10
    return kernels


def test_every_stand_in_agrees_with_torch_or_its_formula():
    assert kernels_in("*") <= printed_by("stand_in_checks.py", "recurrence_checks.py")


def test_a_large_matrix_is_drawn_once_and_its_rows_differ():
    assert "drawing" in printed_by("drawing_checks.py")


def test_the_samplers_stand_ins_agree_with_its_kernels(newest):
    assert "sampler" in printed_by("sampler_checks.py", release=newest)


def test_kernels_that_are_launched_directly_agree_with_tritons_interpreter(newest):
    compared = printed_by("direct_checks.py", release=newest)
    assert {"refusal", "rounds_as_c_does", "_compute_slot_mappings_kernel"} <= compared
    assert sum(word.endswith("_kernel") for word in compared) >= 15


@pytest.mark.thorough
def test_an_error_planted_in_a_stand_in_fails_its_check():
    assert kernels_in(*RECURRENT_AND_LATENT) <= printed_by("planted_errors.py")
