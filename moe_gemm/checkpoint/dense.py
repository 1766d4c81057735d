"""The tensors outside the routed experts, with quantised linear layers turned back to floats."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from moe_gemm.checkpoint.files import CheckpointError, Files
from moe_gemm.checkpoint.matrix import Matrix
from moe_gemm.checkpoint.projection import (
    BLOCK_SCALES,
    COMPRESSED_TENSORS,
    MODELOPT,
    OTHER_FORMATS,
    Projection,
    scheme_of,
)

_FP8_DTYPES = ("F8_E4M3", "F8_E5M2")
_FP8_BLOCK = 128
_FP8_BLOCK_SCALES = "weight_scale_inv"
_WEIGHT_SIGNS = {
    BLOCK_SCALES,
    MODELOPT.global_scale,
    COMPRESSED_TENSORS.codes,
    COMPRESSED_TENSORS.global_scale,
    # Routers and norms have parameters of this name too.
    *OTHER_FORMATS.keys() - {"scale"},
}
_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "k_bias", "v_bias")


def sort_tensors(files: Files, names: Iterable[str]) -> tuple[list[str], list[Projection]]:
    """Tensors to take as they are, and quantised linear layers. KV-cache scales are in neither."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        module, _, part = name.rpartition(".")
        if part not in _CACHE_SCALES:
            modules[module][part] = name
    plain, quantized = [], []
    for module, parts in modules.items():
        if parts.keys() & _WEIGHT_SIGNS or _has_narrow_weight(files, parts):
            quantized.append(Projection(files, f"{module}.", parts, scheme_of(set(parts))))
            plain += [parts["bias"]] if "bias" in parts else []
        else:
            plain += parts.values()
    return plain, quantized


def _has_narrow_weight(files: Files, parts: dict[str, str]) -> bool:
    """Codes whose scales are lost must not pass for weights."""
    return "weight" in parts and files.header(parts["weight"]).dtype in ("U8", "I8", *_FP8_DTYPES)


def dequantize(linear: Projection, device: torch.device) -> torch.Tensor:
    """An NVFP4 or FP8 linear layer's weight, in float32."""
    if _is_fp8(linear):
        return _dequantize_fp8(linear, device)
    matrix = Matrix(linear)
    return matrix.read(*matrix.spans, device).dequantize()


def check_scales(linear: Projection) -> None:
    """Raises what `dequantize` would, without reading the weights."""
    if _is_fp8(linear):
        _fp8_scales(linear)
        return
    matrix = Matrix(linear)
    matrix.block_scales(*matrix.spans)
    matrix.global_scale()


def _is_fp8(linear: Projection) -> bool:
    name = linear.parts.get("weight")
    return name is not None and linear.files.header(name).dtype in _FP8_DTYPES


def _dequantize_fp8(linear: Projection, device: torch.device) -> torch.Tensor:
    scales, blocks = _fp8_scales(linear)
    weight = linear.files.read(linear.name("weight")).to(device).float()
    scales = scales.to(device)
    for axis, block in enumerate(blocks):
        scales = scales.repeat_interleave(block, axis).narrow(axis, 0, weight.shape[axis])
    return weight.mul_(scales)


def _fp8_scales(linear: Projection) -> tuple[torch.Tensor, list[int]]:
    """A matrix of multipliers, and the rows and columns that each covers."""
    part = _FP8_BLOCK_SCALES if _FP8_BLOCK_SCALES in linear.parts else BLOCK_SCALES
    for other, name in linear.parts.items():
        if other not in ("weight", "bias", part, MODELOPT.input_scale):
            raise CheckpointError(f"{name} is not part of FP8, and cannot be ignored")
    name, shape = linear.name(part), linear.files.header(linear.name("weight")).shape
    stored = linear.files.read(name)
    scales = stored.reshape(-1, 1) if stored.ndim < 2 else stored
    blocks = [_block_size(size, count) for size, count in zip(shape, scales.shape, strict=False)]
    if len(shape) != 2 or scales.ndim != 2 or 0 in blocks or not scales.is_floating_point():
        raise CheckpointError(
            f"{name} must hold a float per tensor, row or block of {_FP8_BLOCK} of a "
            f"{list(shape)} weight, got {stored.dtype} {list(stored.shape)}"
        )
    if not scales.float().isfinite().all():
        raise CheckpointError(f"{name} has NaN or infinite values")
    return scales.float(), blocks


def _block_size(size: int, count: int) -> int:
    """0 if none fits."""
    return next((block for block in (size, 1, _FP8_BLOCK) if -(-size // block) == count), 0)
