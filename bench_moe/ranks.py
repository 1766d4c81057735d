"""Builds the layers of a workload's ranks, and says beforehand if they cannot fit."""

import os
from dataclasses import dataclass, replace

import torch

from autotune.timing import FLUSH_BYTES
from bench_moe.weights import calibrate, draw_weights
from moe_gemm import FusedMoE, TilePolicy
from moe_gemm.backends.scratch import bfloat16_hidden_bytes, plan_scratch
from moe_gemm.formats.storage import RowMajorWeights
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import Settings, read_settings

ARMS = ("autotune", "default", "n128", "n256")
_GIB = 1 << 30


@dataclass(frozen=True)
class BenchLayer:
    """A layer, and the row-major weights that its results are checked on."""

    layer: FusedMoE
    original: RowMajorWeights
    input_scales: tuple[float, float] | None


def build_experts(problem: Problem, backend: str, device: torch.device, seed: int) -> BenchLayer:
    """Builds a layer on random weights."""
    original = draw_weights(problem, device, seed)
    matrices, biases = original.row_major(), original.biases
    scales = calibrate(problem, original) if problem.inputs.is_calibrated else None
    layer = FusedMoE(
        matrices.get("gate"),
        matrices["up"],
        matrices["down"],
        num_experts=problem.num_experts,
        activation=problem.activation,
        precision=problem.precision,
        input_scales=scales,
        deterministic=problem.deterministic,
        batch_invariant=problem.batch_invariant,
        backend=backend,
        biases=(biases.get("gate"), biases.get("up"), biases.get("down")),
    )
    return BenchLayer(layer, original, scales)


def arm_settings(arm: str) -> Settings:
    """`n128` and `n256` pin FC2 and tune the rest; `default` sees no tuned row."""
    if arm == "default":
        return replace(read_settings().without_rows(), strict=False)
    return read_settings(None if arm == "autotune" else TilePolicy(fc2_n_tile=int(arm[1:])))


def check_memory(name: str, problem: Problem, tokens: int, device: torch.device) -> None:
    """Raises `ValueError` if a rank and the benchmark's own copies cannot fit."""
    weights = problem.local_experts * problem.weights_per_expert * problem.format.bytes_per_weight
    # x, the outputs, the float64 reference with its difference, and the scratch of two calls.
    scratch = plan_scratch(problem, tokens, bfloat16_hidden_bytes(problem, tokens)).size
    activations = 24 * tokens * problem.hidden + 2 * scratch
    needed = 2 * weights + 12 * problem.weights_per_expert + activations
    if device.type == "cuda":
        needed += FLUSH_BYTES
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > free:
        raise ValueError(
            f"{name} does not fit: one rank's weights take {weights / _GIB:.1f} GiB, and with the "
            f"reference and {tokens} tokens the benchmark needs about {needed / _GIB:.1f} GiB; "
            f"{device} has {free / _GIB:.1f} GiB. Raise --world_size or lower --num_tokens."
        )
