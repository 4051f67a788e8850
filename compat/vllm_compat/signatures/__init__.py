"""Follow a client's source against one release's source, without running either.

`analysis` drives an abstract interpreter (`statements`, `expressions`, `calls`, `attributes`)
over each function of the client, once per release. `reach` then drops the faults that the
function's callers guard against.
"""
