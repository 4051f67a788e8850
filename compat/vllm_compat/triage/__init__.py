"""From a pasted bug report to a matrix, a verdict and a reply.

`reading` turns the text into a `Report` and touches nothing else. `investigation` takes each of its
failures through the `routes`, which read sources or run checks, until one gives an `Answer`. `reply`
writes that out, with the sentences of `catalogue/`.
"""
