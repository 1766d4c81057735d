"""Blackwell's tensor memory instructions and its block-scaled NVFP4 MMA.

A thread's copies and MMAs take effect at once, but as an agent of their own. They follow each
other, except for MMAs into overlapping accumulators. Only a commit, which arrives late, makes them
known to anyone else.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from tests.ptxsim.barriers import Meeting
from tests.ptxsim.clocks import Proxy, join
from tests.ptxsim.decoder import Action, Decoder, form, vector
from tests.ptxsim.faults import KernelError, Kind, Leniency, require
from tests.ptxsim.formats import E2M1, E4M3
from tests.ptxsim.grid import Cta
from tests.ptxsim.lanes import ALL, WARP
from tests.ptxsim.memory import PIECE
from tests.ptxsim.ops.access import fill_registers, locate
from tests.ptxsim.ops.layouts import TCGEN05_BITS, MatrixDescriptor, k_major
from tests.ptxsim.ops.mbarrier import find_mbarrier
from tests.ptxsim.shadow import Access, Use
from tests.ptxsim.tensor_memory import LANES, WORD
from tests.ptxsim.warp import Block, Warp

GROUP = r"\.cta_group::([12])"
DEPTH, BLOCK = 64, 16
QUARTERS = LANES // WARP
_CODE_PAIRS = np.stack([E2M1[np.arange(256) % 16], E2M1[np.arange(256) // 16]], axis=1)
# Of an instruction descriptor: negation, N and M may vary; both operands must be e2m1.
_VARIABLE_BITS, _E2M1_OPERANDS = 3 << 13 | 63 << 17 | 3 << 27, 1 << 7 | 1 << 10


class Factor(NamedTuple):
    """An operand's rows of 64 values or of 4 scales, and which of the rows hold garbage."""

    values: np.ndarray
    spoiled: np.ndarray


def _ctas(warp: Warp, group: str) -> list[Cta]:
    grid = warp.cta.grid
    grid.cta_group = grid.cta_group or group
    require(grid.cta_group == group, Kind.ILLEGAL, "a kernel mixes .cta_group::1 and ::2")
    if group == "2":
        require(len(warp.cta.cluster.ctas) % 2 == 0, Kind.ILLEGAL, "the cluster is not whole pairs")
    return warp.cta.pair() if group == "2" else [warp.cta]


def _descriptor(warp: Warp, register: int, use: str) -> MatrixDescriptor:
    matrix = MatrixDescriptor.decode(warp.uniform(register, "a descriptor"), TCGEN05_BITS)
    warp.machine.forms.add(f"{use}: {matrix.mode}")
    # With a base offset of zero, each group of 8 rows must start where the swizzle's pattern does.
    period = 8 * matrix.swizzle or PIECE
    in_step = matrix.start % period < 128 and matrix.stride % period == 0
    require(in_step, Kind.MISALIGNED, f"a matrix at {matrix.start:#x} with {matrix.mode}")
    return matrix


def _issue(warp: Warp) -> Access:
    sees = Proxy.CP_ASYNC if warp.allows(Leniency.UNFENCED_GATHER) else Proxy.ASYNC
    return warp.async_access("tcgen05 operation", sees, in_order=True)


def _in_tensor_memory(warp: Warp, access: Access) -> Access:
    """There an operation follows only what was known at the last fence, and the warp's loads."""
    if warp.allows(Leniency.NO_TENSOR_FENCES):
        return access
    return access._replace(
        views=[(None, join(warp.tensor_view.known(warp.lanes.mask), warp.loads_done))]
    )


def _await_peer(warp: Warp, group: str) -> Block | None:
    """A pair manages tensor memory together. Either warp may block, which orders no access."""
    if len(ctas := _ctas(warp, group) if "pair" not in warp.rendezvous else []) == 2:
        meetings, first = warp.cta.cluster.pair_meetings, ctas[0].rank
        meeting = warp.rendezvous["pair"] = meetings.setdefault(first, Meeting(2))
        meeting.arrived.add(warp.cta)
        if meeting.has_everyone([]):
            meetings.pop(first).over = True
            warp.machine.wake(meeting.waiters)
    if "pair" in warp.rendezvous and not warp.rendezvous["pair"].over:
        return Block(warp.rendezvous["pair"].waiters)
    warp.rendezvous.pop("pair", None)
    return None


@form(rf"tcgen05\.alloc{GROUP}\.sync\.aligned\.shared::cta\.b32")
def allocate(decoder: Decoder, group: str) -> Action:
    decoder.whole_warp()
    address, operand = decoder.operands(2)
    pointer, count = decoder.pointer(address), decoder.source(operand, "u32")

    def run(warp: Warp) -> Block | None:
        if blocked := _await_peer(warp, group):
            return blocked
        first = warp.cta.tensor_memory.allocate(warp.uniform(count, "a column count"))
        with warp.only(1):
            region, offsets = locate(warp, "shared", pointer)
            word = np.array([[first]], np.uint32).view(np.uint8)
            region.write(offsets, (word, None), warp.access())
        warp.clocks.synchronise(ALL)
        return None

    return run


@form(rf"tcgen05\.dealloc{GROUP}\.sync\.aligned\.b32")
def deallocate(decoder: Decoder, group: str) -> Action:
    decoder.whole_warp()
    address, count = (decoder.source(operand, "u32") for operand in decoder.operands(2))

    def run(warp: Warp) -> Block | None:
        access = warp.async_access("tcgen05.dealloc", Proxy.GENERIC, in_order=True)
        columns = warp.uniform(address, "an address"), warp.uniform(count, "a column count")
        if "pair" not in warp.rendezvous:
            for cta in _ctas(warp, group):
                cta.tensor_memory.check_unused(*columns, access)
        if blocked := _await_peer(warp, group):
            return blocked
        warp.cta.tensor_memory.free(*columns, access)
        warp.settle("tcgen05.dealloc", access.time)
        return None

    return run


@form(rf"tcgen05\.relinquish_alloc_permit{GROUP}\.sync\.aligned")
def relinquish(decoder: Decoder, group: str) -> Action:
    decoder.whole_warp()
    decoder.operands(0)

    def run(warp: Warp) -> Block | None:
        warp.cta.tensor_memory.may_allocate = False
        return _await_peer(warp, group)

    return run


@form(r"tcgen05\.fence::before_thread_sync")
def fence_before(decoder: Decoder) -> Action:
    """Lets the lanes' next arrival hand over the loads that they have waited for."""
    decoder.operands(0)
    return lambda warp: warp.clocks.acquire(warp.lanes.mask, warp.loads_done)


@form(r"tcgen05\.fence::after_thread_sync")
def fence_after(decoder: Decoder) -> Action:
    decoder.operands(0)
    return lambda warp: warp.tensor_view.replace(
        warp.lanes.mask, warp.clocks.known(warp.lanes.mask)
    )


def _as_fragment(cells: np.ndarray | None) -> np.ndarray | None:
    """Deals out 16 lanes of 8 columns as `mma.sync` does its sums."""
    # The axes are the half of the lanes, the thread, and the bytes of its two columns.
    return (
        cells if cells is None else cells.reshape(2, -1, 2 * WORD).swapaxes(0, 1).reshape(WARP, -1)
    )


@form(r"tcgen05\.ld\.sync\.aligned\.(32)x32b\.x(1|2|4|8|16|32|64|128)\.b32")
@form(r"tcgen05\.ld\.sync\.aligned\.(16)x256b\.x(1)\.b32")
def load(decoder: Decoder, height: str, repeats: str) -> Action:
    decoder.whole_warp()
    results, address = decoder.operands(2)
    targets, pointer = [decoder.target(r) for r in vector(results)], decoder.pointer(address)
    lanes = int(height)
    columns = int(repeats) * (1 if lanes == WARP else 8)
    require(len(targets) * WARP == lanes * columns, Kind.ILLEGAL, "the wrong number of registers")

    def run(warp: Warp) -> None:
        first = warp.address(pointer)
        if (first >> 16) - warp.index % QUARTERS * WARP not in range(0, WARP, lanes):
            raise KernelError(Kind.OUT_OF_BOUNDS, f"lane {first >> 16} is not this warp's first")
        access = warp.async_access("tcgen05.ld", Proxy.GENERIC, in_order=True)
        read = partial(warp.cta.tensor_memory.read, first, lanes, columns)
        access, use = _in_tensor_memory(warp, access), Use.READ
        if warp.allows(Leniency.LOAD_BY_USE):
            # Only its start, as the warp's own read, has to come before a deallocation.
            read(access._replace(agents=warp.clocks.first_thread, time=warp.clocks.time - 1))
            use = Use.LATE_READ
        values = read(access, use)
        if lanes < WARP:
            values = tuple(map(_as_fragment, values))
        fill_registers(warp, targets, "b32", values)
        warp.in_flight |= dict.fromkeys(targets, ("tcgen05.ld", access.time))

    return run


@form(r"tcgen05\.wait::ld\.sync\.aligned")
def wait_for_loads(decoder: Decoder) -> Action:
    decoder.whole_warp()
    decoder.operands(0)

    def run(warp: Warp) -> None:
        warp.loads_done = warp.complete("tcgen05.ld", warp.stream("tcgen05.ld").time)
        if warp.allows(Leniency.NO_TENSOR_FENCES):
            warp.clocks.acquire(ALL, warp.loads_done)

    return run


@form(rf"tcgen05\.cp{GROUP}\.32x128b\.warpx4")
def copy_scales(decoder: Decoder, group: str) -> Action:
    address, operand = decoder.operands(2)
    pointer, descriptor = decoder.pointer(address), decoder.source(operand, "b64")

    def run(warp: Warp) -> None:
        for _ in warp.each_lane():
            offsets = np.tile(
                k_major(_descriptor(warp, descriptor, "tcgen05.cp"), WARP, 1), QUARTERS
            )
            access = _issue(warp)
            for cta in _ctas(warp, group):
                values = cta.shared.read(offsets, PIECE, access)
                cta.tensor_memory.write(
                    warp.address(pointer), values, _in_tensor_memory(warp, access)
                )

    return run


@form(
    rf"tcgen05\.commit{GROUP}\.mbarrier::arrive::one(?:\.shared::cluster)?"
    r"(\.multicast::cluster)?\.b64"
)
def commit(decoder: Decoder, group: str, multicast: str | None) -> Action:
    address, *rest = decoder.operands(2 if multicast else 1)
    pointer, receivers = decoder.pointer(address), [decoder.source(o, "u16") for o in rest]

    def run(warp: Warp) -> None:
        _ctas(warp, group)
        stream = warp.stream("tcgen05 operation")
        for _ in warp.each_lane():
            place = warp.address(pointer)
            clock = stream.so_far(warp.clocks.release(warp.lanes.mask), warp.lanes.ids)
            if multicast:
                ctas = warp.cta.cluster.members(warp.uniform(receivers[0], "a mask"))
                barriers = [cta.mbarrier(place) for cta in ctas]
            else:
                barriers = [find_mbarrier(warp, place, remote=True)]
            for barrier in barriers:
                barrier.check_visible(warp)
                warp.machine.later(warp, partial(barrier.update, warp.cta, clock, 1), stream)

    return run


def _shape(bits: int, ctas: int) -> tuple[int, int]:
    """N and the sign of the product."""
    if unknown := bits & ~_VARIABLE_BITS ^ _E2M1_OPERANDS:
        raise KernelError(Kind.UNSUPPORTED, f"bits {unknown:#x} of the MMA descriptor {bits:#x}")
    m, n = (bits >> 27 & 3) * 128, (bits >> 17 & 63) * 8
    legal = m in (128, 128 * ctas) and n in range(8 * ctas, 257, 8 * ctas)
    require(legal, Kind.ILLEGAL, f"a {m} x {n} MMA on {ctas} CTAs")
    require(m == LANES * ctas, Kind.UNSUPPORTED, "an MMA with 64 rows in each CTA")
    return n, -1 if (bits >> 13 ^ bits >> 14) & 1 else 1


def _codes(ctas: list[Cta], matrix: MatrixDescriptor, rows: int, access: Access) -> Factor:
    """`rows` from each CTA in turn."""
    parts = [cta.shared.read(k_major(matrix, rows, 2), PIECE, access) for cta in ctas]
    codes = np.concatenate([data for data, _ in parts])
    marks = [np.zeros(data.shape, bool) if flags is None else flags for data, flags in parts]
    spoiled = np.concatenate(marks).reshape(-1, 2 * PIECE).any(axis=1)
    return Factor(_CODE_PAIRS[codes].reshape(-1, DEPTH), spoiled)


def _scales(cta: Cta, address: int, rows: int, access: Access) -> Factor:
    """Row r's word is in column r // 32 of lane r % 32, in each quarter of the lanes."""
    # FlashInfer's dense kernel notes that this faults on the hardware.
    require(address % 2 == 0, Kind.MISALIGNED, "scales that start in an odd column")
    data, garbage = cta.tensor_memory.read(address, LANES, -(-rows // WARP), access)

    def by_row(cells: np.ndarray) -> np.ndarray:
        copies = cells.reshape(QUARTERS, WARP, -1, WORD).swapaxes(1, 2)
        return copies.reshape(QUARTERS, -1, WORD)[:, :rows]

    copies = by_row(data)
    spoiled = np.zeros(rows, bool) if garbage is None else by_row(garbage).any(axis=(0, 2))
    same = (copies == copies[0])[:, ~spoiled].all()
    require(same, Kind.ILLEGAL, "the four copies of the scales differ")
    # The format has no sign, and the manual leaves open what a set top bit means.
    spoiled |= (copies[0] >= 0x80).any(axis=1)
    return Factor(E4M3[copies[0]], spoiled)


def _scaled(codes: Factor, scales: Factor) -> Factor:
    return Factor(
        codes.values * scales.values.repeat(BLOCK, axis=1), codes.spoiled | scales.spoiled
    )


@form(
    rf"tcgen05\.mma{GROUP}\.kind::mxf4nvf4\.block_scale\.(?:block16|scale_vec::4X)"
    r"(?:\.collector::a::discard)?"
)
def multiply(decoder: Decoder, group: str) -> Action:
    d, a, b, shape, a_scales, b_scales, keep = decoder.operands(7)
    pointers = [decoder.pointer(operand) for operand in (d, a_scales, b_scales)]
    descriptors = [decoder.source(operand, "b64") for operand in (a, b)]
    instruction, keeps_sums = decoder.source(shape, "b32"), decoder.source(keep, "pred")

    def issue(warp: Warp) -> None:
        ctas, access = _ctas(warp, group), _issue(warp)
        width, sign = _shape(warp.uniform(instruction, "a descriptor"), len(ctas))
        warp.machine.forms.add(f"tcgen05.mma: {LANES * len(ctas)} x {width}")
        a_matrix, b_matrix = (_descriptor(warp, r, "tcgen05.mma") for r in descriptors)
        sums_at, a_scales_at, b_scales_at = map(warp.address, pointers)
        b_codes = _codes(ctas, b_matrix, width // len(ctas), access)
        inner = _in_tensor_memory(warp, access)
        for cta in ctas:
            is_pipelined = cta.tensor_memory.continues_sum(sums_at, width)
            summing = inner if is_pipelined else inner._replace(follows=0)
            a_codes = _codes([cta], a_matrix, LANES, access)
            left = _scaled(a_codes, _scales(cta, a_scales_at, LANES, inner))
            right = _scaled(b_codes, _scales(cta, b_scales_at, width, inner))
            total = sign * np.einsum("mk,nk->mn", left.values, right.values)
            garbage = (left.spoiled[:, None] | right.spoiled).repeat(WORD, axis=1)
            if warp.uniform(keeps_sums, "whether to accumulate"):
                sums, marks = cta.tensor_memory.read(sums_at, LANES, width, summing)
                total += sums.view(np.float32)
                garbage |= False if marks is None else marks
            cta.tensor_memory.write(sums_at, (total.view(np.uint8), garbage), summing)

    def run(warp: Warp) -> None:
        for _ in warp.each_lane():
            issue(warp)

    return run
