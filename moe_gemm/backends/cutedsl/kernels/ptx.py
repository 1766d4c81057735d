"""PTX instructions on plain addresses: Int32 for shared memory, Int64 for global memory."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute
from cutlass._mlir.dialects import llvm

from moe_gemm.backends.cutedsl.kernels.arch import Arch

PTX_TYPES = {"bfloat16": "bf16", "float16": "f16"}
_CONSTRAINTS = {Int32: "r", Uint32: "r", Int64: "l", Float32: "f", Boolean: "b"}


def asm(
    text: str, inputs: Sequence[Any] = (), outputs: Sequence[Any] = (), *, tied: int = 0
) -> list[Any]:
    """Emits PTX whose operands are numbered outputs first. Calls are never reordered.

    The first `tied` inputs share their registers with the outputs.
    """
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in outputs]
    constraints += [str(index) for index in range(tied)]
    constraints += [_CONSTRAINTS[type(value)] for value in inputs[tied:]]
    types = [kind.mlir_type for kind in outputs]
    result_type = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    result = llvm.inline_asm(
        result_type,
        [value.ir_value() for value in inputs],
        text,
        ",".join(constraints),
        has_side_effects=True,
    )
    if len(outputs) == 1:
        return [outputs[0](result)]
    return [kind(llvm.extractvalue(kind.mlir_type, result, [i])) for i, kind in enumerate(outputs)]


def keep_parameters(*groups: Sequence[Any]) -> None:
    """CuTeDSL 4.9 drops unread parameters. Kept, they match the spec under every version."""
    asm("", [value for group in groups for value in group])


def operands(first: int, count: int) -> str:
    """Spells `count` consecutive operands as a vector."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def _vector(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def _space(address: Int32 | Int64) -> str:
    return "shared" if isinstance(address, Int32) else "global"


def shared_base() -> Int32:
    """The start of dynamic shared memory, aligned for any swizzle."""
    base = Int32(cute.arch.get_dyn_smem(Int32, alignment=1024).toint())
    # Left as a symbol, it would be worked out from a special register again in every loop.
    return Int32(cute.arch.make_warp_uniform(base))


def load(address: Int32 | Int64, count: int = 1, kind: Any = Int32) -> list[Any]:
    """Loads 32-bit words. Global loads bypass L1, since the writer may still be running."""
    cache = "" if isinstance(address, Int32) else ".cg"
    text = f"ld.{_space(address)}{cache}{_vector(count)}.b32 {operands(0, count)}, [${count}];"
    return asm(text, [address], [kind] * count)


def load_if(
    wanted: Boolean, address: Int64, otherwise: Sequence[Any], *, is_finished: bool = True
) -> list[Any]:
    """Loads words with no branch, so that many loads overlap. L1 is for a finished kernel's."""
    count = len(otherwise)
    opcode = f"ld.global{'' if is_finished else '.cg'}{_vector(count)}.b32"
    text = f"@${2 * count} {opcode} {operands(0, count)}, [${2 * count + 1}];"
    return asm(text, [*otherwise, wanted, address], [type(v) for v in otherwise], tied=count)


def store(address: Int32 | Int64, *words: Any) -> None:
    """Stores consecutive 32-bit words."""
    count = len(words)
    asm(f"st.{_space(address)}{_vector(count)}.b32 [$0], {operands(1, count)};", [address, *words])


def store_if(wanted: Boolean, address: Int32 | Int64, *words: Any) -> None:
    """Stores consecutive 32-bit words, with no branch."""
    count = len(words)
    opcode = f"st.{_space(address)}{_vector(count)}.b32"
    asm(f"@$0 {opcode} [$1], {operands(2, count)};", [wanted, address, *words])


def store_bytes_if(wanted: Boolean, address: Int64, word: Uint32, count: int) -> None:
    """Stores the low 1, 2 or 4 bytes of a word."""
    asm(f"@$0 st.global.b{8 * count} [$1], $2;", [wanted, address, word])


def add_pairs_if(wanted: Boolean, address: Int64, words: Sequence[Uint32], dtype: str) -> None:
    """Atomically adds packed pairs of 16-bit floats to global memory."""
    count = len(words)
    opcode = f"red.global.add.noftz{_vector(count)}.{PTX_TYPES[dtype]}x2"
    asm(f"@$0 {opcode} [$1], {operands(2, count)};", [wanted, address, *words])


def fetch_increment(address: Int32 | Int64) -> Int32:
    """Atomically adds one and returns the old value."""
    return asm(f"atom.{_space(address)}.add.u32 $0, [$1], 1;", [address], [Int32])[0]


def increment_shared_if(wanted: Boolean, address: Int32) -> None:
    """Atomically adds one."""
    asm("@$0 red.shared.add.u32 [$1], 1;", [wanted, address])


def publish(counter: Int64) -> None:
    """Adds one to a counter, after all writes that this thread has made or waited for."""
    asm("red.release.gpu.global.add.u32 [$0], 1;", [counter])


def publish_and_count(counter: Int64) -> Int32:
    """`publish`, which returns how many came before, and makes their writes visible."""
    return asm("atom.acq_rel.gpu.global.add.u32 $0, [$1], 1;", [counter], [Int32])[0]


@cute.jit
def await_count(counter: Int64, count: Int32) -> None:
    """Waits for `count` calls of `publish`, and for the writes before them."""
    while asm("ld.acquire.gpu.global.b32 $0, [$1];", [counter], [Int32])[0] < count:
        asm("nanosleep.u32 100;")


def l2_policy(streaming: Boolean) -> Int64:
    """A cache policy. Streamed data is evicted first, which keeps activations in L2."""
    text = (
        "@$1 createpolicy.fractional.L2::evict_first.b64 $0;\n"
        "@!$1 createpolicy.fractional.L2::evict_normal.b64 $0;"
    )
    return asm(text, [streaming], [Int64])[0]


def multicast_to(ranks: int) -> tuple[str, str]:
    """A bulk copy's modifier and operand for a mask of the cluster's CTAs. Zero gives neither."""
    return (".multicast::cluster", f", {ranks}") if ranks else ("", "")


def bulk_copy(
    arch: Arch,
    target: Int32,
    source: Int64,
    size: Int32,
    barrier: Int32,
    policy: Int64 | None = None,
    ranks: int = 0,
) -> None:
    """Copies global to shared memory, and counts the bytes on `barrier`, here or in `ranks`."""
    modifier, mask = multicast_to(ranks)
    opcode = f"cp.async.bulk.{arch.bulk_copy_space}.global.mbarrier::complete_tx::bytes{modifier}"
    if policy is None:
        asm(f"{opcode} [$0], [$1], $2, [$3]{mask};", [target, source, size, barrier])
    else:
        text = f"{opcode}.L2::cache_hint [$0], [$1], $2, [$3]{mask}, $4;"
        asm(text, [target, source, size, barrier, policy])


def row_address(base: Int64, row: Int32, stride: Int32) -> Int64:
    """`base + row * stride` in one instruction."""
    return asm("mad.wide.u32 $0, $1, $2, $3;", [row, stride, base], [Int64])[0]


def advance(address: Int64, step: int) -> Int64:
    """An addition that LLVM cannot turn into a common offset and a temporary."""
    return asm(f"add.s64 $0, $1, {step};", [address], [Int64], tied=1)[0]


def copy_piece(target: Int32, source: Int64, *, zeros: Boolean, prefetch_bytes: int = 256) -> None:
    """Starts a copy of 16 bytes to shared memory, or of zeros without reading the source."""
    text = f"cp.async.cg.shared.global.L2::{prefetch_bytes}B [$0], [$1], 16, $2;"
    asm(text, [target, source, zeros])


def stream_piece(target: Int32, source: Int64, *, zeros: Boolean) -> None:
    """The same for data that is read once, which L2 evicts first."""
    text = "cp.async.cg.shared.global.L2::cache_hint.L2::128B [$0], [$1], 16, $2, $3;"
    asm(text, [target, source, zeros, l2_policy(Boolean(True))])


def copy_word(target: Int32, source: Int64, *, zeros: Boolean) -> None:
    """The same for 4 bytes."""
    asm("cp.async.ca.shared.global [$0], [$1], 4, $2;", [target, source, zeros])


def load_matrices(address: Int32, count: int = 4, *, transposed: bool = False) -> list[Uint32]:
    """Loads 8x8 fragments. Lane `8 * m + r` gives the address of row r of matrix m."""
    opcode = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    return asm(f"{opcode} {operands(0, count)}, [${count}];", [address], [Uint32] * count)


def multiply_in_warp(
    acc: Sequence[Float32], a: Sequence[Uint32], b: Sequence[Uint32], dtype: str
) -> list[Float32]:
    """Returns `acc + a @ b` for 16 rows, 8 columns and 32 bytes of K."""
    depth, kind = (32, dtype) if dtype == "e4m3" else (16, PTX_TYPES[dtype])
    text = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 {operands(0, 4)}, "
        f"{operands(8, 4)}, {operands(12, 2)}, {operands(4, 4)};"
    )
    return asm(text, [*acc, *a, *b], [Float32] * 4)


def store_transposed(address: Int32, matrices: Sequence[Uint32]) -> None:
    """Stores 8x8 fragments transposed. Lane `8 * m + r` gives the address of row r of matrix m."""
    count = len(matrices)
    opcode = f"stmatrix.sync.aligned.m8n8.x{count}.trans.shared.b16"
    asm(f"{opcode} [$0], {operands(1, count)};", [address, *matrices])


def pack_pair(low: Float32, high: Float32, dtype: str) -> Uint32:
    """Rounds two floats into one word."""
    return asm(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;", [low, high], [Uint32])[0]


def unpack_pair(word: Uint32, dtype: str) -> list[Float32]:
    """The low and the high half of a word."""
    if dtype == "bfloat16":
        return [half.bitcast(Float32) for half in (word << 16, word & Uint32(0xFFFF0000))]
    text = (
        "{ .reg .b16 low, high; mov.b32 {low, high}, $2;\n"
        "cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    )
    return asm(text, [word], [Float32, Float32])


def fma(first: Float32, second: Float32, addend: Float32) -> Float32:
    """Multiplies and adds with one rounding, whatever the compiler would choose."""
    return asm("fma.rn.f32 $0, $1, $2, $3;", [first, second, addend], [Float32])[0]


def permute(low: Uint32, high: Uint32, selectors: Uint32) -> Uint32:
    """Picks four of eight bytes, by the four low nibbles of `selectors`."""
    return asm("prmt.b32 $0, $1, $2, $3;", [low, high, selectors], [Uint32])[0]
