"""Causes that the releases' sources show.

`of_set_up` has the faults of a set-up. Each other module has `answer(case, failure)` for one kind
of error, which is None where it does not apply.
"""
