"""Let one process be one rank of a parallel engine, with no others to talk to."""

from __future__ import annotations

import inspect
from typing import Any

import torch.distributed as distributed

# The arguments with which a group of vLLM's opens connections of its own.
CONNECTIONS = (
    "use_device_communicator",
    "use_message_queue_broadcaster",
    "use_pynccl",
    "use_custom_allreduce",
)


def play_rank(rank: int) -> None:
    """From now on, process groups are torch's fake ones, which open no socket."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import parallel_state

    initialize, new_group = distributed.init_process_group, distributed.new_group
    start_group = parallel_state.GroupCoordinator.__init__

    def init_process_group(*arguments: Any, world_size: int, **named: Any) -> None:
        initialize("fake", rank=rank, world_size=world_size, store=FakeStore())

    def start_unconnected(*arguments: Any, **named: Any) -> None:
        given = inspect.signature(start_group).bind(*arguments, **named).arguments
        start_group(**{**given, **dict.fromkeys(given.keys() & CONNECTIONS, False)})

    distributed.init_process_group = init_process_group
    distributed.new_group = lambda ranks=None, *arguments, **named: new_group(ranks)
    # A fake group leaves what it should receive unwritten, and objects would be read from that.
    for name in ("barrier", "broadcast_object_list"):
        setattr(distributed, name, lambda *arguments, **named: None)
    parallel_state.GroupCoordinator.__init__ = start_unconnected
    parallel_state.in_the_same_node_as = lambda group, *arguments, **named: [True] * group.size()
    parallel_state._node_count = lambda group: 1
