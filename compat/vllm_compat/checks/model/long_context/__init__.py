"""Rope scaling, sliding windows and chunked prefill, tried with short prompts."""

from .judging import judge

__all__ = ["judge"]
