"""Long contexts agree with transformers too."""

from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.results import Outcome
from .engine.trial import Trial


def judge(trial: Trial, workspace: Workspace, outcome: Outcome) -> None:
    """Add to a passing outcome."""
