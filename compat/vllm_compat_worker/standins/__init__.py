"""Plain PyTorch in place of compiled kernels, so an official CUDA wheel runs on the CPU.

A stand-in raises `NotImplementedError` for what it knows that it cannot do, which makes the cell
`untested`. Any other error in one is our bug, and makes the cell an `error`.
"""
