"""From an engine's module of expert parameters to a `FusedMoE`."""

import os
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from moe_gemm import FusedMoE
from moe_gemm._checks import ACTIVATION_DTYPES, check_choice
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS
from moe_gemm.integrations.serving.schemes import FP8_BLOCK_SIZE, Scheme
from moe_gemm.ops.activations import Activation


class Rows(Enum):
    """The order of the rows in `w13`."""

    GATE_THEN_UP = "gate then up"
    UP_THEN_GATE = "up then gate"
    ALTERNATING = "alternating, gate first"
    UP_ONLY = "up only"

    def split(self, fused: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        """Views of gate's and up's share of `[L, rows, ...]`. They share a single row."""
        if self is Rows.UP_ONLY:
            return None, fused
        if fused.shape[1] == 1:
            return fused, fused
        if self is Rows.ALTERNATING:
            return fused[:, 0::2], fused[:, 1::2]
        first, second = fused.chunk(2, dim=1)
        return (first, second) if self is Rows.GATE_THEN_UP else (second, first)


def expert_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Those that the engine loads a checkpoint's experts into."""
    parameters = module.named_parameters(recurse=False)
    return {name: value for name, value in parameters if name.startswith(("w13_", "w2_"))}


def make_scales_valid(module: torch.nn.Module) -> None:
    """`--load-format dummy` leaves them negative or uninitialised, which a layer refuses."""
    for name, parameter in expert_parameters(module).items():
        if "scale" in name:
            parameter.data.fill_(2**-6 if parameter.is_floating_point() else 120)


def _parameter(module: torch.nn.Module, name: str) -> torch.Tensor:
    """With at least two dimensions."""
    values = module.get_parameter(name).data
    return values[:, None] if values.ndim == 1 else values


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """All that is known of one rank's experts before their weights are loaded.

    Attributes:
        is_calibrated: Whether the checkpoint fills the scheme's input scales.
        has_biases: Whether the model has any. An engine may make the parameters regardless.
    """

    scheme: Scheme
    rows: Rows
    activation: Activation
    hidden_size: int
    intermediate_size: int
    local_experts: int
    num_experts: int
    dtype: torch.dtype
    device: torch.device
    is_calibrated: bool
    has_biases: bool

    @property
    def precision(self) -> str:
        """`MOE_GEMM_PRECISION` if it is one of this format's, since a checkpoint may mix them."""
        wanted = os.environ.get("MOE_GEMM_PRECISION", "").strip() or "auto"
        check_choice("MOE_GEMM_PRECISION", wanted, ("auto", *PRECISIONS))
        return wanted if wanted in FORMATS[self.scheme.weights].precisions else "auto"

    def unsupported(self) -> str | None:
        """Why the layer should stay on the engine's own kernel, or None."""
        if self.dtype not in ACTIVATION_DTYPES:
            return f"the model's dtype is {self.dtype}, and not bfloat16 or float16"
        if self.scheme.weights == "bf16" and self.dtype != torch.bfloat16:
            return f"unquantised experts must be bfloat16, and these are {self.dtype}"
        if self.scheme.weights == "fp8" and self.rows is Rows.ALTERNATING:
            return "gate and up rows alternate within one block of scales"
        if self.scheme.weights == "fp8" and self.intermediate_size % FP8_BLOCK_SIZE:
            return f"its {self.intermediate_size} channels end inside a block of FP8 scales"
        if self.precision == "w4a4" and not self.is_calibrated:
            return "MOE_GEMM_PRECISION=w4a4 needs input scales, and the checkpoint has none"
        return FusedMoE.unsupported(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            local_experts=self.local_experts,
            weights=self.scheme.weights,
            activation=self.activation,
            precision=self.precision,
            device=self.device,
        )

    def build(self, module: torch.nn.Module) -> FusedMoE:
        """A layer with its own copy of the module's loaded weights."""
        return FusedMoE(
            *self._matrices(module),
            num_experts=self.num_experts,
            activation=self.activation,
            precision=self.precision,
            biases=self._biases(module),
            input_scales=self._input_scales(module),
        )

    def reload(self, layer: FusedMoE, module: torch.nn.Module) -> None:
        """Overwrites a built layer's weights in place, so captured graphs see the new ones."""
        scales = self._input_scales(module) if layer.precision == "w4a4" else None
        layer.load_weights(*self._matrices(module), self._biases(module), scales)

    def _matrices(self, module: torch.nn.Module) -> tuple[Any, Any, Any]:
        parts, matrix = self.scheme.parts, self.scheme.matrix
        shares = (self.rows.split(_parameter(module, f"w13_{part}")) for part in parts)
        gate, up = zip(*shares, strict=True)
        down = (_parameter(module, f"w2_{part}") for part in parts)
        return None if self.rows is Rows.UP_ONLY else matrix(*gate), matrix(*up), matrix(*down)

    def _biases(self, module: torch.nn.Module) -> tuple[Any, Any, Any] | None:
        found = expert_parameters(module) if self.has_biases else {}
        inward, down = (
            found.get(f"{prefix}_bias", found.get(f"{prefix}_weight_bias"))
            for prefix in ("w13", "w2")
        )
        if inward is None:
            return None if down is None else (None, None, down)
        return *self.rows.split(inward), down

    def _input_scales(self, module: torch.nn.Module) -> tuple[float, float] | None:
        """The largest of each GEMM. An expert that calibration never reached has none to give."""
        if not self.is_calibrated or self.precision not in ("auto", "w4a4"):
            return None
        stored = (_parameter(module, f"{w}_{self.scheme.input_scale}") for w in ("w13", "w2"))
        scales = (1 / scale if self.scheme.inverts_input_scale else scale for scale in stored)
        fc1, fc2 = (float(scale.nan_to_num(0, 0, 0).max()) for scale in scales)
        return (fc1, fc2) if min(fc1, fc2) > 0 else None


def hand_over(layer: FusedMoE, module: torch.nn.Module) -> None:
    """Frees the module's loaded weights, and makes the layer's storage its parameters instead."""
    for name in expert_parameters(module):
        delattr(module, name)
    expose_storage(layer, module)


def expose_storage(layer: FusedMoE, module: torch.nn.Module) -> None:
    """An engine's load balancer moves an expert by overwriting its row in each parameter."""
    for index, tensor in enumerate(layer.expert_tensors()):
        parameter = torch.nn.Parameter(tensor, requires_grad=False)
        module.register_parameter(f"moe_gemm_{index}", parameter)
