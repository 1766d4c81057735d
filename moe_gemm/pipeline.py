"""The launches of one call on Hopper: sort, FC1, FC2 and, for ordered sums, the combine."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from moe_gemm.activations import SwiGLU
from moe_gemm.kernel_cache import Kernel
from moe_gemm.kernels.sm90.spec import GemmSpec
from moe_gemm.kernels.specs import CombineSpec, KernelSpec, SortSpec
from moe_gemm.problem import Problem
from moe_gemm.weights import PackedWeights
from moe_gemm.workspace import ALIGNMENT, Workspace, max_tiles, plan_workspace

ROUTES_PER_SORT_CTA = 256
MAX_SORT_CTAS = 64
_OPS = ("sort", "fc1", "fc2", "fc2")
SLAB_BYTES = 16 << 20
"""As much of the output as stays in L2 beside the data that streams through."""


class Call(NamedTuple):
    """One call's tensors, dense and aligned as the kernels need them."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    out: torch.Tensor
    scratch: torch.Tensor
    expert_offset: int


class Launch(NamedTuple):
    """A kernel and all its arguments but the stream."""

    op: str
    kernel: Kernel
    arguments: tuple[object, ...]


class _Sizes(NamedTuple):
    """All that follows from the token count."""

    workspace: Workspace
    max_tiles: int
    sort_ctas: int
    combine_ctas: int
    clear_bytes: int
    slab_blocks: int


def _slab_blocks(problem: Problem, n_tile: int, tokens: int) -> int:
    """With a short K, FC2's atomics that miss L2 cost more than reading FC1's output again."""
    blocks = max(SLAB_BYTES // (2 * tokens * n_tile), 1)
    pays = 2 * problem.intermediate <= blocks * n_tile < problem.hidden / 2
    return blocks if pays and not problem.ordered else -(-problem.hidden // n_tile)


def _sizes_for(problem: Problem, fc2: GemmSpec, tokens: int) -> _Sizes:
    routes, width = tokens * problem.top_k, problem.hidden
    return _Sizes(
        workspace=plan_workspace(problem, tokens),
        max_tiles=max_tiles(problem, tokens, fc2.token_tile),
        sort_ctas=min(-(-routes // ROUTES_PER_SORT_CTA), MAX_SORT_CTAS),
        combine_ctas=tokens * -(-width // (CombineSpec.threads * CombineSpec.columns_per_thread)),
        clear_bytes=0 if problem.ordered else 2 * tokens * width,
        slab_blocks=_slab_blocks(problem, fc2.n_tile, tokens),
    )


def kernel_specs(problem: Problem, fc1: GemmSpec, fc2: GemmSpec) -> list[KernelSpec]:
    """In the order of launch."""
    specs: list[KernelSpec] = [SortSpec(), fc1, fc2]
    return [*specs, CombineSpec(problem.dtype)] if problem.ordered else specs


def _current_stream(device_index: int) -> int:
    # The public call builds a Stream object, which costs about as much as a launch.
    return torch._C._cuda_getCurrentRawStream(device_index)


def run(launches: Sequence[Launch], device_index: int) -> None:
    """Launches on the current stream."""
    stream = _current_stream(device_index)
    for _, kernel, arguments in launches:
        kernel(*arguments, stream)


class Pipeline:
    """A layer's weights with one FC1 and one FC2 kernel."""

    def __init__(
        self,
        problem: Problem,
        weights: PackedWeights,
        gemms: tuple[GemmSpec, GemmSpec],
        kernels: Sequence[Kernel],
        sm_count: int,
    ) -> None:
        self.problem, self.weights, self.kernels, self.sm_count = (
            problem,
            weights,
            kernels,
            sm_count,
        )
        self.fc1, self.fc2 = gemms
        swiglu = problem.activation if isinstance(problem.activation, SwiGLU) else SwiGLU()
        self._activation = (swiglu.limit or math.inf, swiglu.alpha, swiglu.beta)
        self._fc1_weights = weights.fc1.data_ptr(), weights.fc1_scales.data_ptr()
        self._fc2_weights = weights.fc2.data_ptr(), weights.fc2_scales.data_ptr()
        hidden_chunks = weights.fc2.shape[2]
        self._fc1_shape = weights.fc1.shape[1], weights.fc1.shape[2], hidden_chunks
        self._fc2_shape = weights.fc2.shape[1], hidden_chunks, hidden_chunks
        self._fc1_blocks = -(-weights.fc1.shape[1] // self.fc1.panels)
        self._grouping = problem.local_experts, self.fc1.token_tile
        # No bound method: the cycle would keep the weights alive after the layer is deleted.
        self._sizes = lru_cache(maxsize=64)(partial(_sizes_for, problem, self.fc2))

    def _arguments(self, call: Call) -> list[tuple[Any, ...]]:
        """Each kernel's, in the order of its named tuples. Making those would cost 5 us a call."""
        x, ids, route_weights, out_tensor, scratch, expert_offset = call
        problem, ctas, blocks = self.problem, self.sm_count, self._fc1_blocks
        tokens, width = x.shape
        at, tiles, sort_ctas, combine_ctas, clear_bytes, slab_blocks = self._sizes(tokens)
        base, out = -(-scratch.data_ptr() // ALIGNMENT) * ALIGNMENT, out_tensor.data_ptr()
        tables = base, base + at.tiles, base + at.tile_progress, base + at.row_tokens
        shared = *tables, base + at.hidden, tiles
        row_routes, route_rows = base + at.row_routes, base + at.route_rows
        rows = base + at.rows if problem.ordered else out

        routes = ids.itemsize, tokens * problem.top_k, problem.top_k, expert_offset
        sort = ids.data_ptr(), *tables, row_routes, route_rows, *routes, *self._grouping
        fc1 = x.data_ptr(), out, clear_bytes, 2 * x.stride()[0], 2 * width, *self._activation
        fc2 = rows, row_routes, route_weights.data_ptr(), width, blocks, ctas
        arguments: list[tuple[Any, ...]] = [
            (sort, sort_ctas),
            ((*self._fc1_weights, *shared, *self._fc1_shape, blocks), fc1, ctas),
            ((*self._fc2_weights, *shared, *self._fc2_shape, slab_blocks), fc2, ctas),
        ]
        if problem.ordered:
            arguments.append(((rows, route_rows, out, tokens, problem.top_k, width), combine_ctas))
        return arguments

    def launch(self, call: Call, device_index: int) -> None:
        """Runs the layer on the current stream."""
        stream = _current_stream(device_index)
        for index, arguments in enumerate(self._arguments(call)):
            self.kernels[index](*arguments, stream)

    def launches(self, call: Call) -> list[Launch]:
        """The same, as data that `run` takes. The tensors must outlive it."""
        launches = []
        specs = kernel_specs(self.problem, self.fc1, self.fc2)
        for index, (*groups, grid) in enumerate(self._arguments(call)):
            named = [
                kind(*group) for kind, group in zip(specs[index].arguments, groups, strict=True)
            ]
            launches.append(Launch(_OPS[index], self.kernels[index], (*named, grid)))
        return launches
