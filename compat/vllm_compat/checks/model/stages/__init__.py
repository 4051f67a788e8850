"""The stages of the pipeline, one to a file. `pipeline.py` has their order."""
