"""Small images and sounds that are the same in every process, and conversations that hold them."""

from __future__ import annotations

import base64
import io
from typing import Any

import numpy  # type: ignore[import-not-found, unused-ignore]
from PIL import Image  # type: ignore[import-not-found, unused-ignore]

from ..protocol import Json

# Width and height. One lies and one stands, and no side is a whole number of patches.
SHAPES = ((150, 90), (100, 230))
SECONDS = (1.0, 1.7)
QUESTION = "What is this?"


def sample_items(kind: str, count: int, rate: int) -> list[Any]:
    """The last `count` samples, so that a lone one is not the first of a pair."""
    if kind == "image":
        return [_image(*shape) for shape in SHAPES[-count:]]
    return [_sound(seconds, rate) for seconds in SECONDS[-count:]]


def _image(width: int, height: int) -> Any:
    """Smooth, since libraries resize sharp edges in slightly different ways."""
    colours = numpy.random.RandomState(width).randint(0, 256, (height // 20, width // 20, 3))
    coarse = Image.fromarray(colours.astype("uint8"))
    return coarse.resize((width, height), Image.Resampling.BICUBIC)


def _sound(seconds: float, rate: int) -> Any:
    time = numpy.arange(int(seconds * rate)) / rate
    noise = numpy.random.RandomState(len(time)).randn(len(time))
    return (numpy.sin(2000 * seconds * time * (1 + time)) / 3 + noise / 30).astype("float32")


def conversation(parts: list[Json]) -> list[Json]:
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def as_url_part(image: Any) -> Json:
    """An image as OpenAI's clients send it."""
    file = io.BytesIO()
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
