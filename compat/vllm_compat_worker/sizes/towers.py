"""Fit the encoders of images and sound to a smaller model."""

from __future__ import annotations

from .keys import Config


def fit(full: Config, small: Config) -> Config:
    return {}
