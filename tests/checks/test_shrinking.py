from hypothesis import given
from hypothesis import strategies as st

from vllm_compat.checks.shrinking import shrink

NUMBERS = st.lists(st.integers(0, 9), min_size=1, max_size=12)


def without_one(items):
    return (items[:index] + items[index + 1 :] for index in range(len(items)))


def reaching(limit):
    """A list fails if its sum reaches the limit. The fault is the sum, which may be a false 0."""
    return lambda items: sum(items) if sum(items) >= limit else None


@given(NUMBERS, st.data())
def test_the_result_fails_and_nothing_smaller_does(items, data):
    same_fault = reaching(data.draw(st.integers(0, sum(items))))
    smallest, fault = shrink(items, sum(items), without_one, same_fault, max_tries=1000)
    assert fault == same_fault(smallest) == sum(smallest)
    assert all(same_fault(smaller) is None for smaller in without_one(smallest))


@given(NUMBERS, st.integers(0, 20), st.data())
def test_it_stops_at_its_limit_with_an_input_that_fails(items, max_tries, data):
    tried, fails = [], reaching(data.draw(st.integers(0, sum(items))))

    def same_fault(candidate):
        tried.append(candidate)
        return fails(candidate)

    smallest, fault = shrink(items, sum(items), without_one, same_fault, max_tries)
    assert len(tried) <= max_tries
    assert fault == fails(smallest) == sum(smallest)


@given(st.integers(0, 50))
def test_it_ends_although_there_is_always_a_smaller_input(max_tries):
    assert shrink(0, "0", lambda n: [n - 1], str, max_tries) == (-max_tries, str(-max_tries))


def test_the_first_candidate_that_fails_is_taken():
    assert shrink(9, "9", {9: [2, 1], 2: [], 1: []}.get, str, max_tries=9) == (2, "2")
