import re
import subprocess
from pathlib import Path

from vllm_compat.core import cache
from vllm_compat.runtime.environments import building
from vllm_compat.runtime.environments.environment import Request


def test_every_stand_in_agrees_with_torch_or_its_formula():
    script = Path(__file__).parent / "samples/stand_in_checks.py"
    with building.use(Request("0.8.5"), print, "cpu") as environment:
        command = [environment.python, "-B", script, cache.worker_folder().parent]
        ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    source = "".join(path.read_text() for path in (cache.worker_folder() / "standins").glob("*.py"))
    kernels = set(re.findall(r"(?ms)^@stand_in\(.*?^def (\w+)", source))
    assert len(kernels) > 10
    assert kernels <= set(ran.stdout.split())
