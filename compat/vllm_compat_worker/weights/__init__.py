"""Read, load and repair a checkpoint's weight files.

This package is copied beside reproductions, so its modules import only each other and libraries.
`formats`, `names`, `values` and `hollow` need only the standard library, and the host uses them too.
"""
