"""How a run is carried out, as opposed to what it tests."""

from __future__ import annotations

from dataclasses import dataclass

DEVICES = ("auto", "cpu", "cuda")
RESOLVE_MODES = ("release", "today")
CHECKS = ("load", "pooling", "signature", "template")
VIAS = ("vllm", "transformers")
DEFAULT_OUT = "vllm-compat-results"


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    python: str | None = None
    resolve: str = "release"
    trust_remote_code: bool = False
    confirm: bool = False
    fresh: bool = False
    timeout: float = 600
    jobs: int | None = None
    try_releases: int = 0
    require_gpu: bool = False
    shard: str | None = None
