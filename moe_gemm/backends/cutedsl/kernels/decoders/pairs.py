"""Arithmetic on pairs of weights.

The four pairs of a fragment alternate between a thread's two rows. A word of factors has one for
each row, the first in its low half.
"""

from cutlass import Float32, Int32, Uint32

from moe_gemm.backends.cutedsl.kernels import ptx

HIGH_HALVES = 0x7632


def _of_row(word: str, name: str, row: int) -> str:
    """Declares a register with one half of a word twice. ptxas folds that into the operand."""
    half = ("low", "high")[row]
    return f".reg .b32 {name}; mov.b32 {{low, high}}, {word};\nmov.b32 {name}, {{{half}, {half}}};"


def multiply(pair: Uint32, factors: Uint32, row: int, dtype: str = "bfloat16") -> Uint32:
    """Multiplies both weights by their row's factor."""
    product = f"mul.{ptx.PTX_TYPES[dtype]}x2 $0, $1, scale;"
    text = f"{{ .reg .b16 low, high; {_of_row('$2', 'scale', row)} {product} }}"
    return ptx.asm(text, [pair, factors], [Uint32])[0]


def multiply_add(
    pair: Uint32, factors: Uint32, addends: Uint32, row: int, *, by_row: bool = True
) -> Uint32:
    """In bfloat16, with one rounding. The addends are one for each row, or else for each weight."""
    addend = _of_row("$3", "addend", row) if by_row else ""
    result = f"fma.rn.bf16x2 $0, $1, scale, {'addend' if by_row else '$3'};"
    text = f"{{ .reg .b16 low, high; {_of_row('$2', 'scale', row)} {addend} {result} }}"
    return ptx.asm(text, [pair, factors, addends], [Uint32])[0]


def split_factors(floats: list[Uint32]) -> tuple[Uint32, Uint32]:
    """Splits the bits of both rows' float32 factors into leading parts and rests, in bfloat16."""
    rests = [
        word.bitcast(Float32) - (word & Uint32(0xFFFF0000)).bitcast(Float32) for word in floats
    ]
    leading = ptx.permute(floats[0], floats[1], Uint32(HIGH_HALVES))
    return leading, ptx.pack_pair(rests[0], rests[1], "bfloat16")


def multiply_split(pair: Uint32, factors: tuple[Uint32, Uint32], row: int) -> Uint32:
    """Multiplies by a factor from `split_factors`. Only the last rounding is of any size."""
    return multiply_add(pair, factors[0], multiply(pair, factors[1], row), row, by_row=False)


def rotate_left(word: Uint32, bits: int) -> Uint32:
    """Rotates in one instruction, or none."""
    return ptx.asm(f"shf.l.wrap.b32 $0, $1, $1, {bits};", [word], [Uint32])[0] if bits else word


def load_two_bytes(address: Int32) -> Uint32:
    """Reads them from shared memory into the low half of a word."""
    return ptx.asm("ld.shared.u16 $0, [$1];", [address], [Uint32])[0]
