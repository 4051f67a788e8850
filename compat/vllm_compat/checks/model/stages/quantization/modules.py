"""A checkpoint's modules, and how each is stored, as the names, types and shapes show."""

import copy
import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any

from vllm_compat.inputs.weights import Weights
from vllm_compat_worker.weights.formats import Tensor
from ...checkpoint.full_size import Expected
from ..weights import FLOATS

# bitsandbytes names its further tensors after the weight.
NAME = re.compile(r"(?P<module>.+?)\.(?P<part>weight\.(nested_|absmax|quant_).*|[^.]+)")
MAIN = ("qweight", "weight_packed", "weight")
SCALES = ("scales", "weight_scale", "weight_scale_inv")
# Projections that vLLM computes as one, by its name for that.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


@dataclass
class Module:
    name: str
    parts: dict[str, Tensor] = field(default_factory=dict)

    @property
    def main(self) -> str | None:
        return next((part for part in MAIN if part in self.parts), None)

    @property
    def is_quantized(self) -> bool:
        return self.main is not None and self.parts[self.main].dtype not in FLOATS

    @property
    def is_plain_matrix(self) -> bool:
        weight = self.parts.get("weight")
        return weight is not None and len(weight.shape) == 2 and not self.is_quantized

    @property
    def scales(self) -> str | None:
        return next((part for part in SCALES if part in self.parts), None)

    @property
    def storage(self) -> str:
        assert self.main is not None
        return f"{self.parts[self.main].dtype} {self.main}" if self.is_quantized else "16 bits"

    def geometry(self, plain: list[int] | None) -> dict[str, Any]:
        """Return the "bits", "group" and "block" that its shapes show. `plain` is the unquantized shape."""
        if not (self.is_quantized and self.main and self.scales and plain and len(plain) == 2):
            return {}
        (rows, columns), main = plain, self.parts[self.main]
        scales, found = self.parts[self.scales].shape, dict[str, Any]()
        if main.size * 8 % (rows * columns or 1) == 0:
            found["bits"] = main.size * 8 // (rows * columns or 1)
        if self.main == "qweight":
            scales = scales[::-1]
        if len(scales) != 2 or not all(scales):
            return {**found, "block": None}
        if scales[0] == rows:
            return {**found, "group": columns // scales[1] if scales[1] > 1 else -1}
        return {**found, "block": [_block(rows, scales[0]), _block(columns, scales[1])]}


def _block(size: int, count: int) -> int:
    """Return the power of two that cuts `size` into `count` blocks, of which the last may be short."""
    return 1 << (-(-size // count) - 1).bit_length()


def modules_in(weights: Weights) -> dict[str, Module]:
    modules: dict[str, Module] = {}
    for name, stored in weights.tensors.items():
        if match := NAME.fullmatch(name):
            module = modules.setdefault(match["module"], Module(match["module"]))
            module.parts[match["part"]] = stored.tensor
    return modules


def module_of(tensor: str) -> str:
    match = NAME.fullmatch(tensor)
    return match["module"] if match else tensor


def fused_with(module: str) -> list[str]:
    """Return the module and those that vLLM joins with it."""
    parent, dot, leaf = module.rpartition(".")
    group = next((group for group in FUSED.values() if leaf in group), (leaf,))
    return [f"{parent}{dot}{name}" for name in group]


def parts_of(layer: str) -> list[str]:
    """Return the modules that a checkpoint has for a layer of vLLM's."""
    parent, dot, leaf = layer.rpartition(".")
    return [f"{parent}{dot}{name}" for name in FUSED.get(leaf, (leaf,))]


def as_unquantized(weights: Weights, expected: Expected | None) -> Weights:
    """Return the checkpoint with a plain weight for each quantized module, to explain its other faults."""
    modules, tensors = modules_in(weights), {}
    for name, stored in weights.tensors.items():
        module = modules.get(module_of(name))
        if module and module.is_quantized and not name.endswith(".bias"):
            plain = f"{module.name}.weight"
            shape = expected.shapes.get(plain, ()) if expected else ()
            tensor = dataclasses.replace(stored.tensor, shape=tuple(shape))
            tensors[plain] = dataclasses.replace(stored, tensor=tensor)
        elif not name.endswith("_scale") or (expected and name in expected.shapes):
            tensors[name] = stored
    view = copy.copy(weights)
    view.tensors = tensors
    return view
