"""The launches of one call: sort, FC1, FC2 and, for ordered sums, the combine."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from moe_gemm.backends.cutedsl.kernels.specs import (
    CombineSpec,
    ExpandSpec,
    GemmKernel,
    QuantizeSpec,
    SortSpec,
)
from moe_gemm.backends.launch import (
    Call,
    Launch,
    Step,
    dense_copy,
    is_dense,
    run,
)
from moe_gemm.backends.scratch import ScratchMap, aligned, max_tiles, plan_scratch
from moe_gemm.backends.sm90.kernels.spec import DECODE_SCALE
from moe_gemm.formats.geometry import CHUNK_K
from moe_gemm.formats.nvfp4 import BLOCK, InputScales, NVFP4Tensor
from moe_gemm.formats.storage import PackedGemm, PackedWeights
from moe_gemm.jit.cache import Kernel
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.activations import SwiGLU
from moe_gemm.ops.moe import Problem

ROUTES_PER_SORT_CTA = 256
MAX_SORT_CTAS = 64
SLAB_BYTES = 16 << 20
"""As much of the output as stays in L2 beside the data that streams through."""


class _Sizes(NamedTuple):
    """All that follows from the token count."""

    workspace: ScratchMap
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


def _sizes_for(problem: Problem, fc2: GemmKernel, tokens: int) -> _Sizes:
    routes, width = tokens * problem.top_k, problem.hidden
    return _Sizes(
        workspace=plan_scratch(problem, tokens, fc2.native_fp4),
        max_tiles=max_tiles(problem, tokens, fc2.token_tile),
        sort_ctas=min(-(-routes // ROUTES_PER_SORT_CTA), MAX_SORT_CTAS),
        combine_ctas=tokens * -(-width // (CombineSpec.threads * CombineSpec.columns_per_thread)),
        clear_bytes=0 if problem.ordered else 2 * tokens * width,
        slab_blocks=_slab_blocks(problem, fc2.n_tile * fc2.cluster_ctas // fc2.tile_ctas, tokens),
    )


def _named_specs(problem: Problem, fc1: GemmKernel, fc2: GemmKernel) -> dict[str, KernelSpec]:
    specs: dict[str, KernelSpec] = {"sort": SortSpec(), "fc1": fc1, "fc2": fc2}
    if problem.ordered:
        specs["combine"] = CombineSpec(problem.dtype)
    if problem.w4a4:
        specs["quantize"] = QuantizeSpec(problem.dtype, fc1.native_fp4)
        if not fc1.native_fp4:
            specs["expand"] = ExpandSpec()
    return specs


def kernel_specs(problem: Problem, fc1: GemmKernel, fc2: GemmKernel) -> list[KernelSpec]:
    """All that a call may launch."""
    return list(_named_specs(problem, fc1, fc2).values())


def in_whole_chunks(x: NVFP4Tensor) -> NVFP4Tensor:
    """As `Call` needs it, copied only if it must be."""
    blocks = -x.shape[1] % CHUNK_K // BLOCK

    def dense(part: torch.Tensor, padding: int) -> torch.Tensor:
        part = pad(part, (0, padding)) if padding else part
        return part if is_dense(part) else dense_copy(part)

    scales = dense(x.block_scales.view(torch.uint8), blocks).view(torch.float8_e4m3fn)
    return NVFP4Tensor(dense(x.codes, blocks * BLOCK // 2), scales, x.global_scale)


def _addresses(gemm: PackedGemm) -> tuple[int, int, int]:
    biases = 0 if gemm.biases is None else gemm.biases.data_ptr()
    return gemm.data.data_ptr(), gemm.global_scales.data_ptr(), biases


class CutePipeline:
    """A layer's weights with one FC1 and one FC2 kernel. `kernels` are those of `kernel_specs`."""

    def __init__(
        self,
        problem: Problem,
        weights: PackedWeights,
        gemms: tuple[GemmKernel, GemmKernel],
        kernels: Sequence[Kernel],
        sm_count: int,
    ) -> None:
        self.problem, self.weights, self.sm_count = problem, weights, sm_count
        self.fc1, self.fc2 = fc1, fc2 = gemms
        if (fc1.token_tile, fc1.native_fp4) != (fc2.token_tile, fc2.native_fp4):
            raise ValueError(f"{fc1.name} and {fc2.name} disagree on the layout between them")
        self._kernels = dict(zip(_named_specs(problem, *gemms), kernels, strict=True))
        swiglu = problem.activation if isinstance(problem.activation, SwiGLU) else SwiGLU()
        self._activation = (swiglu.limit or math.inf, swiglu.alpha, swiglu.beta)
        self._fc1_weights, self._fc2_weights = _addresses(weights.fc1), _addresses(weights.fc2)
        x_chunks, hidden_chunks = (-(-k // CHUNK_K) for k in (problem.hidden, problem.intermediate))
        blocks = -(-problem.fc1_rows // fc1.n_tile)
        self._fc1_shape: tuple[int, ...] = weights.fc1.panels, x_chunks, hidden_chunks, blocks
        self._fc2_shape = weights.fc2.panels, hidden_chunks, hidden_chunks
        self._fc2_map: tuple[int, ...] = ()
        if problem.precision == "bf16":
            self._fc1_shape += weights.fc1.data.shape
            self._fc2_map = weights.fc2.data.shape
        self._fc1_ctas, self._fc2_ctas = (sm_count - sm_count % g.cluster_ctas for g in gemms)
        self._fc1_counts = blocks * fc1.tile_ctas, self._fc1_ctas
        self._weight_scale = 1.0 if fc2.native_fp4 or problem.precision == "bf16" else DECODE_SCALE
        self._grouping = problem.local_experts, fc1.token_tile
        # No bound method: the cycle would keep the weights alive after the layer is deleted.
        self._sizes = lru_cache(maxsize=64)(partial(_sizes_for, problem, fc2))

    def _steps(self, call: Call) -> list[Step]:
        x, ids, route_weights, out_tensor, scratch, expert_offset, scales = call
        problem, kernels = self.problem, self._kernels
        tokens, width = out_tensor.shape
        at, tiles, sort_ctas, combine_ctas, clear_bytes, slab_blocks = self._sizes(tokens)
        base, out = aligned(scratch.data_ptr()), out_tensor.data_ptr()
        tables = base, base + at.tiles, base + at.tile_progress, base + at.row_tokens
        shared = *tables, base + at.hidden, tiles
        row_routes, route_rows = base + at.row_routes, base + at.route_rows
        rows = base + at.rows if problem.ordered else out
        routes = ids.itemsize, tokens * problem.top_k, problem.top_k, expert_offset
        sort = ids.data_ptr(), *tables, row_routes, route_rows, *routes, *self._grouping

        if scales is None:
            assert isinstance(x, torch.Tensor)
            steps: list[Step] = [("sort", kernels["sort"], (sort, sort_ctas))]
            fc1 = x.data_ptr(), 0, 0, out, clear_bytes, 2 * x.stride()[0], 2 * width
            encode, hidden_scale = 1.0, self._weight_scale
        else:
            steps, x_parts, row_bytes = self._prepare_x(x, scales, base, sort)
            fc1 = *x_parts, out, clear_bytes, row_bytes, row_bytes
            encode, hidden_scale = 1 / scales.fc2, self._weight_scale * scales.fc2
        fc2 = rows, row_routes, route_weights.data_ptr(), width, *self._fc1_counts, hidden_scale
        fc1_gemm = *self._fc1_weights, *shared, *self._fc1_shape
        fc2_gemm = *self._fc2_weights, *shared, *self._fc2_shape, slab_blocks, *self._fc2_map
        steps += (
            ("fc1", kernels["fc1"], (fc1_gemm, (*fc1, *self._activation, encode), self._fc1_ctas)),
            ("fc2", kernels["fc2"], (fc2_gemm, fc2, self._fc2_ctas)),
        )
        if problem.ordered:
            combine = rows, route_rows, out, tokens, problem.top_k, width
            steps.append(("fc2", kernels["combine"], (combine, combine_ctas)))
        return steps

    def _prepare_x(
        self, x: torch.Tensor | NVFP4Tensor, scales: InputScales, base: int, sort: tuple[int, ...]
    ) -> tuple[list[Step], tuple[int, int, int], int]:
        """W4A4's launches before FC1, the three addresses of its x, and the bytes in a row."""
        tokens, kernels = x.shape[0], self._kernels
        at, _, sort_ctas, *_ = self._sizes(tokens)
        row_blocks = self._fc1_shape[1] * CHUNK_K // BLOCK
        blocks = tokens * row_blocks
        if isinstance(x, NVFP4Tensor):
            parts, global_scale = (x.codes.data_ptr(), x.block_scales.data_ptr()), x.global_scale
            steps: list[Step] = [("sort", kernels["sort"], (sort, sort_ctas))]
        else:
            parts, global_scale = (base + at.x_codes, base + at.x_scales), scales.fc1_on_device
            shape = tokens, 2 * x.stride()[0], self.problem.hidden // BLOCK, row_blocks
            quantize = x.data_ptr(), *parts, *shape, sort_ctas, 1 / scales.fc1
            ctas = sort_ctas + min(-(-blocks // QuantizeSpec.threads), self.sm_count)
            steps = [("sort", kernels["quantize"], (sort, quantize, ctas))]
        if self.fc1.native_fp4:
            return steps, (*parts, global_scale.data_ptr()), row_blocks * BLOCK // 2
        expand = *parts, base + at.x_values, blocks
        steps.append(("sort", kernels["expand"], (expand, -(-blocks // ExpandSpec.threads))))
        return steps, (base + at.x_values, 0, global_scale.data_ptr()), row_blocks * BLOCK * 2

    def launch(self, call: Call, device_index: int) -> None:
        """Runs the layer on the current stream."""
        run(self._steps(call), device_index)

    def launches(self, call: Call) -> list[Launch]:
        """The same, as data that `run` takes. The tensors must outlive it."""
        return [Launch(*step) for step in self._steps(call)]
