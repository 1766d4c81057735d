"""Floating-point arithmetic and conversions. Approximate instructions are computed exactly."""

import operator

import numpy as np

from tests.ptxsim.decoder import Action, Decoder, form
from tests.ptxsim.formats import UNSIGNED, from_float, size_of, to_float
from tests.ptxsim.lanes import PLANES, WARP, tainted_lanes
from tests.ptxsim.ops.elementwise import Function, TaintRule, bytewise, elementwise
from tests.ptxsim.ops.integer import COMPARISONS, dtype_of

FLOAT = r"(f32|f16|bf16)(x2)?"
_TINY = np.finfo(np.float32).tiny
_FUNCTIONS: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "neg": operator.neg,
    "abs": operator.abs,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
}
_ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3}


def _flushed(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < _TINY, values * 0, values)


def _half_taint(taint: int, half: int, size: int) -> int:
    """The lanes in which one half of a pair of `size`-byte values is tainted."""
    return tainted_lanes(taint >> WARP * size * half & (1 << WARP * size) - 1)


def _by_halves(size: int) -> TaintRule:
    def rule(values: list[np.ndarray], taints: list[int]) -> int:
        low, high = (_half_taint(bytewise(values, taints), half, size) for half in (0, 1))
        return (low | high << WARP * size) * PLANES[size]

    return rule


def _on_floats(
    decoder: Decoder, function: Function, arity: int, ftz: str | None, kind: str, pair: str | None
) -> Action:
    size = size_of(kind)
    element = UNSIGNED[size]

    def on_bits(*inputs: np.ndarray) -> np.ndarray:
        floats = [to_float(np.ascontiguousarray(bits).view(element), kind) for bits in inputs]
        result = _flushed(function(*map(_flushed, floats))) if ftz else function(*floats)
        return from_float(result, kind).view(inputs[0].dtype)

    types = [kind + (pair or "")] * arity
    return elementwise(decoder, types, on_bits, _by_halves(size) if pair else None)


@form(rf"(add|sub|mul|fma|neg|abs)(?:\.rn)?(\.ftz(?=\.f32))?\.{FLOAT}")
@form(r"(div|rcp|sqrt|rsqrt|ex2|lg2|tanh)\.(?:approx|full|rn)(\.ftz)?\.(f32)()")
def arithmetic(decoder: Decoder, name: str, ftz: str | None, kind: str, pair: str | None) -> Action:
    return _on_floats(decoder, _FUNCTIONS[name], _ARITY.get(name, 1), ftz, kind, pair)


@form(rf"(min|max)(\.ftz(?=.*\.f32))?(\.NaN)?(\.xorsign)?(\.abs)?\.{FLOAT}")
def extreme(decoder: Decoder, name: str, *modifiers: str | None) -> Action:
    ftz, keeps_nan, xor_sign, absolute, kind, pair = modifiers
    pick = getattr(np, f"{name}imum" if keeps_nan else f"f{name}")

    def function(*values: np.ndarray) -> np.ndarray:
        result = pick.reduce(np.abs(values) if absolute else values)
        if xor_sign:
            return np.where(np.signbit(values[0]) ^ np.signbit(values[1]), -result, result)
        return result

    return _on_floats(decoder, function, len(decoder.operands(3, 4)) - 1, ftz, kind, pair)


@form(r"setp\.(eq|ne|lt|le|gt|ge|num|nan)(u?)\.(f32|f16|bf16)")
def compare(decoder: Decoder, name: str, unordered: str, kind: str) -> Action:
    def function(a_bits: np.ndarray, b_bits: np.ndarray) -> np.ndarray:
        a, b = to_float(a_bits, kind), to_float(b_bits, kind)
        has_nan = np.isnan(a) | np.isnan(b)
        if name in ("num", "nan"):
            return has_nan == (name == "nan")
        return np.where(has_nan, bool(unordered), COMPARISONS[name](a, b))

    return elementwise(decoder, [kind] * 2, function)


@form(r"cvt\.(f32)\.(f16|bf16)")
@form(r"cvt\.rn\.(f16|bf16)\.(f32)")
def convert(decoder: Decoder, result: str, source: str) -> Action:
    return elementwise(decoder, [source], lambda bits: from_float(to_float(bits, source), result))


@form(r"cvt\.rn\.f32\.([su](?:16|32|64))")
def convert_integer(decoder: Decoder, source: str) -> Action:
    return elementwise(decoder, [source], lambda v: from_float(v.view(dtype_of(source)), "f32"))


@form(r"cvt\.rn\.(f16|bf16)x2\.f32")
@form(r"cvt\.rn\.satfinite\.(e4m3|e2m1)x2\.f32")
def pack_pair(decoder: Decoder, kind: str) -> Action:
    """The first source becomes the upper half."""
    size = size_of(kind + "x2")
    dtype = UNSIGNED[decoder.size(decoder.target(decoder.operands(3)[0]))]

    def function(*halves: np.ndarray) -> np.ndarray:
        high, low = (from_float(half.view(np.float32), kind).astype(dtype) for half in halves)
        return high << 4 * size | low

    def rule(_: list[np.ndarray], taints: list[int]) -> int:
        high, low = map(tainted_lanes, taints)
        return (high << WARP * (size // 2) | low) * PLANES[size // 2]

    return elementwise(decoder, ["f32"] * 2, function, rule)


@form(r"cvt\.rn\.satfinite\.e4m3x2\.f16x2")
def narrow_pair(decoder: Decoder) -> Action:
    def function(pair: np.ndarray) -> np.ndarray:
        halves = to_float(np.ascontiguousarray(pair).view(np.uint16), "f16")
        return from_float(halves, "e4m3").view(np.uint16)

    def rule(_: list[np.ndarray], taints: list[int]) -> int:
        low, high = (_half_taint(taints[0], half, 2) for half in (0, 1))
        return low | high << WARP

    return elementwise(decoder, ["f16x2"], function, rule)


@form(r"cvt\.rn\.f16x2\.(e4m3|e2m1)x2")
def widen_pair(decoder: Decoder, kind: str) -> Action:
    size = size_of(kind + "x2")

    def function(pair: np.ndarray) -> np.ndarray:
        codes = np.stack([pair, pair >> 4 * size], axis=1) & (1 << 4 * size) - 1
        return from_float(to_float(codes, kind), "f16").view(np.uint32).ravel()

    def rule(_: list[np.ndarray], taints: list[int]) -> int:
        low, high = (_half_taint(taints[0], half, 1) for half in (0, size - 1))
        return (low | high << 2 * WARP) * PLANES[2]

    return elementwise(decoder, [kind + "x2"], function, rule)
