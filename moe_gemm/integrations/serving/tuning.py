"""Tuning at start-up, by one of the ranks that share a cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

import autotune
from autotune.support.files import lock_beside, make_folder
from autotune.tables.table import open_table
from moe_gemm.settings import read_settings


@contextmanager
def tuning_alone() -> Iterator[None]:
    """Turns tuning on once no other process that shares the cache is tuning, and reads its rows.

    The system frees a file lock when its holder dies, so the next rank then carries on from the
    last row that was saved. Ranks that cannot write to the cache each tune for themselves.
    """
    settings = read_settings()
    with ExitStack() as stack:
        with suppress(OSError):
            make_folder(settings.cache_dir)
            stack.enter_context(lock_beside(settings.cache_dir / "tuning"))
        open_table(settings.cache_table)
        with autotune.tuning():
            yield
    # An engine sizes its KV cache from the memory that the driver has free.
    torch.cuda.empty_cache()
