"""Injected cards, since CI has none."""

import pytest

from vllm_compat.devices import Gpu
from vllm_compat.engine.options import engine_options
from vllm_compat.engine.subject import Subject
from vllm_compat.subjects.models import Model


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((9, 0), "bfloat16")])
def test_the_dtype_suits_the_card_and_little_memory_is_taken(tmp_path, capability, dtype):
    subject = Subject(Model("arch:A", "a", None), tmp_path, False, {"torch_dtype": "bfloat16"})
    options = engine_options(subject, Gpu("card", "1", capability, 16 * 2**30), [])
    assert (options["dtype"], options["gpu_memory_utilization"]) == (dtype, 0.25)
