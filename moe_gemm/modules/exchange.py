"""Moves tokens and results between ranks that each have their own number of tokens.

Both ways are an all-to-all. Unlike an all-gather, it takes uneven and empty parts on every
backend, so there is no padding that would pass for tokens.
"""

from collections.abc import Sequence

import torch
from torch import distributed

Group = distributed.ProcessGroup | None
Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
_ROW_ALIGNMENT = 16
"""The kernels read x in place if its rows are aligned to this many bytes."""


def gather_ints(values: Sequence[int], group: Group, device: torch.device) -> list[list[int]]:
    """Returns every rank's values. It waits for the device."""
    own = torch.tensor(values, dtype=torch.int64, device=device)
    table = own.new_empty(distributed.get_world_size(group), len(values))
    distributed.all_gather(list(table), own, group)
    return table.tolist()


def gather_tokens(inputs: Inputs, counts: Sequence[int], group: Group) -> Inputs:
    """Gathers all ranks' x, ids and weights in rank order, in one collective."""
    x, ids, weights = inputs
    # Narrowed as it is, an id of 2^32 would become expert 0.
    narrow = ids.clamp(-1, torch.iinfo(torch.int32).max) if ids.dtype == torch.int64 else ids
    sizes = [x.shape[1] * x.itemsize, 4 * ids.shape[1], 4 * ids.shape[1]]
    sizes.append(-sum(sizes) % _ROW_ALIGNMENT)

    def fields(rows: torch.Tensor) -> Inputs:
        parts = rows.split(sizes, -1)
        return parts[0].view(x.dtype), parts[1].view(torch.int32), parts[2].view(torch.float32)

    sent = x.new_empty((len(counts), len(x), sum(sizes)), dtype=torch.uint8)
    for field, values in zip(fields(sent), (x, narrow, weights), strict=True):
        field.copy_(values.detach())
    received = sent.new_empty((sum(counts), sum(sizes)))
    distributed.all_to_all_single(
        received, sent.flatten(0, 1), list(counts), [len(x)] * len(counts), group
    )
    return fields(received)


def scatter_sums(partial: torch.Tensor, counts: Sequence[int], group: Group) -> torch.Tensor:
    """Returns the sum of all ranks' results for this rank's tokens, taken in float32."""
    own = counts[distributed.get_rank(group)]
    received = partial.new_empty((len(counts), own, partial.shape[1]))
    distributed.all_to_all_single(
        received.flatten(0, 1), partial, [own] * len(counts), list(counts), group
    )
    return received.sum(0, dtype=torch.float32).to(partial.dtype)


def sum_everywhere(partial: torch.Tensor, group: Group) -> torch.Tensor:
    """Sums all ranks' results in float32, since in 16 bits each step of a ring would round."""
    total = partial.float()
    distributed.all_reduce(total, group=group)
    return total.to(partial.dtype)
