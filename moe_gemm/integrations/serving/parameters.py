"""An engine's module of expert parameters: how they are laid out, and what we change in them."""

from enum import Enum

import torch

from moe_gemm import FusedMoE
from moe_gemm.integrations.serving.schemes import Scheme

STORAGE_PREFIX = "moe_gemm_"
"""Begins the names under which a module lists our layer's storage."""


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

    def shares(self, loaded: torch.Tensor, shard_id: str) -> dict[str, torch.Tensor]:
        """Returns, by our names, the matrices that an engine's loader has just written."""
        if shard_id == "w2":
            return {"down": loaded}
        gate, up = self.split(loaded)
        if gate is None or shard_id == "w3":
            return {"up": up}
        return {"gate": gate} if shard_id == "w1" else {"gate": gate, "up": up}


def expert_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """The parameters that the engine loads a checkpoint's experts into."""
    parameters = module.named_parameters(recurse=False)
    return {name: value for name, value in parameters if name.startswith(("w13_", "w2_"))}


def make_scales_valid(module: torch.nn.Module) -> None:
    """`--load-format dummy` leaves scales negative or uninitialised, which a layer refuses."""
    for name, parameter in expert_parameters(module).items():
        if "scale" in name:
            parameter.data.fill_(2**-6 if parameter.is_floating_point() else 120)


def values_by_expert(module: torch.nn.Module, name: str) -> torch.Tensor:
    """A parameter's values, with a scalar for each expert as `[L, 1]`."""
    values = module.get_parameter(name).data
    return values[:, None] if values.ndim == 1 else values


def keep_scales_exact(module: torch.nn.Module, scheme: Scheme) -> None:
    """Engines load INT4's scales in the model's dtype, and bfloat16 would round float16 ones."""
    for prefix in ("w13", "w2") if scheme.scale_dtype else ():
        scales = module.get_parameter(f"{prefix}_{scheme.parts[1]}")
        scales.data = scales.data.to(scheme.scale_dtype)


def expose_storage(layer: FusedMoE, module: torch.nn.Module) -> None:
    """An engine's load balancer moves an expert by overwriting its row in each parameter."""
    for index, tensor in enumerate(layer.expert_tensors()):
        parameter = torch.nn.Parameter(tensor, requires_grad=False)
        module.register_parameter(f"{STORAGE_PREFIX}{index}", parameter)
