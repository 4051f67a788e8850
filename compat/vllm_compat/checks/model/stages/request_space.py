"""The pooling requests to explore, drawn by Hypothesis from a release's own fields."""

import json
import sys
from typing import Any

from hypothesis import strategies as st

from vllm_compat.checks.sampling import distinct_examples

EXAMPLES = 24


def sample(choices: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Draw requests: each value alone, since a refused one hides its companions, then mixtures."""
    drawn = [{name: value} for name, values in choices.items() for value in values]
    optional = {name: st.sampled_from(values) for name, values in choices.items()}
    mixed = distinct_examples(st.fixed_dictionaries({}, optional=optional), EXAMPLES)
    return drawn + [request for request in mixed if request not in drawn]


if __name__ == "__main__":
    print(json.dumps(sample(json.loads(sys.argv[1]))))
