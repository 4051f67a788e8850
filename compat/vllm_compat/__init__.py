"""Does this model, with this chat template and this client, work on this vLLM release?"""

__version__ = "0.1.0"
