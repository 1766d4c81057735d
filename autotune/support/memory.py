"""Tells a lack of memory from other failures, which torch does only for a GPU's memory."""

import errno
import re

import torch

_HOST_ALLOCATION = re.compile("DefaultCPUAllocator|bad_alloc|Cannot allocate memory")


def memory_shortage(error: BaseException) -> str | None:
    """Says which memory ran out, or returns None if the error has another cause."""
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory on the GPU"
    is_host = (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and _HOST_ALLOCATION.search(str(error)))
    )
    return "out of memory on the host" if is_host else None
