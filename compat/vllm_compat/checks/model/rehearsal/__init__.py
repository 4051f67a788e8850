"""Judge a model for a named GPU, by starting the release's CUDA platform without one."""
