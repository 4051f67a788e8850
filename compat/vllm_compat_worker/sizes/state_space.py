"""Fit state-space and linear-attention layers to a smaller model."""

from __future__ import annotations

import math

from .keys import WIDTH, Config, first_size, sizes_of

# State-space layers: the number of heads, their size, and their total as a multiple of the width.
STATE_HEADS = (
    ("mamba_n_heads", "mamba_d_head", "mamba_expand"),
    ("n_mamba_heads", "mamba_headdim", "mamba_expand"),
    ("num_heads", "head_dim", "expand"),
)
STATE_GROUPS = ("mamba_n_groups", "mamba_ngroups", "n_groups")


def fit(full: Config, small: Config) -> Config:
    for keys in STATE_HEADS:
        if len(sizes := sizes_of(full, keys)) < len(keys):
            continue
        heads, size, multiple = sizes.values()
        total = multiple * first_size(small, WIDTH)
        if heads * size == multiple * first_size(full, WIDTH) and total % size == 0:
            groups = {
                k: math.gcd(n, total // size) for k, n in sizes_of(full, STATE_GROUPS).items()
            }
            return {keys[0]: total // size, keys[1]: size, **groups}
    return {}
