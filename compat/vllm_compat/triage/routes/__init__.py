"""Ways to an answer. Each has `answer(case, failure)`, which is None where it does not apply."""
