"""What a report says. Pure functions of its text, each linear in its length.

Every repetition that a pattern can be made to retry has a bound, and so has every list.
"""
