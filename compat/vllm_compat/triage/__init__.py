"""From a pasted bug report to a matrix, a verdict and a reply.

`reading` turns the text into a `Report` and touches nothing else. `investigation` asks the `causes`
what the sources show, has `rebuilding` turn the set-up into cells, and has `looking` run those and
pick a finding. `reply` writes the `Answer` out, with the sentences of `catalogue/`.
"""
