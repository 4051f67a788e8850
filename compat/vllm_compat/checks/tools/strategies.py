"""Hypothesis strategies for a call's arguments. Run as a module, it prints a seeded sample."""

import json
import sys

from hypothesis import strategies as st

from vllm_compat.checks.sampling import distinct_examples

PIECES = ["Oslo", "a b", *"\"'\\\n{}[]<>&,=é😀"]
KEYS = st.sampled_from(["city", "name", "arguments", "path", "max_days", "x"])
# Formats without quotes cannot tell a string's outer spaces from their own.
STRINGS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join).map(str.strip)
NUMBERS = st.integers(-1000, 10**10) | st.sampled_from([-0.25, 1.5, 1e-7])
SCALARS = st.one_of(STRINGS, STRINGS, NUMBERS, st.booleans(), st.none())
LISTS = st.lists(STRINGS, max_size=2) | st.lists(st.integers(0, 9), max_size=2)
VALUES = st.one_of(SCALARS, SCALARS, LISTS, st.dictionaries(KEYS, SCALARS | LISTS, max_size=2))

if __name__ == "__main__":
    arguments = st.dictionaries(KEYS, VALUES, min_size=1, max_size=4)
    print(json.dumps(distinct_examples(arguments, int(sys.argv[1]))))
