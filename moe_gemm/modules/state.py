"""What a layer stores and loads: its matrices, its biases and its input scales."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from moe_gemm.formats.base import Biases, Matrices, parts_of
from moe_gemm.formats.nvfp4 import InputScales
from moe_gemm.formats.storage import Weights
from moe_gemm.modules import arguments

INPUT_SCALES = "input_scales"
"""A state may lack this key, and a layer that does not calibrate its inputs ignores it."""


class Contents(NamedTuple):
    """New values for a layer. Without input scales, it keeps its own."""

    matrices: Matrices
    biases: Biases
    input_scales: tuple[float, float] | None


def _matrix_keys(weights: Weights, name: str) -> list[str]:
    return [f"{name}.{part}" for part in weights.format.part_names]


def required_keys(weights: Weights) -> list[str]:
    """Returns the keys that a state must have."""
    parts = [key for name in weights.names for key in _matrix_keys(weights, name)]
    return parts + [f"{name}.bias" for name in weights.biases]


def to_state(weights: Weights, scales: InputScales | None) -> dict[str, torch.Tensor]:
    """Returns the state, which is row-major whatever the packing."""
    state: dict[str, torch.Tensor] = {}
    for name, matrix in weights.row_major().items():
        state.update(zip(_matrix_keys(weights, name), parts_of(matrix), strict=True))
    state |= {f"{name}.bias": bias for name, bias in weights.biases.items()}
    return state if scales is None else {**state, INPUT_SCALES: scales.pair()}


def from_state(weights: Weights, state: Mapping[str, Any], prefix: str) -> Contents:
    """Checks a state's entries under a prefix. An error names the entry."""
    matrices, biases = {}, {}
    for name in weights.names:
        try:
            parts = (state[key] for key in weights.format.keys_in(state, f"{prefix}{name}."))
            matrix = matrices[name] = weights.format.from_parts(parts)
            arguments.check_matrix(name, matrix, weights.format)
            if matrix.shape != weights.shape(name):
                raise ValueError(f"expected shape {weights.shape(name)}, got {matrix.shape}")
            if name in weights.biases:
                biases[name] = state[f"{prefix}{name}.bias"]
                arguments.check_bias("bias", biases[name], matrix, None)
            elif f"{prefix}{name}.bias" in state:
                raise ValueError("the state has a bias, and this layer was built without one")
        except (TypeError, ValueError) as error:
            raise ValueError(f"{prefix}{name}: {error}") from error
    stored = state.get(prefix + INPUT_SCALES)
    if getattr(stored, "is_meta", False):
        stored = None
    pair = stored.flatten().unbind() if isinstance(stored, torch.Tensor) else stored
    return Contents(matrices, biases, arguments.check_input_scales(pair, weights.format))


def check_fit(weights: Weights, contents: Contents) -> None:
    """Checks that sound matrices and biases are those that a layer has room for."""
    up, shape = contents.matrices["up"], weights.shape("up")
    if up.shape != shape:
        raise ValueError(f"up must have the layer's shape, {list(shape)}, got {list(up.shape)}")
    if contents.biases.keys() != weights.biases.keys():
        wanted, given = (
            ", ".join(biases) or "none" for biases in (weights.biases, contents.biases)
        )
        raise ValueError(f"biases must be those that the layer has ({wanted}), got {given}")


def load(weights: Weights, scales: InputScales | None, contents: Contents) -> None:
    """Overwrites a layer's values in place."""
    weights.load(contents.matrices, contents.biases)
    if scales is not None and contents.input_scales is not None:
        scales.overwrite(contents.input_scales)
