"""Read, load and repair a checkpoint's weight files.

`formats`, `names`, `values` and `hollow` need only the standard library, and the host uses them too.
"""
