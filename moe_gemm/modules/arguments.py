"""Checks of `FusedMoE`'s arguments."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from autotune import Device
from moe_gemm._checks import (
    ACTIVATION_DTYPES,
    FLOAT_DTYPES,
    ID_DTYPES,
    alternatives,
    check_choice,
    check_tensor,
)
from moe_gemm.backends.registry import auto_precision
from moe_gemm.formats.base import Biases, Matrices, Matrix, QuantizedTensor, WeightFormat
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS, format_of
from moe_gemm.ops.activations import Activation


def check_matrix(name: str, matrix: Any, weights: WeightFormat | None = None) -> Matrix:
    """Checks that a matrix is in a format, by default any, and has values that it allows."""
    if weights is None or not weights.holds(matrix):
        own = format_of(name, matrix)
        if weights is not None:
            raise TypeError(f"{name} must be {weights.title} like up, got {own.title} weights")
        weights = own
    checked: Matrix = matrix
    weights.validate(name, checked)
    return checked


def check_matrices(gate: object, up: object, down: object, activation: Activation) -> Matrices:
    """Returns the matrices by name."""
    if gate is None and activation.gated:
        raise ValueError(f"gate is None, but activation {activation} needs one; ReLU2() does not")
    if gate is not None and not activation.gated:
        raise ValueError(f"gate must be None with activation {activation}, which is not gated")
    given = {"up": up, "down": down} if gate is None else {"up": up, "down": down, "gate": gate}
    weights = format_of("up", up)
    matrices = {name: check_matrix(name, matrix, weights) for name, matrix in given.items()}

    shape, device, block = list(matrices["up"].shape), matrices["up"].device, weights.size_multiple
    if len(shape) != 3 or 0 in shape or shape[1] % block or shape[2] % block:
        raise ValueError(
            f"up must be [L, I, H], not empty, with I and H multiples of {block}, got {shape}"
        )
    for name, matrix in matrices.items():
        expected = [shape[0], shape[2], shape[1]] if name == "down" else shape
        if list(matrix.shape) != expected:
            raise ValueError(
                f"{name} must have shape {expected} to go with up, got {list(matrix.shape)}"
            )
        if matrix.device != device:
            raise ValueError(f"{name} must be on {device} like up, got {matrix.device}")
    return matrices


def check_precision(
    precision: str, weights: WeightFormat, device: torch.device, has_input_scales: bool
) -> str:
    """Returns the precision, or the one that `auto` stands for."""
    check_choice("precision", precision, ("auto", *PRECISIONS))
    if precision not in ("auto", *weights.precisions):
        titles = dict.fromkeys(w.title for w in FORMATS.values() if precision in w.precisions)
        raise ValueError(
            f"precision {precision!r} needs {alternatives(titles)} weights, "
            f"got {weights.title} ones"
        )
    calibrated = [name for name in weights.precisions if PRECISIONS[name].inputs.is_calibrated]
    if has_input_scales and not calibrated:
        raise ValueError(f"input_scales must be None with {weights.title} weights")
    if precision in calibrated and not has_input_scales:
        raise ValueError(f"precision {precision!r} needs input_scales=(fc1, fc2), got None")
    if precision == "auto":
        return auto_precision(weights, Device.of(device).arch, has_input_scales=has_input_scales)
    return precision


def check_bias(name: str, bias: object, matrix: Matrix, device: torch.device | None) -> None:
    """One value for each row of each expert's matrix."""
    check_tensor(name, bias, FLOAT_DTYPES, matrix.shape[:2], device)


def check_biases(biases: object, matrices: Matrices) -> Biases:
    """Returns those that are given, by the name of their matrix."""
    if biases is None:
        return {}
    if not isinstance(biases, Sequence) or len(biases) != 3:
        raise TypeError(f"biases must be (gate, up, down) or None, got {type(biases).__name__}")
    given = {}
    for index, (name, bias) in enumerate(zip(("gate", "up", "down"), biases, strict=True)):
        if bias is not None:
            if name not in matrices:
                raise ValueError("biases[0] must be None, since gate is")
            check_bias(f"biases[{index}]", bias, matrices[name], matrices[name].device)
            given[name] = bias
    return given


def check_input_scales(input_scales: object) -> tuple[float, float] | None:
    """Returns two floats. Of a tensor with one scale per expert, the largest serves all."""
    if input_scales is None:
        return None
    if not isinstance(input_scales, Sequence) or len(input_scales) != 2:
        raise TypeError(f"input_scales must be a pair (fc1, fc2) or None, got {input_scales!r}")
    largest = []
    for index, scale in enumerate(input_scales):
        if not isinstance(scale, torch.Tensor | numbers.Real):
            raise TypeError(f"input_scales[{index}] must be a float or a tensor, got {scale!r}")
        values = scale.flatten().tolist() if isinstance(scale, torch.Tensor) else [float(scale)]
        if not values or not all(0 < value < math.inf for value in values):
            raise ValueError(f"input_scales[{index}] must be positive and finite, got {scale}")
        largest.append(max(values))
    return largest[0], largest[1]


def check_inputs(
    x: Matrix,
    ids: torch.Tensor,
    weights: torch.Tensor,
    hidden: int,
    device: torch.device,
) -> torch.dtype:
    """Checks a call's three inputs, without reading their data. Returns the output's dtype."""
    if isinstance(x, torch.Tensor) or not isinstance(x, QuantizedTensor):
        check_tensor("x", x, ACTIVATION_DTYPES, device=device)
        dtype = x.dtype
    else:
        check_tensor("x.codes", x.codes, (x.codes.dtype,), device=device)
        dtype = torch.bfloat16
    check_tensor("topk_ids", ids, ID_DTYPES, device=device)
    x_shape, ids_shape = x.shape, ids.shape
    if len(x_shape) != 2 or x_shape[1] != hidden:
        raise ValueError(f"x must have shape [tokens, {hidden}], got {list(x_shape)}")
    if len(ids_shape) != 2 or ids_shape[0] != x_shape[0] or ids_shape[1] == 0:
        raise ValueError(
            f"topk_ids must have shape [{x_shape[0]}, k] with k at least 1, got {list(ids_shape)}"
        )
    check_tensor("topk_weights", weights, FLOAT_DTYPES, ids_shape, device)
    return dtype


def new_output(x: Matrix) -> torch.Tensor:
    """An uninitialised output for x."""
    if isinstance(x, torch.Tensor):
        return torch.empty_like(x, memory_format=torch.contiguous_format)
    return x.codes.new_empty(x.shape, dtype=torch.bfloat16)


def named_inputs(x: Matrix, ids: torch.Tensor, weights: torch.Tensor) -> dict[str, torch.Tensor]:
    """Every tensor that a call reads."""
    parts = {"x": x} if isinstance(x, torch.Tensor) else {f"x.{n}": t for n, t in vars(x).items()}
    return {**parts, "topk_ids": ids, "topk_weights": weights}


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def _are_column_ranges_apart(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two matrices are different columns of one wider buffer."""
    if first.ndim != 2 or first.stride() != second.stride() or first.dtype != second.dtype:
        return False
    pitch, step = first.stride()
    if step != 1 or pitch == 0:
        return False
    shift = (second.data_ptr() - first.data_ptr()) // first.element_size() % pitch
    return first.shape[1] <= shift <= pitch - second.shape[1]


def check_apart(inputs: dict[str, torch.Tensor], written: dict[str, torch.Tensor]) -> None:
    """Checks that a tensor which the call writes shares no memory with another."""
    seen = [(name, tensor, *_span(tensor)) for name, tensor in inputs.items()]
    for name, tensor in written.items():
        start, end = _span(tensor)
        for other_name, other, other_start, other_end in seen:
            if (
                start < other_end
                and other_start < end
                and not _are_column_ranges_apart(tensor, other)
            ):
                raise ValueError(f"{name} must not overlap {other_name}, but they share memory")
        seen.append((name, tensor, start, end))


def check_workspace(workspace: torch.Tensor, needed: int, device: torch.device) -> None:
    """Any dense tensor that is large enough will do."""
    if not isinstance(workspace, torch.Tensor):
        raise TypeError(f"workspace must be a torch.Tensor, got {type(workspace).__name__}")
    if workspace.device != device:
        raise ValueError(f"workspace must be on {device}, got {workspace.device}")
    if not workspace.is_contiguous():
        raise ValueError(f"workspace must be contiguous, got strides {workspace.stride()}")
    if workspace.nbytes < needed:
        raise ValueError(
            f"workspace must have {needed} bytes (see workspace_bytes), got {workspace.nbytes}"
        )
