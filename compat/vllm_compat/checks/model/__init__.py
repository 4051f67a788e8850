"""The load and pooling checks: put a model into vLLM, and compare it with transformers."""
