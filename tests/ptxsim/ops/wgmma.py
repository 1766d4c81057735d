"""Hopper's warpgroup MMAs, in which each warp computes its own 16 rows."""

import numpy as np

from tests.ptxsim.clocks import Proxy
from tests.ptxsim.decoder import Action, Decoder, form, vector
from tests.ptxsim.faults import Kind, require
from tests.ptxsim.formats import UNSIGNED, size_of, to_float
from tests.ptxsim.lanes import ALL
from tests.ptxsim.memory import PIECE
from tests.ptxsim.ops.layouts import WGMMA_BITS, MatrixDescriptor, k_major, mn_major
from tests.ptxsim.ops.mma import ROWS, a_operand, accumulate, sum_places
from tests.ptxsim.warp import Warp

ROW_BYTES = 32
"""Of each operand, along K."""
_LANE_ZERO = np.array([0])


def _b_matrix(elements: np.ndarray, depth: int, transposed: int) -> np.ndarray:
    return elements.reshape(depth, -1) if transposed else elements.reshape(-1, depth).T


@form(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(f16|bf16)\.\2")
@form(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k32\.f32\.(e4m3)\.e4m3")
def multiply(decoder: Decoder, columns: str, kind: str) -> Action:
    """Sums are in float32. The FP8 tensor cores keep fewer bits, which only a GPU shows."""
    decoder.whole_warp()
    width, element, depth = int(columns), UNSIGNED[size_of(kind)], ROW_BYTES // size_of(kind)
    # Only 16-bit operands can be transposed.
    sums, a, b, keep, *literals = decoder.operands(5 + size_of(kind))
    scale_a, scale_b, transposed = [*map(decoder.literal, literals), 0][:3]
    targets = [decoder.target(name) for name in vector(sums)]
    fragment = [decoder.source(name, "b32") for name in vector(a)]
    descriptor, keeps_sums = decoder.source(b, "b64"), decoder.source(keep, "pred")
    legal = width in range(8, 257, 8) and (len(targets), len(fragment)) == (width // 2, 4)
    legal &= abs(scale_a) == abs(scale_b) == 1 and transposed in (0, 1)
    require(legal, Kind.ILLEGAL, "this shape or these operands")

    def run(warp: Warp) -> None:
        require(warp.live == ALL, Kind.ILLEGAL, "some lanes have exited")
        require(not warp.needs_wgmma_fence, Kind.RACE, "a batch starts with no wgmma.fence")
        matrix = MatrixDescriptor.decode(warp.uniform(descriptor, "a descriptor"), WGMMA_BITS)
        warp.machine.forms.add(f"wgmma B: swizzle {matrix.swizzle}, transposed {transposed}")
        offsets = mn_major(matrix, depth, width // 8) if transposed else k_major(matrix, width, 2)
        access = warp.async_access("wgmma", Proxy.ASYNC, in_order=True)
        b_bytes, b_garbage = warp.cta.shared.read(offsets, PIECE, access)
        b_values = _b_matrix(to_float(b_bytes.view(element), kind), depth, transposed)
        if b_garbage is not None:
            b_garbage = _b_matrix(b_garbage.view(element), depth, transposed)
        addends = targets if warp.uniform(keeps_sums, "whether to accumulate") else []
        b_operand = b_values * (scale_a * scale_b), b_garbage
        accumulate(warp, targets, addends, a_operand(warp, fragment, kind), b_operand)
        warp.in_flight |= dict.fromkeys(targets, ("wgmma", access.time))

    return run


@form(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k32\.s32\.u8\.u8")
def multiply_bytes(decoder: Decoder, columns: str) -> Action:
    """Both operands are in shared memory, and the sums are exact."""
    decoder.whole_warp()
    width, (sums, *operands, keep) = int(columns), decoder.operands(4)
    targets = [decoder.target(name) for name in vector(sums)]
    descriptors = [decoder.source(operand, "b64") for operand in operands]
    keeps_sums = decoder.source(keep, "pred")
    legal = width in (8, 24, *range(16, 257, 16)) and len(targets) == width // 2
    require(legal, Kind.ILLEGAL, "this shape or these operands")

    def run(warp: Warp) -> None:
        require(warp.live == ALL, Kind.ILLEGAL, "some lanes have exited")
        require(not warp.needs_wgmma_fence, Kind.RACE, "a batch starts with no wgmma.fence")
        require(not warp.uniform(keeps_sums, "a flag"), Kind.UNSUPPORTED, "adding to integer sums")
        a, b = (
            MatrixDescriptor.decode(warp.uniform(register, "a descriptor"), WGMMA_BITS)
            for register in descriptors
        )
        access, factors = warp.async_access("wgmma", Proxy.ASYNC, in_order=True), []
        own_rows = k_major(a, 4 * ROWS, 2).reshape(4, -1)[warp.index % 4]
        for matrix, offsets in (a, own_rows), (b, k_major(b, width, 2)):
            warp.machine.forms.add(f"wgmma: {matrix.mode}")
            data, garbage = warp.cta.shared.read(offsets, PIECE, access)
            require(garbage is None, Kind.UNINITIALISED, "an integer operand holds garbage")
            factors.append(data.reshape(-1, ROW_BYTES).astype(np.uint32))
        total = (factors[0] @ factors[1].T).take(sum_places(width))
        for target, value in zip(targets, total, strict=True):
            warp.values[target], warp.taints[target] = value, 0
        warp.in_flight |= dict.fromkeys(targets, ("wgmma", access.time))

    return run


@form(r"wgmma\.(fence|commit_group)\.sync\.aligned")
def delimit_batch(decoder: Decoder, name: str) -> Action:
    """A batch's fragments are new register writes, so each batch needs its own fence."""
    decoder.whole_warp()
    decoder.operands(0)

    def run(warp: Warp) -> None:
        warp.needs_wgmma_fence = name != "fence"
        if name == "commit_group":
            warp.stream("wgmma").commit(_LANE_ZERO)

    return run


@form(r"wgmma\.wait_group\.sync\.aligned")
def wait(decoder: Decoder) -> Action:
    decoder.whole_warp()
    pending = decoder.literal(decoder.operands(1)[0])

    def run(warp: Warp) -> None:
        stream = warp.stream("wgmma")
        stream.wait(_LANE_ZERO, pending)
        # One lane may then free a stage for the whole warp, as CUTLASS's pipelines do.
        warp.clocks.synchronise(ALL)
        warp.settle("wgmma", int(stream.awaited[0]))

    return run
