"""This process's place among those that torchrun started."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
from torch import distributed

PATIENCE = timedelta(hours=1)
"""A rank with a warm cache waits at the rendezvous while another compiles and tunes."""
T = TypeVar("T")


class Process(NamedTuple):
    """A process's ranks, as torchrun's variables give them."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def this_process() -> Process | None:
    """Returns None unless torchrun started it. Cluster jobs often set RANK for other reasons."""
    if not (distributed.is_available() and distributed.is_torchelastic_launched()):
        return None
    return Process(*(int(os.environ[name.upper()]) for name in Process._fields))


def is_first() -> bool:
    """Returns whether this process is the one that reports."""
    process = this_process()
    return process is None or process.rank == 0


def choose_device(process: Process | None) -> torch.device:
    """Returns this process's GPU, made the current one, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if process:
        if process.local_world_size > torch.cuda.device_count():
            raise ValueError(
                f"torchrun started {process.local_world_size} processes here, and each needs a "
                f"GPU of its own, but there are {torch.cuda.device_count()}. Without torchrun, "
                "--world_size runs the ranks in turn on one."
            )
        torch.cuda.set_device(process.local_rank)
    return torch.device("cuda", torch.cuda.current_device())


def backend_for(device: torch.device) -> str:
    """Names the library that runs the collectives."""
    return "nccl" if device.type == "cuda" else "gloo"


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Inside, the default process group exists. One that the caller made is left as it is."""
    if distributed.is_initialized():
        yield
        return
    card = device if device.type == "cuda" else None
    distributed.init_process_group(backend_for(device), timeout=PATIENCE, device_id=card)
    yield
    # Not after an error: it could wait for ranks that are waiting for this one.
    distributed.destroy_process_group()


def take_from_first(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrites tensors with rank 0's. One seed need not give the same values on two cards."""
    for tensor in tensors:
        distributed.broadcast(tensor, 0)


def gather(items: list[T]) -> list[T]:
    """Returns all ranks' items, in rank order."""
    lists: list[list[T]] = [[] for _ in range(distributed.get_world_size())]
    distributed.all_gather_object(lists, items)
    return [item for one_rank in lists for item in one_rank]
