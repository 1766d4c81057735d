"""The parameters of unquantised experts that are rounded as they load."""

from functools import partial
from typing import Any

import torch
from typing_extensions import override

from moe_gemm import FusedMoE
from moe_gemm.formats.base import Matrices, copy_matrix
from moe_gemm.integrations.serving.layer_config import LayerConfig
from moe_gemm.integrations.serving.parameters import Rows
from moe_gemm.integrations.sglang.parameters import ExpertParameters


class RoundedParameters(ExpertParameters):
    """Rounds each matrix as it arrives, in any order, so no layer is ever held unquantised."""

    def __init__(self, layer: Any, layer_config: LayerConfig) -> None:
        super().__init__(layer, layer_config)
        self._free()
        self.restore()
        # What is allocated next would otherwise pin the larger blocks that were just freed.
        torch.cuda.empty_cache()
        zeros = partial(torch.zeros, device=layer_config.device)
        self._rounded: Matrices = {
            name: layer_config.format.blank(shape, zeros) for name, shape in self._shapes().items()
        }

    def _shapes(self) -> dict[str, tuple[int, int, int]]:
        config = self._layer_config
        experts, hidden, channels = (
            config.local_experts,
            config.hidden_size,
            config.intermediate_size,
        )
        inward = ("up",) if config.rows is Rows.UP_ONLY else ("gate", "up")
        return dict.fromkeys(inward, (experts, channels, hidden)) | {
            "down": (experts, hidden, channels)
        }

    @override
    def _store(self, matrix: str, slot: int, values: torch.Tensor) -> None:
        if self._rounded:
            copy_matrix(self._layer_config.converted(matrix, values), self._rounded[matrix][slot])
        else:
            super()._store(matrix, slot, values)

    @override
    def _build(self, is_dummy: bool) -> FusedMoE:
        config, matrices, self._rounded = self._layer_config, self._rounded, {}
        if is_dummy:
            generator = torch.Generator(config.device).manual_seed(0)
            matrices = {n: config.format.random(s, generator) for n, s in self._shapes().items()}
        return config.build(self._layer, matrices)

    @override
    def restore(self) -> None:
        """Lets SGLang load the biases. A matrix goes straight into our layer at any time."""
        self._give_back_loaders(self._own_loaders.keys() - self._bulky.keys())

    @override
    def reload(self) -> None:
        if self._layer_config.has_biases:
            matrices = self._experts._executor.weights.row_major()
            self._layer_config.reload(self._experts, self._layer, matrices)
        self._free()
