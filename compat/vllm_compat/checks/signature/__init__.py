"""Follow a client's source against one release's source, without running either.

It is a small compiler, and each folder uses only those before it: `domain`, `reuse`, `source`,
`semantics`, `rules`, `interpreter`, `libraries`. `analysis` runs the interpreter over each function
of the client, once a release. `reach` then drops the faults that the function's callers guard against.
"""
