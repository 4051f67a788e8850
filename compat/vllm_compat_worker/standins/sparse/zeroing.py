"""Clear new blocks of the cache. A compressor takes so many that Triton's interpreter is too slow."""

from __future__ import annotations

import ctypes
import inspect
from typing import Any

from torch import Tensor

from ..arguments import ANY, stand_in

WORD_BYTES = 4


@stand_in(BLOCK_SIZE=ANY)
def zero_kv_blocks(
    seg_addrs_ptr: Tensor,
    seg_block_strides_ptr: Tensor,
    seg_page_sizes_ptr: Tensor,
    block_ids_ptr: Tensor,
) -> None:
    """Each segment of the cache has an address, and a stride and a page size in words."""
    segments = seg_addrs_ptr.tolist(), seg_block_strides_ptr.tolist(), seg_page_sizes_ptr.tolist()
    for address, stride, size in zip(*segments):
        for block in block_ids_ptr.tolist():
            ctypes.memset(address + block * stride * WORD_BYTES, 0, size * WORD_BYTES)


class AnyGrid:
    def __getitem__(self, grid: Any) -> Any:
        return zero_kv_blocks


def zero_quickly(module: Any) -> None:
    """A kernel with other arguments is left to the interpreter."""
    names = getattr(getattr(module, "_zero_kv_blocks_kernel", None), "arg_names", None)
    if names == [*inspect.signature(zero_kv_blocks).parameters, "BLOCK_SIZE"]:
        module._zero_kv_blocks_kernel = AnyGrid()
