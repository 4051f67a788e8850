"""Python environments that hold one vLLM release each."""
