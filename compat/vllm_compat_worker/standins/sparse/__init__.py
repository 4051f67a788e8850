"""Sparse attention, for which vLLM has no CPU path."""
