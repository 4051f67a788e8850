"""What runs vLLM: the package index, environments, worker processes and GPUs."""
