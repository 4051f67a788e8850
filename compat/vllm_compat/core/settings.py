"""How a run is carried out, as opposed to what it tests."""

from dataclasses import dataclass

DEVICES = ("auto", "cpu", "cuda")
RESOLVE_MODES = ("release", "today")
VIAS = ("vllm", "transformers")
# The kinds of conversation that a template can be required to carry.
CAPABILITIES = (
    "chat",
    "system",
    "multi-turn",
    "text-parts",
    "tools",
    "tool-call",
    "tool-result",
    "json-result",
    "parallel-calls",
    "text-beside-call",
    "object-arguments",
    "string-arguments",
    "no-call-id",
    "empty-tool-calls",
    "null-content",
    "empty-content",
    "reasoning",
    "non-ascii",
    "no-generation-prompt",
    "tools-in-system",
)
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
    allow_untested: bool = False
    shard: str | None = None
