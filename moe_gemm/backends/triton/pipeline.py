"""The Triton launches of one call: sort, FC1, FC2 and, for ordered sums, the combine.

With FP8 activations, a quantiser also runs before each GEMM.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from typing_extensions import override

from moe_gemm.backends.base import KernelLauncher
from moe_gemm.backends.launch import Call, Step, dense_copy, is_dense
from moe_gemm.backends.scratch import (
    ScratchMap,
    aligned,
    bfloat16_hidden_bytes,
    max_rows,
    plan_scratch,
)
from moe_gemm.backends.triton.activations import FORMULAS, formula_constants
from moe_gemm.backends.triton.kernels import specs
from moe_gemm.backends.triton.kernels.toolchain import lacks_atomics
from moe_gemm.backends.triton.tactics import TritonTactic
from moe_gemm.formats import e4m3
from moe_gemm.formats.base import Matrix, QuantizedTensor
from moe_gemm.formats.fp8 import FP8Tensor
from moe_gemm.formats.geometry import FP8_CHUNK_K, cdiv
from moe_gemm.formats.storage import PackedGemm, PackedWeights
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem

SORT_CTAS = 256
"""With fewer experts than this, several CTAs share an expert's routes."""
SPARE_SHARE, SPARE_ROUTES = 1.25, 4
"""The grids have room for so much more than this rank's expected routes."""
ROW_COUNT = 4
"""Where in the scratch the sort leaves the count of its rows, after that of the tiles' slots."""


class _Sizes(NamedTuple):
    """The sizes that follow from a call's token count."""

    scratch: ScratchMap
    fp8_hidden: tuple[int, int]
    """Where FC2's input has its codes and its scales, if it is FP8."""
    shares: int
    expected_rows: int
    fc1_ctas: int
    fc2_ctas: int


def _sizes_for(
    problem: Problem, fc1: TritonTactic, fc2: TritonTactic, tokens: int, like_tokens: int
) -> _Sizes:
    routes, experts = tokens * problem.top_k, problem.local_experts
    shares = min(cdiv(routes, specs.SORT_BLOCK), cdiv(SORT_CTAS, experts))
    # A CTA with no tile still takes an SM for a moment, so the grid is not for the worst routing.
    local_routes = like_tokens * problem.top_k * experts / problem.num_experts
    rows = min(int(SPARE_SHARE * local_routes) + SPARE_ROUTES, routes)
    tiles = min(rows, experts) + (rows - min(rows, experts)) // fc1.token_tile
    ctas = tiles * cdiv(problem.fc1_rows, fc1.n_tile), tiles * cdiv(problem.hidden, fc2.n_tile)
    at, (values, codes, _) = scratch_for(problem, tokens, fc2.arch), _hidden_bytes(problem, tokens)
    return _Sizes(at, (at.hidden + values, at.hidden + values + codes), shares, rows, *ctas)


def is_ordered(problem: Problem, arch: str) -> bool:
    """Whether a token's rows are stored and then summed in order."""
    return problem.ordered or lacks_atomics(arch)


def _hidden_bytes(problem: Problem, tokens: int) -> tuple[int, int, int]:
    """The sizes of FC1's output, and of its codes and scales in FP8."""
    rows, width = max_rows(problem, tokens) * problem.inputs.is_quantized, problem.intermediate
    codes, scales = aligned(rows * width), 4 * rows * cdiv(width, FP8_CHUNK_K)
    return bfloat16_hidden_bytes(problem, tokens), codes, scales


def scratch_for(problem: Problem, tokens: int, arch: str) -> ScratchMap:
    """Lays out the scratch of a call."""
    rounded = tokens * problem.inputs.is_quantized
    sizes = sum(_hidden_bytes(problem, tokens)), (rounded * problem.hidden, 4 * rounded, 0)
    return plan_scratch(problem, tokens, *sizes, ordered=is_ordered(problem, arch))


def _matrix_arguments(gemm: PackedGemm) -> tuple[int, ...]:
    """Returns the arguments that both GEMMs start with."""
    shape = len(gemm.names) * gemm.rows, gemm.width
    return *gemm.addresses(), int(gemm.biases is not None), *shape


def kernel_specs(problem: Problem, fc1: TritonTactic, fc2: TritonTactic) -> dict[str, KernelSpec]:
    """The kernels that a call may launch, by name."""
    ordered = is_ordered(problem, fc2.arch)
    formula, gated = FORMULAS[problem.activation.name].name, problem.activation.gated
    found: dict[str, KernelSpec] = {
        "sort": specs.sort_spec(),
        "fc1": specs.fc1_spec(fc1.loop(problem), problem.fc1_dtype, formula, gated=gated),
        "fc2": specs.fc2_spec(fc2.loop(problem), problem.dtype, ordered=ordered),
    }
    if problem.inputs.is_quantized:
        found["quantize_x"] = specs.quantize_tokens_spec(problem.dtype, problem.hidden)
        found["quantize_hidden"] = specs.quantize_groups_spec()
    if ordered:
        found["combine"] = specs.combine_spec(problem.dtype)
    return found


class TritonPipeline(KernelLauncher):
    """One FC1 and one FC2 kernel. `kernels` are those of `kernel_specs`, loaded."""

    reads_maps = True

    def __init__(
        self,
        problem: Problem,
        weights: PackedWeights,
        tactics: tuple[TritonTactic, TritonTactic],
        kernels: Sequence[Kernel],
    ) -> None:
        self.problem, self.weights = problem, weights
        self.fc1, self.fc2 = fc1, fc2 = tactics
        self._kernels = dict(zip(kernel_specs(problem, fc1, fc2), kernels, strict=True))
        self._ordered = is_ordered(problem, fc2.arch)
        if fc1.token_tile != fc2.token_tile:
            raise ValueError(f"{fc1} and {fc2} disagree on the layout between them")
        self._gate = formula_constants(problem.activation)
        self._matrices = _matrix_arguments(weights.fc1), _matrix_arguments(weights.fc2)
        # No bound method: the cycle would keep the weights alive after the layer is deleted.
        self._sizes = lru_cache(maxsize=64)(partial(_sizes_for, problem, fc1, fc2))

    def _routing(self, call: Call) -> tuple[int, ...]:
        """The arguments that the sort and the combine start with."""
        ids, slots, padding = call.ids, call.expert_map, call.padding
        mapping = (0, 0) if slots is None else (slots.data_ptr(), len(slots))
        experts = padding.capacity if padding else 0, self.problem.local_experts
        return ids.data_ptr(), ids.itemsize // 4, call.expert_offset, *mapping, *experts

    def _sort(self, call: Call, sizes: _Sizes, tables: tuple[int, ...], device: int) -> Step:
        """Sums that are added atomically need the output zeroed, or at least its used rows."""
        problem, (tokens, width) = self.problem, call.out.shape
        row_words = 0 if self._ordered else width // 2
        zeroes_all = call.padding is None or call.padding.zero_unused
        words = (tokens * row_words, 0) if zeroes_all else (0, row_words)
        clear, routes = (call.out.data_ptr(), *words), (tokens * problem.top_k, sizes.shares)
        arguments = *self._routing(call), *tables, self.fc1.token_tile, *clear, *routes
        ctas = problem.local_experts * sizes.shares + cdiv(words[0], specs.CLEAR_BLOCK)
        return "sort", self._kernels["sort"], (arguments, ctas, device)

    def _fc1_input(
        self, call: Call, sizes: _Sizes, base: int, device: int
    ) -> tuple[list[Step], tuple[int, int, int]]:
        """Any launch that makes it; and the addresses of its values and scales, and its stride."""
        x, at, width = call.x, sizes.scratch, self.problem.hidden
        if isinstance(x, FP8Tensor):
            return [], (x.codes.data_ptr(), x.scales.data_ptr(), width)
        assert isinstance(x, torch.Tensor)
        if not self.problem.inputs.is_quantized:
            return [], (x.data_ptr(), 0, x.stride()[0])
        rounded = base + at.x_codes, base + at.x_scales
        tokens = 0 if call.padding else len(x)
        rows = base + ROW_COUNT, base + at.row_routes, tokens, x.stride()[0], width
        launch = (x.data_ptr(), *rounded, *rows), tokens or sizes.expected_rows, device
        return [("sort", self._kernels["quantize_x"], launch)], (*rounded, width)

    @override
    def _steps(self, call: Call, device_index: int) -> list[Step]:
        problem, kernels, top_k = self.problem, self._kernels, self.problem.top_k
        (tokens, width), padding = call.out.shape, call.padding
        sizes = self._sizes(tokens, padding.like_tokens if padding else tokens)
        at, base, out = sizes.scratch, aligned(call.scratch.data_ptr()), call.out.data_ptr()
        tables, hidden = (base, base + at.tiles, base + at.row_routes), base + at.hidden

        rounding, (x, x_scales, x_stride) = self._fc1_input(call, sizes, base, device_index)
        fc1 = *self._matrices[0], *tables, x, x_scales, hidden, x_stride, top_k, *self._gate
        steps = [self._sort(call, sizes, tables, device_index), *rounding]
        steps.append(("fc1", kernels["fc1"], (fc1, sizes.fc1_ctas, device_index)))
        fc2_input = hidden, 0
        if problem.inputs.is_quantized:
            fc2_input = base + sizes.fp8_hidden[0], base + sizes.fp8_hidden[1]
            groups = hidden, *fc2_input, base + ROW_COUNT, problem.intermediate
            steps.append(
                ("fc1", kernels["quantize_hidden"], (groups, sizes.expected_rows, device_index))
            )

        rows = base + at.rows if self._ordered else out
        factors = (0, 0) if call.weights is None else (call.weights.data_ptr(), 1)
        fc2 = *self._matrices[1], *tables, *fc2_input, rows, *factors, top_k
        steps.append(("fc2", kernels["fc2"], (fc2, sizes.fc2_ctas, device_index)))
        if self._ordered:
            zero_unused = int(padding is None or padding.zero_unused)
            combine = *self._routing(call), rows, out, zero_unused, top_k, width
            ctas = tokens * cdiv(width, specs.COMBINE_BLOCK)
            steps.append(("fc2", kernels["combine"], (combine, ctas, device_index)))
        return steps

    @override
    def accept(self, x: QuantizedTensor) -> Matrix:
        sent = self.problem.inputs.regroup(x)
        if not (isinstance(sent, FP8Tensor) and self.problem.inputs.takes_as_it_is(sent)):
            return super().accept(x)
        codes = sent.codes if is_dense(sent.codes) else dense_copy(sent.codes)
        return FP8Tensor(codes, sent.row_scales().contiguous())

    @override
    def read_hidden(self, call: Call, routes: torch.Tensor) -> torch.Tensor | None:
        if not self.problem.inputs.is_quantized:
            return None
        sizes, width = self._sizes(len(call.out), len(call.out)), self.problem.intermediate
        start = aligned(call.scratch.data_ptr()) - call.scratch.data_ptr()
        scratch = call.scratch.view(-1).view(torch.uint8)[start:]
        # The sort is stable, so a route's row is its rank among the local ones.
        ids = call.local_ids().flatten()
        is_local = (ids >= 0) & (ids < self.weights.experts)
        rows = ids.where(is_local, self.weights.experts).argsort(stable=True).argsort()[routes]
        count, groups = int(is_local.sum()), cdiv(width, FP8_CHUNK_K)
        codes, scales = (scratch[offset:] for offset in sizes.fp8_hidden)
        codes = codes[: count * width].view(count, width)[rows].view(e4m3.DTYPE)
        scales = scales[: 4 * count * groups].view(torch.float32).view(count, groups)[rows]
        return FP8Tensor(codes, scales).dequantize().bfloat16()
