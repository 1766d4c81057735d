"""What a rank's layer should give."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from bench_moe.measure import Inputs
from bench_moe.ranks import BenchLayer
from moe_gemm import FusedMoE
from moe_gemm.backends.launch import Call
from moe_gemm.ops.presets import RankShare
from moe_gemm.ops.reference import run_experts
from moe_gemm.tuning.accuracy import TwoStepReference, two_step_reference
from moe_gemm.tuning.trial_inputs import POISON


def _in_two_steps(
    layer: FusedMoE, reference: TwoStepReference, share: RankShare, inputs: Inputs
) -> torch.Tensor:
    """FC2 on the layer's own FC1 output, once that has passed its check."""
    x, ids, _ = inputs
    scratch = x.new_full((layer.workspace_bytes(*ids.shape),), POISON, dtype=torch.uint8)
    call = Call(*inputs, layer(*inputs, workspace=scratch), scratch, share.expert_offset)
    launcher = layer._executor.launcher(len(x), ids.shape[1], x.dtype)
    return reference.expected(call, launcher)


def expected_outputs(
    layers: Mapping[str, FusedMoE], experts: BenchLayer, share: RankShare, inputs: Inputs
) -> dict[str, torch.Tensor]:
    """By arm: with quantised inputs, tactics may round FC1's output to different codes."""
    x, ids, weights = inputs
    local_ids, scales, backend = (
        ids - share.expert_offset,
        experts.input_scales,
        experts.layer._executor,
    )
    if reference := two_step_reference(share.problem, backend.weights, x, local_ids, scales):
        return {
            arm: _in_two_steps(layer, reference, share, inputs) for arm, layer in layers.items()
        }
    # The torch backend shows no FC1 output. In float32 like it, the reference picks the same codes.
    dtype = torch.float32 if share.problem.inputs.is_quantized else torch.float64
    return dict.fromkeys(
        layers, run_experts(share.problem, experts.original, x, local_ids, weights, scales, dtype)
    )


def expected_of_peers(
    names: Collection[str],
    experts: BenchLayer,
    share: RankShare,
    inputs: Inputs,
    ours: torch.Tensor,
) -> dict[str, torch.Tensor]:
    """By peer. Each rounds activations in its own way, so the reference rounds none."""
    problem, (x, ids, weights) = share.problem, inputs
    if not names or not problem.inputs.is_quantized:
        return dict.fromkeys(names, ours)
    unrounded = replace(problem, precision=problem.format.auto_precisions[-1])
    local_ids = ids - share.expert_offset
    return dict.fromkeys(names, run_experts(unrounded, experts.original, x, local_ids, weights))
