"""One file a client. Each defines `drive(folder, model, options)`, as docs/live.md describes.

A driver is also copied beside reproductions, so it imports nothing of ours. It imports its
client inside `drive`, before vLLM, since clients choose vLLM's settings as they load.
"""
