"""Warpgroup MMA with weights in registers as A, and a tile of tokens in shared memory as B."""

from cutlass import Boolean, Float32, Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import STEP_K
from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.backends.cutedsl.kernels.specs import CORE_MATRIX_BYTES, GROUP_BYTES

SWIZZLE_128_BYTES = 1 << 30
SHARED_OFFSET_MASK = 0x3FFFF


def descriptor_base(spec: PersistentSpec, address: Int32) -> Int32:
    """The low word of a descriptor for tokens at `address`."""
    if spec.multicasts:
        # In a cluster an address holds the CTA's rank, which would spill into the next field.
        address &= SHARED_OFFSET_MASK
    return (address >> 4) + ((CORE_MATRIX_BYTES >> 4) << 16)


def descriptor_offset(chunk_offset: int, step: int, gathered: bool) -> int:
    """What to add to the base for one K step of the chunk at `chunk_offset` bytes."""
    return (chunk_offset + step * (2 * STEP_K if gathered else 2 * CORE_MATRIX_BYTES)) >> 4


def _with_descriptor(operand: int, gathered: bool, instruction: str) -> str:
    high_word = (GROUP_BYTES >> 4) | (SWIZZLE_128_BYTES if gathered else 0)
    return (
        f"{{ .reg .b64 tokens; mov.b64 tokens, {{${operand}, {high_word}}};\n"
        f"wgmma.mma_async.sync.aligned.{instruction}; }}"
    )


def multiply(
    acc: cute.Tensor,
    unit: int,
    fragment: list[Uint32],
    descriptor: Int32,
    width: int,
    dtype: str,
    *,
    gathered: bool,
) -> None:
    """Starts `acc[:, unit] += fragment @ tokens` for the first `width` tokens.

    Gathered tokens are K-major and swizzled. FC1's output is token-major and not swizzled, which
    is the order in which FC1's threads hold it.
    """
    count, kind = width // 2, ptx.PTX_TYPES[dtype]
    instruction = (
        f"m64n{width}k{STEP_K}.f32.{kind}.{kind} {ptx.operands(0, count)}, "
        f"{ptx.operands(2 * count, 4)}, tokens, 1, 1, 1, {int(not gathered)}"
    )
    text = _with_descriptor(2 * count + 4, gathered, instruction)
    before = [acc[index, unit] for index in range(count)]
    after = ptx.asm(text, [*before, *fragment, descriptor], [Float32] * count, tied=count)
    for index, value in enumerate(after):
        acc[index, unit] = value


def multiply_e4m3(
    acc: list[Float32], keep: Boolean, fragment: list[Uint32], descriptor: Int32, *, gathered: bool
) -> list[Float32]:
    """Starts `fragment @ tokens`, plus the sums if it is to `keep` them. Tokens are K-major."""
    count = len(acc)
    instruction = (
        f"m64n{2 * count}k{2 * STEP_K}.f32.e4m3.e4m3 {ptx.operands(0, count)}, "
        f"{ptx.operands(2 * count, 4)}, tokens, ${2 * count + 5}, 1, 1"
    )
    text = _with_descriptor(2 * count + 4, gathered, instruction)
    return ptx.asm(text, [*acc, *fragment, descriptor, keep], [Float32] * count, tied=count)


def finished(acc: list[Float32]) -> list[Float32]:
    """Waits for every wgmma. The sums are operands, so that no read of them moves above it."""
    return ptx.asm("wgmma.wait_group.sync.aligned 0;", acc, [Float32] * len(acc), tied=len(acc))


def wait_for_acc(acc: cute.Tensor, width: int, units: int) -> None:
    """Does what `finished` does, to a tensor in place."""
    places = [(index, unit) for unit in range(units) for index in range(width // 2)]
    for place, value in zip(places, finished([acc[place] for place in places]), strict=True):
        acc[place] = value
