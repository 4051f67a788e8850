"""Plain PyTorch in place of compiled kernels, so an official CUDA wheel runs on the CPU.

The modules here are also joined into the one file that sits beside a reproduction.
So they import only each other and libraries, and their top-level names are unique.
"""
