"""The parameters of experts that our layer takes in the checkpoint's own format."""

from typing import Any

import torch
from typing_extensions import override

from moe_gemm import FusedMoE
from moe_gemm.integrations.serving import schemes
from moe_gemm.integrations.serving.layer_config import LayerConfig
from moe_gemm.integrations.serving.parameters import (
    expert_parameters,
    keep_scales_exact,
    make_scales_valid,
)
from moe_gemm.integrations.sglang import internals
from moe_gemm.integrations.sglang.parameters import ExpertParameters

_ALIGNMENT = 256


class StoredParameters(ExpertParameters):
    """SGLang fills whole parameters, at start-up and in each update, and we then pack them."""

    def __init__(self, layer: Any, layer_config: LayerConfig) -> None:
        keep_scales_exact(layer, layer_config.scheme)
        super().__init__(layer, layer_config)
        self._is_updating = False
        if layer_config.is_calibrated:
            self._load_all_input_scales()
        for name, parameter in expert_parameters(layer).items():
            # The loader tells ModelOpt's scales apart by the class of the layer's method.
            if "_scale" in name and not hasattr(parameter, "quant_method"):
                parameter.quant_method = "block" if parameter.ndim == 3 else "tensor"  # type: ignore[attr-defined]

    def _load_all_input_scales(self) -> None:
        """Every rank then rounds a token alike, wherever the balancer puts an expert."""
        for matrix in ("w13", "w2"):
            scales = self._layer.get_parameter(f"{matrix}_{self._layer_config.scheme.input_scale}")
            scales.data = scales.new_zeros(self._layer_config.num_experts, *scales.shape[1:])
            setattr(scales, internals.FOR_ALL_EXPERTS, True)

    @override
    def _build(self, is_dummy: bool) -> FusedMoE:
        if is_dummy:
            make_scales_valid(self._layer)
        elif self._layer_config.scheme is schemes.MXFP4 and not self._bulky["w2_weight"].any():
            raise RuntimeError(
                f"SGLang loaded no weights into {self._layer.layer_name}: its code for this model "
                "skips MXFP4 experts that are stored under these names"
            )
        return self._layer_config.build(self._layer)

    @override
    def restore(self) -> None:
        """Brings back the present weights.

        SGLang restores all layers at once, when its cache has taken the free memory. So the
        parameters borrow the storage of our layer, which cannot run until `reload`.
        """
        if self._is_updating:
            return
        experts = self._experts
        unpacked = {n: torch.empty_like(f, device=experts.device) for n, f in self._forms.items()}
        self._layer_config.unload(experts, unpacked)
        spare = [t.flatten().view(torch.uint8) for t in experts.expert_tensors() if t.ndim > 2]
        for name, values in sorted(unpacked.items(), key=lambda item: -item[1].nbytes):
            self._bulky[name].data = _move_into(spare, values)
        if not self._layer_config.scheme.can_be_calibrated:
            # We do not use these, and the loader writes only over ones.
            for name, scales in expert_parameters(self._layer).items():
                if name.endswith("input_scale"):
                    scales.data.fill_(1)
        self._give_back_loaders(self._own_loaders)
        self._is_updating = True

    @override
    def reload(self) -> None:
        self.restore()
        for parameter in self._bulky.values():
            parameter.data = parameter.data.clone()
        self._layer_config.reload(self._experts, self._layer)
        self._free()
        self._is_updating = False


def _move_into(spare: list[torch.Tensor], values: torch.Tensor) -> torch.Tensor:
    """Copies into the first run of bytes that has room, which shrinks. Else returns `values`."""
    for index, room in enumerate(spare):
        if len(room) >= values.nbytes:
            spare[index] = room[values.nbytes + -values.nbytes % _ALIGNMENT :]
            return room[: values.nbytes].view(values.dtype).view(values.shape).copy_(values)
    return values
