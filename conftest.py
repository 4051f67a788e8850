"""`pytest -m gpu`, `-m cpu` and `-m source` run the shipped matrices. Plain `pytest` does not."""

import re

from vllm_compat.plugin import MARKERS


def pytest_configure(config):
    asked = re.findall(r"(not\s+)?(\w+)", config.option.markexpr)
    if not config.option.compat_matrix and any(name in MARKERS and not no for no, name in asked):
        config.option.compat_matrix = sorted(map(str, config.rootpath.glob("matrices/*.toml")))
