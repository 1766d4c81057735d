"""A layer whose experts, or their channels, are spread over the ranks of a process group."""

from collections.abc import Sequence

import torch
from torch import distributed
from typing_extensions import override

from moe_gemm._checks import ACTIVATION_DTYPES, check_choice, check_int, check_tensor
from moe_gemm.modules import arguments, exchange
from moe_gemm.modules.exchange import Group, Inputs
from moe_gemm.modules.fused_moe import FusedMoE
from moe_gemm.modules.whole_loads import LoadsWhole
from moe_gemm.ops.presets import PARALLEL_MODES

_REFUSED = -1
"""A rank whose own arguments are wrong sends this in place of its token count."""


def _check_alike(name: str, values: Sequence[object]) -> None:
    if len(set(values)) > 1:
        raise ValueError(f"{name} must be the same on every rank, got {list(values)}")


def _check_shares(layer: FusedMoE, mode: str, group: Group) -> None:
    """Ranks whose layers do not add up to one would give a wrong sum, or hang."""
    total, local = layer.num_experts, layer.local_experts
    own = PARALLEL_MODES.index(mode), layer.hidden_size, total, layer.expert_offset, local
    modes, hidden, totals, offsets, sizes = zip(
        *exchange.gather_ints(own, group, layer.device), strict=True
    )
    _check_alike("mode", [PARALLEL_MODES[index] for index in modes])
    _check_alike("the layer's hidden size", hidden)
    _check_alike("the layer's num_experts", totals)
    ranges = [range(first, first + size) for first, size in zip(offsets, sizes, strict=True)]
    if mode.endswith("EP"):
        bounds = sorted((held.start, held.stop) for held in ranges)
        fits = [0, *(stop for _, stop in bounds)] == [*(start for start, _ in bounds), total]
    else:
        fits = set(sizes) == {total}
    if not fits:
        where = "exactly one rank" if mode.endswith("EP") else "every rank"
        raise ValueError(
            f"mode {mode!r} needs each of the {total} experts on {where}, but the ranks hold "
            + ", ".join(f"{held[0]}..{held[-1]}" for held in ranges)
        )


class ParallelMoE(LoadsWhole):
    """This rank's `FusedMoE`, with the collectives that make it the whole layer.

    Building it and calling it are collective: every rank of the group must do so, in one order.

    Args:
        layer: This rank's experts (`DEP`, `TEP`), or its channels of every expert (`DTP`, `TTP`).
        mode: Under `DEP` and `DTP` each rank has tokens of its own. Under `TEP` and `TTP` all
            ranks are given the same tokens.
        group: The default group if None. NCCL for GPUs, gloo for CPUs.
    """

    def __init__(self, layer: FusedMoE, mode: str, group: Group = None) -> None:
        super().__init__()
        if not isinstance(layer, FusedMoE):
            raise TypeError(f"layer must be a FusedMoE, got {type(layer).__name__}")
        check_choice("mode", mode, PARALLEL_MODES)
        if not distributed.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group before ParallelMoE")
        self._rank, self._ranks = distributed.get_rank(group), distributed.get_world_size(group)
        if self._rank < 0:
            raise ValueError(f"group must hold this process, rank {distributed.get_rank()}")
        _check_shares(layer, mode, group)
        self.layer, self._mode, self._group = layer, mode, group
        self._splits_tokens = mode.startswith("D")

    def forward(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        token_counts: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """Returns `[T, H]` for this rank's T tokens, summed over all ranks' experts.

        Args:
            x: `[T, H]`, bfloat16 or float16. T may be 0.
            topk_ids: `[T, k]` global expert ids.
            topk_weights: `[T, k]`.
            token_counts: Every rank's T, given on all ranks or on none. Without it, `DEP` and
                `DTP` ask the other ranks, which waits for the device.
        """
        inputs = x, topk_ids, topk_weights
        if token_counts is None and self._splits_tokens:
            token_counts = self._ask_for_counts(inputs)
        else:
            self._check_inputs(inputs)
            token_counts = self._check_counts(token_counts, len(x))
        if not any(token_counts):
            return x.new_empty(x.shape)
        return self._combine(self.layer(*self._dispatch(inputs, token_counts)), token_counts)

    def _dispatch(self, inputs: Inputs, counts: Sequence[int]) -> Inputs:
        if self._splits_tokens:
            return exchange.gather_tokens(inputs, counts, self._group)
        return inputs

    def _combine(self, partial: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        if self._splits_tokens:
            return exchange.scatter_sums(partial, counts, self._group)
        return exchange.sum_everywhere(partial, self._group)

    def _check_inputs(self, inputs: Inputs) -> None:
        layer = self.layer
        check_tensor("x", inputs[0], ACTIVATION_DTYPES)
        arguments.check_inputs(*inputs, layer.hidden_size, layer.device)

    def _check_counts(self, counts: Sequence[int] | None, tokens: int) -> list[int]:
        if counts is None:
            return [tokens] * self._ranks
        if not isinstance(counts, Sequence):
            raise TypeError(f"token_counts must be a list of ints, got {type(counts).__name__}")
        counts = [check_int("each of token_counts", count, 0) for count in counts]
        if len(counts) != self._ranks or counts[self._rank] != tokens:
            raise ValueError(
                f"token_counts must have {self._ranks} entries, with x's {tokens} tokens at "
                f"[{self._rank}], got {counts}"
            )
        if not self._splits_tokens:
            _check_alike(f"under {self._mode}, the token count", counts)
        return counts

    def _ask_for_counts(self, inputs: Inputs) -> Sequence[int]:
        """Wrong arguments on one rank are an error on all, so that none is left waiting."""
        device = self.layer.device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{self._mode} needs token_counts during CUDA graph capture")
        try:
            self._check_inputs(inputs)
        except (TypeError, ValueError):
            exchange.gather_ints((_REFUSED, 0, 0), self._group, device)
            raise
        own = *inputs[1].shape, ACTIVATION_DTYPES.index(inputs[0].dtype)
        counts, top_ks, dtypes = zip(*exchange.gather_ints(own, self._group, device), strict=True)
        if _REFUSED in counts:
            raise ValueError(f"rank {counts.index(_REFUSED)} was called with wrong arguments")
        _check_alike("the width of topk_ids", top_ks)
        _check_alike("x's dtype", [ACTIVATION_DTYPES[index] for index in dtypes])
        return counts

    def warmup(self, max_tokens: int, top_k: int, dtype: torch.dtype = torch.bfloat16) -> None:
        """Warms the layer up for `max_tokens` over all ranks. It joins no collective."""
        self.layer.warmup(max_tokens, top_k, dtype)

    @override
    def extra_repr(self) -> str:
        return f"mode={self._mode}, rank={self._rank} of {self._ranks}"
