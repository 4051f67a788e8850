"""The pooling requests to explore, drawn by Hypothesis from a release's own fields."""

from __future__ import annotations

import json
import sys
from typing import Any

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

EXAMPLES = 24


def sample(choices: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Every value by itself, since a refused one hides its companions; then combinations."""
    drawn = [{name: value} for name, values in choices.items() for value in values]
    optional = {name: st.sampled_from(values) for name, values in choices.items()}

    @seed(0)
    @settings(
        max_examples=EXAMPLES,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        deadline=None,
    )
    @given(st.fixed_dictionaries({}, optional=optional))
    def keep(request: dict[str, Any]) -> None:
        if request not in drawn:
            drawn.append(request)

    keep()
    return drawn


if __name__ == "__main__":
    print(json.dumps(sample(json.loads(sys.argv[1]))))
