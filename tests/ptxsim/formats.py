"""Conversions between bit patterns and float32."""

import numpy as np

UNSIGNED = {0: np.bool_, 1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
SIGNED = {1: np.int8, 2: np.int16, 4: np.int32, 8: np.int64}


def _small_floats(exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    exponent, mantissa = np.divmod(
        np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits
    )
    bias = (1 << exponent_bits - 1) - 1
    significand = (exponent > 0) + mantissa / (1 << mantissa_bits)
    magnitudes = significand * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E2M1 = _small_floats(2, 1)
E4M3 = _small_floats(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
_TABLES = {"e2m1": E2M1, "e4m3": E4M3}


def size_of(ptx_type: str) -> int:
    """In bytes, of a type such as `s32` or `f16x2`; 0 for `pred`."""
    if ptx_type == "pred":
        return 0
    element, _, count = ptx_type.partition("x")
    bits = {"e2m1": 4, "e4m3": 8}.get(element) or int(element.lstrip("bsuf"))
    return bits * int(count or 1) // 8


def to_float(bits: np.ndarray, kind: str) -> np.ndarray:
    if kind == "f32":
        return bits.view(np.float32)
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if kind == "f16":
        return bits.view(np.float16).astype(np.float32)
    return _TABLES[kind][bits]


def from_float(values: np.ndarray, kind: str) -> np.ndarray:
    """Rounds to nearest even. The 8- and 4-bit formats saturate."""
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16)
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    if kind == "f32":
        return bits
    if kind == "bf16":
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)
    table = _TABLES[kind]
    sign_bit = len(table) // 2
    grid = table[:sign_bit][np.isfinite(table[:sign_bit])]
    midpoints = (grid[:-1] + grid[1:]) / 2
    below, above = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
    codes = np.where(below % 2 == 0, below, above) + (bits >> 31) * sign_bit
    return np.where(np.isnan(values), sign_bit - 1, codes).astype(np.uint8)
