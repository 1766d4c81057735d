"""Checks of `FusedMoE`'s arguments."""

import numbers
from collections.abc import Mapping, Sequence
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
            like = "the layer's" if name == "up" else "up"
            raise TypeError(f"{name} must be {weights.title} like {like}, got {own.title} weights")
        weights = own
    checked: Matrix = matrix
    if checked.device.type != "meta":
        weights.validate(name, checked)
    return checked


def check_matrices(
    gate: object, up: object, down: object, activation: Activation, weights: WeightFormat
) -> Matrices:
    """Returns the matrices by name."""
    if gate is None and activation.gated:
        raise ValueError(f"gate is None, but activation {activation} needs one; ReLU2() does not")
    if gate is not None and not activation.gated:
        raise ValueError(f"gate must be None with activation {activation}, which is not gated")
    given = {"up": up, "down": down} if gate is None else {"up": up, "down": down, "gate": gate}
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


def calibrated_precisions(weights: WeightFormat) -> list[str]:
    """Returns the precisions of a format that need input scales."""
    return [name for name in weights.precisions if PRECISIONS[name].inputs.is_calibrated]


def check_precision(
    precision: str, weights: WeightFormat, device: torch.device, has_input_scales: bool
) -> str:
    """Returns the precision, or the one that `auto` stands for."""
    check_choice("precision", precision, ("auto", *PRECISIONS))
    if precision not in ("auto", *weights.precisions):
        able = (each for each in FORMATS.values() if precision in each.precisions)
        titles = dict.fromkeys(each.title for each in able if not each.is_variant)
        raise ValueError(
            f"precision {precision!r} needs {alternatives(titles)} weights, "
            f"got {weights.title} ones"
        )
    if precision in calibrated_precisions(weights) and not has_input_scales:
        raise ValueError(f"precision {precision!r} needs input_scales=(fc1, fc2), got None")
    if precision == "auto":
        return auto_precision(weights, Device.of(device).arch, has_input_scales=has_input_scales)
    return precision


def check_bias(name: str, bias: object, matrix: Matrix, device: torch.device | None) -> None:
    """Checks that a bias has one value for each row of each expert's matrix."""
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


def _largest_scale(name: str, scale: object) -> float:
    if not isinstance(scale, torch.Tensor | numbers.Real):
        raise TypeError(f"{name} must be a float or a tensor, got {scale!r}")
    given = scale.detach() if isinstance(scale, torch.Tensor) else float(scale)
    values = torch.as_tensor(given, dtype=torch.float32, device="cpu")
    # The kernels multiply by both a scale and its reciprocal.
    if not values.numel() or not ((values > 0) & values.isfinite() & (1 / values).isfinite()).all():
        raise ValueError(
            f"{name} must be positive and finite in float32, as must its reciprocal, got {scale}"
        )
    return float(values.max())


def check_input_scales(input_scales: object, weights: WeightFormat) -> tuple[float, float] | None:
    """Returns two floats. Of a tensor with one scale per expert, the largest serves all."""
    if input_scales is None:
        return None
    if not isinstance(input_scales, Sequence) or len(input_scales) != 2:
        raise TypeError(f"input_scales must be a pair (fc1, fc2) or None, got {input_scales!r}")
    if not calibrated_precisions(weights):
        raise ValueError(f"input_scales must be None with {weights.title} weights")
    fc1, fc2 = (_largest_scale(f"input_scales[{i}]", each) for i, each in enumerate(input_scales))
    return fc1, fc2


def check_x(x: Matrix, device: torch.device) -> torch.dtype:
    """Returns the output's dtype."""
    if isinstance(x, torch.Tensor) or not isinstance(x, QuantizedTensor):
        check_tensor("x", x, ACTIVATION_DTYPES, None, device)
        return x.dtype
    check_tensor("x.codes", x.codes, (x.codes.dtype,), None, device)
    return torch.bfloat16


def check_inputs(
    x: Matrix,
    ids: torch.Tensor,
    weights: torch.Tensor,
    hidden: int,
    device: torch.device,
) -> torch.dtype:
    """Checks a call's three inputs, without reading their data. Returns the output's dtype."""
    dtype = check_x(x, device)
    check_tensor("topk_ids", ids, ID_DTYPES, None, device)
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
    """Returns an uninitialised output for x."""
    if isinstance(x, torch.Tensor):
        return torch.empty_like(x, memory_format=torch.contiguous_format)
    return x.codes.new_empty(x.shape, dtype=torch.bfloat16)


def check_written(
    x: Matrix,
    routing: dict[str, torch.Tensor | None],
    out: torch.Tensor | None,
    dtype: torch.dtype,
    workspace: torch.Tensor | None,
    workspace_bytes: int,
) -> None:
    """Checks the caller's `out` and `workspace`, which may overlap no input, nor each other."""
    written = {}
    if out is not None:
        check_tensor("out", out, (dtype,), x.shape, x.device)
        written["out"] = out
    if workspace is not None:
        _check_workspace(workspace, workspace_bytes, x.device)
        written["workspace"] = workspace
    parts = {"x": x} if isinstance(x, torch.Tensor) else {f"x.{n}": t for n, t in vars(x).items()}
    if 0 not in x.shape:
        _check_apart(parts | routing, written)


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


def _check_apart(
    inputs: Mapping[str, torch.Tensor | None], written: dict[str, torch.Tensor]
) -> None:
    """Checks that a tensor which the call writes shares no memory with another."""
    seen = [(name, tensor, *_span(tensor)) for name, tensor in inputs.items() if tensor is not None]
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


def _check_workspace(workspace: torch.Tensor, needed: int, device: torch.device) -> None:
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
