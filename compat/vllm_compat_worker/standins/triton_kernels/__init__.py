"""Run a release's own Triton kernels without a GPU."""
