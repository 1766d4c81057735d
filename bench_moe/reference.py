"""What a rank's layer should give."""

from collections.abc import Mapping

import torch

from bench_moe.failures import Failures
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
    """Runs the reference's FC2 on the layer's own FC1 output, once that has passed its check."""
    x, ids, _ = inputs
    scratch = x.new_full((layer.workspace_bytes(*ids.shape),), POISON, dtype=torch.uint8)
    call = Call(*inputs, layer(*inputs, workspace=scratch), scratch, share.expert_offset)
    launcher = layer._executor.launcher(len(x), ids.shape[1], x.dtype)
    return reference.expected(call, launcher)


def expected_outputs(
    layers: Mapping[str, FusedMoE],
    experts: BenchLayer,
    share: RankShare,
    inputs: Inputs,
    failures: Failures,
) -> dict[str, torch.Tensor]:
    """Returns one for each arm, since tactics may round FC1's output to different codes."""
    x, ids, weights = inputs
    local_ids, scales = ids - share.expert_offset, experts.input_scales
    placed = experts.layer._executor.weights
    if reference := two_step_reference(share.problem, placed, x, local_ids, scales):
        return failures.attempt(layers, lambda _, own: _in_two_steps(own, reference, share, inputs))
    # The torch backend shows no FC1 output. In float32 like it, the reference picks the same codes.
    dtype = torch.float32 if share.problem.inputs.is_quantized else torch.float64
    return dict.fromkeys(
        layers, run_experts(share.problem, experts.original, x, local_ids, weights, scales, dtype)
    )
