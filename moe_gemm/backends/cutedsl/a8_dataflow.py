"""The forms in which the persistent GEMM takes 8-bit activations."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from typing_extensions import override

from moe_gemm.backends.cutedsl.kernels.decoders.specs import HALF_K
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import (
    HIDDEN_ROW_PITCH,
    SCALE_SET_BYTES,
    TOKEN_SCALES_AT,
    A8QuantizeArgs,
    A8QuantizeSpec,
    A8Spec,
    RescaleSpec,
)
from moe_gemm.backends.cutedsl.kernels.specs import GROUP_BYTES, WARP, CuteGemm, SortArgs
from moe_gemm.backends.cutedsl.placement import HiddenLayout, RowPlaces
from moe_gemm.backends.cutedsl.plans import PlannedLaunch, Slot
from moe_gemm.backends.cutedsl.prologue import Fc1Input, Prologue, Sizes
from moe_gemm.backends.launch import Call, dense_copy, is_dense
from moe_gemm.backends.scratch import max_rows
from moe_gemm.formats import e4m3
from moe_gemm.formats.base import Matrix, QuantizedTensor
from moe_gemm.formats.fp8 import FP8Tensor
from moe_gemm.formats.geometry import FP8_CHUNK_K, ROW_GROUP, cdiv
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem

MAX_QUANTIZER_WAVES = 8
"""With many tokens, short-lived CTAs share out the SMs that the sort frees."""


@dataclass(frozen=True)
class A8Prologue(Prologue):
    """Further CTAs of the sort give x a scale per token, and the weights' order of K."""

    @override
    def specs(self) -> dict[str, KernelSpec]:
        specs: dict[str, KernelSpec] = {"quantize": A8QuantizeSpec(self.problem.dtype)}
        if self.problem.dtype == "bfloat16":
            specs["requantize"] = A8QuantizeSpec("e4m3")
        return specs

    @override
    def x_bytes(self, tokens: int) -> tuple[int, int, int]:
        return tokens * cdiv(self.problem.hidden, FP8_CHUNK_K) * FP8_CHUNK_K, 4 * tokens, 0

    @override
    def accept(self, x: QuantizedTensor) -> Matrix:
        if not isinstance(x, FP8Tensor):
            return super().accept(x)
        scales = x.row_scales()
        if scales.shape[1] > 1 and scales.stride(1) == 0:
            # To the kernel, that stride would mean a scale per token.
            scales = scales.contiguous()
        return FP8Tensor(x.codes if is_dense(x.codes) else dense_copy(x.codes), scales)

    @override
    def launches(
        self, call: Call, kernels: Mapping[str, Kernel], sizes: Sizes, base: int, sort: SortArgs
    ) -> tuple[list[PlannedLaunch], Fc1Input]:
        x, width = call.x, self.problem.hidden
        if isinstance(x, FP8Tensor):
            kernel, x_stride_bytes = kernels["requantize"], width
            scale_strides = x.scales.stride(0), x.scales.stride(1) if x.scales.shape[1] > 1 else 0
        else:
            assert isinstance(x, torch.Tensor)
            kernel, x_stride_bytes = kernels["quantize"], 2 * x.stride(0)
            scale_strides = 0, 0
        quantize = A8QuantizeArgs(
            x=Slot.X,
            x_scales=Slot.X_SCALES if isinstance(x, FP8Tensor) else 0,
            codes=base + sizes.scratch.x_codes,
            scales=base + sizes.scratch.x_scales,
            tokens=x.shape[0],
            width=width,
            x_stride_bytes=x_stride_bytes,
            scale_row_stride=4 * scale_strides[0],
            scale_column_stride=4 * scale_strides[1],
            token_warps=cdiv(width, A8QuantizeSpec.warp_values),
            sort_ctas=sizes.sort_ctas,
        )
        ctas = min(quantize.tokens, max(sizes.sm_count - sizes.sort_ctas, 1))
        if call.padding is None:
            one_pass = cdiv(quantize.tokens, A8QuantizeSpec.threads // WARP // quantize.token_warps)
            ctas = max(ctas, min(one_pass, MAX_QUANTIZER_WAVES * sizes.sm_count))
        row_bytes = cdiv(width, FP8_CHUNK_K) * FP8_CHUNK_K
        launch = PlannedLaunch("sort", kernel, [sort, quantize], sizes.sort_ctas + ctas)
        return [launch], Fc1Input(quantize.codes, row_bytes, row_bytes, quantize.scales)


class ScaledChunks(HiddenLayout):
    """FC1's output in e4m3: chunks of core matrices and scales."""

    @override
    def pass_after(self, fc1: CuteGemm) -> RescaleSpec | None:
        assert isinstance(fc1, A8Spec)
        return RescaleSpec(fc1.token_tile) if fc1.is_rescaled else None

    @override
    def size(self, problem: Problem, tokens: int) -> int:
        chunks = cdiv(problem.intermediate, FP8_CHUNK_K)
        return chunks * max_rows(problem, tokens) * HIDDEN_ROW_PITCH

    @override
    def read(self, buffer: torch.Tensor, places: RowPlaces, width: int) -> torch.Tensor:
        fc1 = places.kernel
        assert isinstance(fc1, A8Spec)
        channel, chunks = torch.arange(width, device=buffer.device), cdiv(width, FP8_CHUNK_K)
        chunk, k = channel // FP8_CHUNK_K, channel % FP8_CHUNK_K
        rows_before = places.first_row[:, None] * chunks + chunk * places.padded_rows[:, None]
        start = rows_before * HIDDEN_ROW_PITCH
        group, row = places.row[:, None] // ROW_GROUP, places.row[:, None] % ROW_GROUP
        matrix = k // HALF_K * 4 + k // 4 % 4
        in_group = (matrix * ROW_GROUP + row) * 16 + k // 16 % 4 * 4 + k % 4
        codes = buffer[start + fc1.hidden_chunk[1] + group * GROUP_BYTES + in_group]
        if fc1.is_rescaled:
            floats = start[:, 0] + places.padded_rows * TOKEN_SCALES_AT + 4 * places.row
            top_bytes = buffer[floats + 3, None]
        else:
            in_set = row // 2 * (SCALE_SET_BYTES // 4) + 2 * group + row % 2
            top_bytes = buffer[start + k // fc1.scale_k * SCALE_SET_BYTES + in_set]
        return codes.view(e4m3.DTYPE).float() * (top_bytes.int() << 24).view(torch.float32)
