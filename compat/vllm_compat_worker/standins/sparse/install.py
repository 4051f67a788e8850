"""Hand vLLM the stand-ins for sparse attention."""

from __future__ import annotations

from ..hooks import Hook

HOOKS: dict[str, Hook] = {}
