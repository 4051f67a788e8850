"""The cards for which a quantized model is loaded."""

import contextlib
from collections.abc import Iterator

from vllm_compat.checks.workspace import Workspace
from vllm_compat.core.errors import Untested
from vllm_compat.runtime import gpu_workers
from vllm_compat.runtime.cards import USUAL_PROCESSORS, NamedCard, find_card
from vllm_compat_worker import protocol

# The second is for schemes that need a later capability.
DEFAULT_CARDS = ("h100", "b200")


@contextlib.contextmanager
def naming(workspace: Workspace, card: NamedCard | None) -> Iterator[None]:
    """The parts of a `--for-gpu` cell that run on the CPU load its quantization for that card."""
    outer = named_card(workspace)
    workspace.keep("card", None, card or outer)
    try:
        yield
    finally:
        workspace.keep("card", None, outer)


def named_card(workspace: Workspace) -> NamedCard | None:
    card: NamedCard | None = workspace.kept("card", None)
    return card


def cards_to_try(workspace: Workspace) -> list[NamedCard]:
    """The named card or the machine's own, and then the defaults."""
    with workspace.job() as job:
        cuda, architectures = job.call(protocol.describe_build())
    if cuda is None:
        raise Untested(
            "That needs vLLM's CUDA build, and this torch is for the CPU; leave out --python."
        )
    first = named_card(workspace)
    if first is None and (gpu := workspace.gpu):
        first = NamedCard(gpu.name, gpu.name, gpu.capability, gpu.memory, USUAL_PROCESSORS)
    cards: dict[tuple[int, int], NamedCard] = {}
    for card in filter(None, [first, *map(find_card, DEFAULT_CARDS)]):
        if gpu_workers.has_kernels(card.capability, architectures):
            cards.setdefault(card.capability, card)
    if not cards:
        raise Untested("This torch has no kernels for an H100; name a card with --for-gpu.")
    return list(cards.values())
