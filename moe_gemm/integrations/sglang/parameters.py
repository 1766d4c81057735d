"""Keeps SGLang's parameters loadable, while our layer holds the only copy of the weights."""

from collections.abc import Iterable
from typing import Any

import torch

from moe_gemm import FusedMoE
from moe_gemm.integrations.serving import schemes
from moe_gemm.integrations.serving.layer_config import (
    LayerConfig,
    expert_parameters,
    expose_storage,
    make_scales_valid,
)
from moe_gemm.integrations.sglang import internals

_ALIGNMENT = 256


class LoadedParameters:
    """The parameters that a checkpoint is loaded into. Models cache them, so each stays itself."""

    def __init__(self, layer: Any, layer_config: LayerConfig) -> None:
        self._layer, self._layer_config = layer, layer_config
        # Other parts are small and stay as loaded. SGLang's balancer moves their rows too.
        self._bulky_parts = layer_config.scheme.bulky_parts
        names = (f"{matrix}_{part}" for matrix in ("w13", "w2") for part in self._bulky_parts)
        self._bulky = {name: layer.get_parameter(name) for name in names}
        self._forms = {name: value.data.to("meta") for name, value in self._bulky.items()}
        self._are_freed = False
        if layer_config.is_calibrated:
            self._load_all_input_scales()
        for name, parameter in expert_parameters(layer).items():
            # The loader tells ModelOpt's scales apart by the class of the layer's method.
            if "_scale" in name and not hasattr(parameter, "quant_method"):
                parameter.quant_method = "block" if parameter.ndim == 3 else "tensor"  # type: ignore[attr-defined]

    def _load_all_input_scales(self) -> None:
        """So that every rank rounds alike, wherever the balancer puts an expert."""
        for matrix in ("w13", "w2"):
            scales = self._layer.get_parameter(f"{matrix}_{self._layer_config.scheme.input_scale}")
            scales.data = scales.new_zeros(self._layer_config.num_experts, *scales.shape[1:])
            setattr(scales, internals.FOR_ALL_EXPERTS, True)

    def build(self) -> FusedMoE:
        """Moves the first weights into a new layer, whose storage the balancer then finds."""
        if internals.get_context().resolved_server_args_dict()["load_format"] == "dummy":
            make_scales_valid(self._layer)
        elif self._layer_config.scheme is schemes.MXFP4 and not self._bulky["w2_weight"].any():
            raise RuntimeError(
                f"SGLang loaded no weights into {self._layer.layer_name}: its code for this model "
                "skips MXFP4 experts that are stored under these names"
            )
        experts = self._layer_config.build(self._layer)
        expose_storage(experts, self._layer)
        self._free()
        return experts

    def restore(self, experts: FusedMoE) -> None:
        """Brings back the present weights, since an update may hold only some of them.

        SGLang restores all layers at once, when its cache has taken the free memory. So the
        parameters borrow the storage of `experts`, which cannot run until `reload`.
        """
        if not self._are_freed:
            return
        unpacked = self._unpack(experts)
        spare = [t.flatten().view(torch.uint8) for t in experts.expert_tensors() if t.ndim > 2]
        for name, values in sorted(unpacked.items(), key=lambda item: -item[1].nbytes):
            self._bulky[name].data = _move_into(spare, values)
        if not self._layer_config.scheme.can_be_calibrated:
            # We do not use these, and the loader writes only over ones.
            for name, scales in expert_parameters(self._layer).items():
                if name.endswith("input_scale"):
                    scales.data.fill_(1)
        self._are_freed = False

    def reload(self, experts: FusedMoE) -> None:
        """Moves the updated weights into the same storage, so that captured graphs see them."""
        self.restore(experts)
        for parameter in self._bulky.values():
            parameter.data = parameter.data.clone()
        self._layer_config.reload(experts, self._layer)
        self._free()

    def _free(self) -> None:
        """Leaves stubs: models skip a name that is missing, but cannot load into one of these."""
        for parameter in self._bulky.values():
            parameter.data = parameter.new_zeros(len(parameter), 1)
        self._are_freed = True

    def _unpack(self, experts: FusedMoE) -> dict[str, torch.Tensor]:
        state = experts.state_dict()
        unpacked = {n: torch.empty_like(f, device=experts.device) for n, f in self._forms.items()}
        for index, part in enumerate(self._bulky_parts):
            gate, up = self._layer_config.rows.split(unpacked[f"w13_{part}"])
            for matrix, place in ("gate", gate), ("up", up), ("down", unpacked[f"w2_{part}"]):
                if place is not None:
                    stored = _values_under(f"{matrix}.", state.items())[index]
                    # DeepSeek-V4's scales are loaded as float32, and we keep their exponents.
                    is_wider = place.itemsize > stored.itemsize
                    place.copy_(stored.view(torch.float8_e8m0fnu if is_wider else place.dtype))
        return unpacked


def _values_under(prefix: str, items: Iterable[tuple[str, torch.Tensor]]) -> list[torch.Tensor]:
    return [value for key, value in items if key.startswith(prefix)]


def _move_into(spare: list[torch.Tensor], values: torch.Tensor) -> torch.Tensor:
    """A copy in the first of the runs of bytes that has room, which shrinks; or else `values`."""
    for index, room in enumerate(spare):
        if len(room) >= values.nbytes:
            spare[index] = room[values.nbytes + -values.nbytes % _ALIGNMENT :]
            return room[: values.nbytes].view(values.dtype).view(values.shape).copy_(values)
    return values
