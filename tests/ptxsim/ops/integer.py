"""Integer arithmetic, logic and comparisons."""

import operator

import numpy as np

from tests.ptxsim.decoder import Action, Decoder, form
from tests.ptxsim.formats import SIGNED, UNSIGNED, size_of
from tests.ptxsim.lanes import PLANES, mask_of, tainted_lanes
from tests.ptxsim.ops.elementwise import (
    Function,
    bytewise,
    elementwise,
    moved_by,
    nonzero_bytes,
)

INTEGER = r"([su](?:16|32|64))"
BITS = r"(pred|b16|b32|b64)"
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def dtype_of(ptx_type: str) -> type:
    return (SIGNED if ptx_type[0] == "s" else UNSIGNED)[size_of(ptx_type)]


def _typed(function: Function, ptx_type: str) -> Function:
    if ptx_type[0] != "s":
        return function
    signed, unsigned = dtype_of(ptx_type), UNSIGNED[size_of(ptx_type)]
    return lambda *values: function(*(value.view(signed) for value in values)).view(unsigned)


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


@form(rf"(add|sub|min|max|div|rem)\.{INTEGER}")
def binary(decoder: Decoder, name: str, kind: str) -> Action:
    by_sign = {"min": np.minimum, "max": np.maximum, "div": _quotient, "rem": np.fmod}
    function = _typed(by_sign[name], kind) if name in by_sign else getattr(operator, name)
    return elementwise(decoder, [kind] * 2, function)


@form(r"(neg|abs)\.(s16|s32|s64)")
def unary(decoder: Decoder, name: str, kind: str) -> Action:
    return elementwise(decoder, [kind], _typed(getattr(operator, name), kind))


@form(rf"(mul|mad)\.(lo)\.{INTEGER}")
@form(r"(mul|mad)\.(hi|wide)\.([su](?:16|32))")
def multiply(decoder: Decoder, name: str, part: str, kind: str) -> Action:
    bits, narrow = 8 * size_of(kind), dtype_of(kind)
    wide_kind = f"{kind[0]}{2 * bits}"

    def wide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a.view(narrow).astype(dtype_of(wide_kind)) * b.view(narrow)).view(
            UNSIGNED[bits // 4]
        )

    def high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (wide(a, b) >> bits).astype(a.dtype)

    product = {"lo": operator.mul, "hi": high, "wide": wide}[part]
    if name == "mul":
        return elementwise(decoder, [kind] * 2, product)
    addend = wide_kind if part == "wide" else kind
    return elementwise(decoder, [kind, kind, addend], lambda a, b, c: product(a, b) + c)


@form(rf"(and|or)\.{BITS}")
def and_or(decoder: Decoder, name: str, kind: str) -> Action:
    def rule(values: list[np.ndarray], taints: list[int]) -> int:
        # A clean byte of zeros in `and`, or of ones in `or`, hides the other operand.
        open_bytes = [nonzero_bytes(value if name == "and" else ~value) for value in values]
        return taints[0] & (taints[1] | open_bytes[1]) | taints[1] & open_bytes[0]

    return elementwise(decoder, [kind] * 2, getattr(operator, f"{name}_"), rule)


@form(rf"xor\.{BITS}")
def exclusive_or(decoder: Decoder, kind: str) -> Action:
    return elementwise(decoder, [kind] * 2, operator.xor, bytewise)


@form(rf"not\.{BITS}")
def invert(decoder: Decoder, kind: str) -> Action:
    return elementwise(decoder, [kind], operator.invert, bytewise)


@form(r"lop3\.b32")
def lookup_logic(decoder: Decoder) -> Action:
    table = decoder.literal(decoder.operands(5)[4])
    terms = [term for term in range(8) if table >> term & 1]

    def function(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        a_, b_, c_, result = (~a, a), (~b, b), (~c, c), np.zeros_like(a)
        for term in terms:
            result |= a_[term >> 2] & b_[term >> 1 & 1] & c_[term & 1]
        return result

    return elementwise(decoder, ["b32"] * 4, function, bytewise)


@form(r"(shl)\.(b16|b32|b64)")
@form(r"(shr)\.([bsu](?:16|32|64))")
def shift(decoder: Decoder, name: str, kind: str) -> Action:
    dtype, bits = dtype_of(kind), 8 * size_of(kind)
    move = operator.lshift if name == "shl" else operator.rshift

    def function(value: np.ndarray, amount: np.ndarray) -> np.ndarray:
        # NumPy, like PTX, shifts everything out when the amount is the width.
        return move(value.view(dtype), np.minimum(amount, bits).astype(dtype)).view(value.dtype)

    return elementwise(decoder, [kind, "u32"], function, moved_by(function, 1))


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high.astype(np.uint64) << 32 | low


@form(r"shf\.([lr])\.(wrap|clamp)\.b32")
def funnel_shift(decoder: Decoder, direction: str, mode: str) -> Action:
    def function(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        amount = amount & 31 if mode == "wrap" else np.minimum(amount, 32)
        return (_joined(low, high) >> (32 - amount if direction == "l" else amount)).astype(
            np.uint32
        )

    return elementwise(decoder, ["b32"] * 3, function, moved_by(function, 2))


@form(r"prmt\.b32")
def permute(decoder: Decoder) -> Action:
    def function(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
        both, result = _joined(low, high), np.zeros_like(low)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = (both >> 8 * (selector & 7)).astype(np.uint32) & 0xFF
            result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
        return result

    return elementwise(decoder, ["b32"] * 3, function, moved_by(function, 2))


@form(r"dp4a\.u32\.u32")
def dot_bytes(decoder: Decoder) -> Action:
    def function(a: np.ndarray, b: np.ndarray, addend: np.ndarray) -> np.ndarray:
        return addend + sum((a >> at & 0xFF) * (b >> at & 0xFF) for at in range(0, 32, 8))

    return elementwise(decoder, ["u32"] * 3, function)


@form(r"bfe\.(u32|u64)")
def extract_field(decoder: Decoder, kind: str) -> Action:
    def function(value: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        return value >> (start & 0xFF) & ~(~np.zeros_like(value) << (length & 0xFF))

    return elementwise(decoder, [kind, "u32", "u32"], function, moved_by(function, 1))


@form(r"bfi\.(b32|b64)")
def insert_field(decoder: Decoder, kind: str) -> Action:
    def function(field: np.ndarray, base: np.ndarray, *place: np.ndarray) -> np.ndarray:
        start, length = (value & 0xFF for value in place)
        mask = ~(~np.zeros_like(base) << length) << start
        return base & ~mask | field << start & mask

    return elementwise(decoder, [kind, kind, "u32", "u32"], function, moved_by(function, 2))


@form(r"popc\.(b32|b64)")
def count_ones(decoder: Decoder, kind: str) -> Action:
    def function(values: np.ndarray) -> np.ndarray:
        return np.array([value.bit_count() for value in values.tolist()], np.uint32)

    return elementwise(decoder, [kind], function)


@form(r"setp\.(eq|ne)\.(b16|b32|b64)")
@form(rf"setp\.(eq|ne|lt|le|gt|ge)\.{INTEGER}")
def compare(decoder: Decoder, name: str, kind: str) -> Action:
    test, dtype = COMPARISONS[name], dtype_of(kind)
    return elementwise(decoder, [kind] * 2, lambda a, b: test(a.view(dtype), b.view(dtype)))


@form(r"selp\.([bsu](?:16|32|64)|f32)")
def select(decoder: Decoder, kind: str) -> Action:
    planes = PLANES[size_of(kind)]

    def rule(values: list[np.ndarray], taints: list[int]) -> int:
        first = mask_of(values[2]) * planes
        return taints[0] & first | taints[1] & ~first | tainted_lanes(taints[2]) * planes

    return elementwise(decoder, [kind, kind, "pred"], lambda a, b, p: np.where(p, a, b), rule)
