"""A checkpoint says that it is quantized, in words or in a file that the release passes over."""

from ..checkpoint.faults import Cause, Change
from .attempts import Attempt
from .modules import modules_in


def unseen_quantization(attempt: Attempt) -> Cause | None:
    """It has a change if the release sees the quantization after one."""
    settings, weights = attempt.settings, attempt.weights
    if settings is None or attempt.load.method is not None:
        return None
    if weights and not any(module.is_quantized for module in modules_in(weights).values()):
        return None
    sentence = (
        f"{settings.name} says that it is quantized, and this release takes no method from it."
    )
    option = Change(
        f"Pass quantization={settings.method!r}.", options={"quantization": settings.method}
    )
    for change, layer in ((option, "vllm"), (settings.with_method(), "checkpoint")):
        if settings.method and attempt.of(change.applied_to(attempt.model)).load.method:
            return Cause(settings.name, sentence, change, layer=layer)
    advice = "Use the config that the quantizer wrote, or a release that reads this format."
    return Cause(settings.name, sentence, advice=advice)
