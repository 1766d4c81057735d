"""Keeps vLLM's expert parameters usable, while our layer holds the only copy of the weights."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch

from moe_gemm import FusedMoE
from moe_gemm.integrations.serving.layer_config import LayerConfig
from moe_gemm.integrations.serving.parameters import (
    STORAGE_PREFIX,
    expert_parameters,
    expose_storage,
)


class HandedOver:
    """The parameters of a module whose weights have moved into our layer.

    Bulky parameters shrink to scalars, which vLLM's balancer skips. The small ones stay as they
    were loaded, and the balancer moves their rows along with ours. The module's `state_dict` and
    its weight loaders still speak the checkpoint's layout.
    """

    def __init__(self, module: Any, layer_config: LayerConfig, layer: FusedMoE) -> None:
        self._module, self._layer_config, self._layer = module, layer_config, layer
        self._forms = {
            name: module.get_parameter(name).data.to("meta") for name in layer_config.bulky_names
        }
        module.register_state_dict_post_hook(partial(self._save))

    @property
    def has_new_weights(self) -> bool:
        """Whether vLLM has restored the parameters for a reload, and filled them."""
        return any(self._module.get_parameter(name).ndim for name in self._forms)

    def release(self) -> None:
        """Frees the loaded weights, and lists the layer's storage among the parameters."""
        for name, parameter in expert_parameters(self._module).items():
            if name in self._forms:
                parameter.data = parameter.new_zeros(())
            loader = partial(self._load, name)
            vars(loader).update(__name__="load", supports_moe_loading=True)
            # A write that only reached the parameter would never reach the layer.
            parameter.weight_loader, parameter.copy_ = loader, self._refuse  # type: ignore[attr-defined, method-assign]
        expose_storage(self._layer, self._module)

    def _save(self, _: Any, state: dict[str, Any], prefix: str, __: Mapping[str, Any]) -> None:
        for key in [key for key in state if key.startswith(prefix + STORAGE_PREFIX)]:
            del state[key]
        # A model's state holds all its layers at once, and the KV cache has taken the GPU.
        places = {name: torch.empty_like(form, device="cpu") for name, form in self._forms.items()}
        self._layer_config.unload(self._layer, places)
        state.update({prefix + name: values for name, values in places.items()})

    def _load(
        self,
        name: str,
        param: torch.Tensor,
        loaded_weight: torch.Tensor,
        weight_name: str = "",
        shard_id: str | None = None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool | None:
        """A parameter's weight loader, whose arguments vLLM passes by name."""
        if expert_id is None:
            self._refuse()
        module, config = self._module, self._layer_config
        if (slot := module._map_global_expert_id_to_local_expert_id(expert_id)) < 0:
            return False if return_success else None
        # Only an unquantised matrix is whole in one call, with no scales or bias to wait for.
        is_whole = not (config.scheme.is_quantized or config.has_biases)
        if not is_whole or shard_id not in ("w1", "w2", "w3") or loaded_weight.ndim != 2:
            self._refuse()
        # vLLM cuts this rank's shard into one expert's room, which stands for every expert's.
        staged = param.new_empty(1, *self._forms[name].shape[1:])
        room = staged.expand(self._forms[name].shape)
        module.weight_loader(room, loaded_weight, weight_name, shard_id, expert_id)
        for matrix, values in config.rows.shares(staged, shard_id).items():
            config.overwrite(self._layer, matrix, slot, values[0])
        return return_success or None

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"moe-gemm has packed the weights of {self._layer_config.name}, and cannot take these "
            "one tensor at a time. Send them through vLLM's reload_weights instead"
        )


def load_all_input_scales(module: Any, layer_config: LayerConfig) -> None:
    """Has every rank read every expert's input scales, so that all round a token alike."""
    for prefix in ("w13", "w2"):
        scales = module.get_parameter(f"{prefix}_{layer_config.scheme.input_scale}")
        scales.data = scales.new_zeros(layer_config.num_experts, *scales.shape[1:])
        scales.weight_loader = _load_input_scale


def _load_input_scale(
    param: torch.Tensor,
    loaded_weight: torch.Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool | None:
    row = param.data[expert_id]
    (row[int(shard_id == "w3")] if row.ndim else row).copy_(loaded_weight.reshape(()))
    return return_success or None


_load_input_scale.supports_moe_loading = True  # type: ignore[attr-defined]
