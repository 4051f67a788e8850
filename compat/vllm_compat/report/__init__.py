"""One module a format. Each renders `Results` and nothing else."""
