"""How a run is carried out, as opposed to what it tests."""

from dataclasses import dataclass, fields
from typing import Any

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

    @classmethod
    def of(cls, options: object, prefix: str = "") -> "Settings":
        """Return the settings that parsed options hold, each under its name with `prefix`."""
        names = [field.name for field in fields(cls) if hasattr(options, prefix + field.name)]
        return cls(**{name: getattr(options, prefix + name) for name in names})


# The keywords of each option that is `--NAME` on the command line and `--compat-NAME` for pytest.
SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "python": {"metavar": "EXE", "help": "use this interpreter's vLLM, and install nothing"},
    "resolve": {
        "choices": RESOLVE_MODES,
        "default": "release",
        "help": "the date as of which pins are chosen",
    },
    "out": {
        "metavar": "DIR",
        "default": DEFAULT_OUT,
        "help": "where results go (default: %(default)s)",
    },
    "fresh": {"action": "store_true", "help": "reuse no earlier verdict"},
    "timeout": {
        "type": float,
        "default": Settings.timeout,
        "metavar": "SECONDS",
        "help": "limit for each step",
    },
    "trust-remote-code": {"action": "store_true", "help": "run code that comes with a model"},
    "require-gpu": {"action": "store_true", "help": "a missing or unusable GPU is an error"},
}
