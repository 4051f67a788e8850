"""Runs inside a vLLM environment and reports what happened, as plain data.

This is the only code that imports vLLM, torch or transformers. It passes no
verdicts, and it must run on Python 3.9.
"""
