"""Build a small copy of a model, run it in an engine, and ask transformers for its answers."""
