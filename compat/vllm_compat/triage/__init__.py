"""From a pasted bug report to a matrix, a verdict and a reply.

`reading` turns the text into a `Report` and touches nothing else. `investigation` looks up what
the report leaves open, runs the checks, and compares their findings with its tracebacks.
"""
