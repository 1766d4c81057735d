"""Whether a layer could be built, and would run well, before it has any weights."""

import torch

from autotune import Device
from moe_gemm._checks import alternatives
from moe_gemm.backends import registry
from moe_gemm.backends.torch.moe import LOOP
from moe_gemm.formats.registry import FORMATS, MAIN_FORMATS
from moe_gemm.modules import arguments
from moe_gemm.ops.activations import Activation, check_activation
from moe_gemm.ops.moe import Problem


def why_not(
    hidden: int,
    intermediate: int,
    experts: int,
    weights: str,
    activation: Activation,
    precision: str,
    device: torch.device,
) -> str | None:
    """Returns what the constructor would refuse, or why a GPU would run the torch loop, or None."""
    if weights not in FORMATS:
        names = alternatives(MAIN_FORMATS)
        return f"weights must be {names}, or a variant of int4, got {weights!r}"
    known = FORMATS[weights]
    if hidden % known.size_multiple or intermediate % known.size_multiple:
        return (
            f"hidden_size and intermediate_size must be multiples of {known.size_multiple} "
            f"with {known.title} weights, got {hidden} and {intermediate}"
        )
    try:
        check_activation(activation)
        is_calibrated = precision in arguments.calibrated_precisions(known)
        precision = arguments.check_precision(precision, known, device, is_calibrated)
    except (TypeError, ValueError) as error:
        return str(error)
    sizes = hidden, intermediate, experts, experts, 1
    problem = Problem(*sizes, "bfloat16", activation, precision, weights=weights)
    card = Device.of(device)
    if card.sm_count and registry.offered(card, problem, "auto")[0] == LOOP:
        return f"it would run on {registry.fallback_notice(card, problem)}"
    return None
