"""Fit sparse attention to a smaller model, and to short prompts."""

from __future__ import annotations

from .keys import Config


def fit(full: Config, small: Config) -> Config:
    return {}
