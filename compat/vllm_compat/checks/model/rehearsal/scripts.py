"""Reproductions and fixes that rehearse a start, on any machine."""

from vllm_compat.checks.flags import as_arguments
from vllm_compat.checks.script import Script, literal
from ..checkpoint.inspection import Inspection
from ..scripts.checkpoint_scripts import laying_out
from .attempts import Attempt, Rehearser

TOO_TIGHT = "AssertionError: too little memory is left for activations"


def for_attempt(rehearser: Rehearser, attempt: Attempt, about_memory: bool = False) -> Script:
    """A script that ends as the attempt did, and passes if the model starts with room to spare."""
    full, set_up = rehearser.full, attempt.set_up
    files = Inspection(rehearser.model, config=full.subject.config, weights=rehearser.weights)
    script = laying_out(full.worker.environment, files)
    script.card = rehearser.card.description()
    remark = f"# vLLM's own CUDA platform, for the {rehearser.card}. No kernel runs."
    if set_up.variables:
        script.add(f"os.environ.update({literal(set_up.variables)})")
    arguments = ", ".join(filter(None, ["folder", as_arguments(rehearser.options(set_up))]))
    if rehearser.model.folder is None and not about_memory:  # An architecture has no size.
        start = f"print(Rehearsal({arguments}, rank={attempt.rank}).whatever_its_size().facts)"
        return script.add(remark, start, ending_in=None if attempt.is_sized else attempt.crash)
    return script.add(
        remark,
        f"facts = Rehearsal({arguments}, rank={attempt.rank}).run().facts",
        "print(facts)",
        'needed = facts["weights"] + (facts["fixed_cache"] or facts["cache"]) + facts["margin"]',
        f'assert needed <= facts["budget"], {TOO_TIGHT.partition(" ")[2]!r}',
        ending_in=attempt.crash,
    )
