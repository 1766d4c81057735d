"""Keeps SGLang's parameters loadable, while our layer holds the only copy of the weights."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from moe_gemm import FusedMoE
from moe_gemm.integrations.serving.layer_config import LayerConfig
from moe_gemm.integrations.serving.parameters import Rows, expert_parameters, expose_storage
from moe_gemm.integrations.sglang import internals


class ExpertParameters(ABC):
    """The parameters that a checkpoint is loaded into. Models cache them, so each stays itself.

    The bulky ones shrink to stubs. The others stay as loaded, and SGLang's balancer moves their
    rows along with those of our layer's storage.
    """

    _experts: FusedMoE

    def __init__(self, layer: Any, layer_config: LayerConfig) -> None:
        self._layer, self._layer_config = layer, layer_config
        self._bulky = {name: layer.get_parameter(name) for name in layer_config.bulky_names}
        self._forms = {name: value.data.to("meta") for name, value in self._bulky.items()}
        parameters = expert_parameters(layer).items()
        self._own_loaders = {name: getattr(p, "weight_loader", None) for name, p in parameters}
        # Some models load their experts from several threads.
        self._lock = threading.Lock()

    def build(self) -> FusedMoE:
        """Moves the first weights into a new layer, whose storage the balancer then finds."""
        arguments = internals.get_context().resolved_server_args_dict()
        self._experts = self._build(is_dummy=arguments["load_format"] == "dummy")
        expose_storage(self._experts, self._layer)
        refusal = (
            f"moe-gemm has packed the weights of {self._layer_config.name}, and SGLang could not "
            "load them back. Export them from a server without --moe-runner-backend moe_gemm"
        )
        setattr(self._layer, internals.EXPORT_REFUSAL, refusal)
        self._free()
        return self._experts

    @abstractmethod
    def _build(self, is_dummy: bool) -> FusedMoE: ...

    @abstractmethod
    def restore(self) -> None:
        """Readies the parameters for an update, which may hold only some of the weights."""

    @abstractmethod
    def reload(self) -> None:
        """Ends an update. The layer's storage stays where it is, so captured graphs see it."""

    def _free(self) -> None:
        """Leaves stubs, since models silently skip a parameter that is missing."""
        for parameter in self._bulky.values():
            parameter.data = parameter.new_zeros(len(parameter), 1)
        for name in self._own_loaders:
            self._set_loader(name, partial(self._load_matrices, name))

    def _give_back_loaders(self, names: Iterable[str]) -> None:
        for name in names:
            self._set_loader(name, self._own_loaders[name])

    def _set_loader(self, name: str, loader: Any) -> None:
        internals.set_weight_loader(self._layer.get_parameter(name), loader)

    def _load_matrices(
        self,
        name: str,
        param: torch.Tensor,
        loaded_weight: torch.Tensor,
        weight_name: str = "",
        shard_id: str = "",
        expert_id: int | None = None,
    ) -> None:
        """The weight loader of a stub. Only an unquantised matrix is whole in a single call."""
        config, is_fused = self._layer_config, expert_id is None
        is_half_of_pairs = config.rows is Rows.ALTERNATING and shard_id in ("w1", "w3")
        if config.scheme.is_quantized or name not in self._bulky or is_half_of_pairs:
            raise RuntimeError(
                f"moe-gemm has packed the weights of {config.name}, and cannot take {name} by "
                "itself. Load it between begin_weight_update and end_weight_update"
            )
        shape, loader = self._forms[name].shape, self._own_loaders[name]
        assert loader is not None
        ids = self._layer._weight_loader_expert_ids
        if not (slots := list(range(shape[0]) if is_fused else ids(param, expert_id))):
            return
        with self._lock:
            # SGLang cuts this rank's shard into one expert's room, which stands for every expert's.
            room = param.new_zeros(shape[0] if is_fused else 1, *shape[1:]).expand(shape)
            loader(room, loaded_weight, weight_name, shard_id, *[expert_id] * (not is_fused))
            for matrix, values in config.rows.shares(room, shard_id).items():
                for slot in slots:
                    self._store(matrix, slot, values[slot])

    def _store(self, matrix: str, slot: int, values: torch.Tensor) -> None:
        self._layer_config.overwrite(self._experts, matrix, slot, values)
