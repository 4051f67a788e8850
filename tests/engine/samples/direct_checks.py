"""Hold each kernel that is launched directly against Triton's interpreter, in real engines.

Prints the name of each kernel that was compared. Run in the newest release.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from sparse_runs import gap

# isort: split
import triton
import triton.language as tl

from vllm_compat_worker.standins.triton_kernels import direct
from vllm_compat_worker.standins.triton_kernels.language import LAUNCH

interpreted = sys.modules["triton.runtime.interpreter"].InterpretedFunction
launch, interpret = interpreted.run, interpreted.run.__wrapped__
SMALL = 2**20


def written(tensors):
    """Return what the arguments hold, and the places that were reached through addresses."""
    stored = [memory[places] for memory, places, _ in LAUNCH.overwritten]
    return [*(tensor.clone().numpy() for tensor in tensors), *stored]


def both_ways(kernel, *given, **named):
    name = kernel.fn.__name__
    if not direct.has_run(kernel.fn, named["grid"], given, named):
        return launch(kernel, *given, **named)
    tensors = [t for t in (*given, *named.values()) if torch.is_tensor(t) and t.numel() < SMALL]
    tensors = [tensor for tensor in tensors if tensor.dtype != torch.bfloat16]
    ours = written(tensors)
    direct.undo_stores()
    interpret(kernel, *given, **named)
    for got, expected in zip(ours, written(tensors), strict=True):
        tolerance = 1e-5 if got.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=name)
    print(name, flush=True)


@triton.jit
def rounds_as_c_does(given, out, divisor, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    values = tl.load(given + at, mask=at < 5, other=-7)
    tl.store(out + at, values // divisor)
    tl.store(out + SIZE + at, values % divisor)
    tl.store(out + 2 * SIZE + at, (values / divisor).to(tl.int32))
    tl.store(out + 3 * SIZE + at, values * 2**30)
    tl.store(out + 4 * SIZE, tl.sum(values > 0) + tl.max(values) - 20 // values.shape[0])


@triton.jit
def stores_then_needs_more(out):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(out + at) + 1)
    tl.atomic_add(out + at, 10)


@triton.jit
def is_refused(out):
    tl.store(out + tl.arange(0, 3), 1)


counted = torch.zeros(4, dtype=torch.int32)
stores_then_needs_more[(2,)](counted)
assert counted.tolist() == [22] * 4
assert stores_then_needs_more.fn in direct.LEFT_TO_INTERPRETER
try:
    is_refused[(1,)](counted)
except Exception as error:
    print("refusal" if "power of 2" in str(error) else error)

interpreted.run = both_ways
numbers = torch.tensor([-9, -1, 0, 4, 11], dtype=torch.int32)
rounds_as_c_does[(1,)](numbers, torch.zeros(33, dtype=torch.int32), 4, SIZE=8)
with tempfile.TemporaryDirectory() as folder:
    for architecture in ("Qwen3NextForCausalLM", "DeepseekV32ForCausalLM"):
        case = {"architecture": architecture, "lengths": (5, 14, 150)}
        assert gap(Path(folder, architecture), case) < 1e-3
