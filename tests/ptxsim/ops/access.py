"""Loads, stores and atomics in the generic proxy."""

import numpy as np

from tests.ptxsim.clocks import NOTHING, SHARED, join
from tests.ptxsim.decoder import Action, Decoder, Pointer, form, vector
from tests.ptxsim.faults import Kind, Leniency, require
from tests.ptxsim.formats import UNSIGNED, from_float, size_of, to_float
from tests.ptxsim.lanes import ALL, WARP, flags_of, taint_of
from tests.ptxsim.memory import PARAMETER_STRIDE, PIECE, POISON, SHARED_WINDOW, Bytes, Region
from tests.ptxsim.ops.integer import dtype_of
from tests.ptxsim.shadow import Access, Use
from tests.ptxsim.warp import Block, Warp

SPACE = r"(?:\.(global|shared|shared::cta|shared::cluster))?"
SCALAR = r"([bsu](?:8|16|32|64)|f32)"
VECTOR = r"(?:\.v[248])?"


def locate(warp: Warp, space: str | None, pointer: Pointer) -> tuple[Region, np.ndarray]:
    """Where the active lanes point. With no space, the address is generic."""
    addresses = warp.addresses(pointer)
    if space == "global" or (space is None and addresses[0] < SHARED_WINDOW):
        return warp.machine.memory.locate(addresses)
    return warp.cta.locate(addresses, remote=space in (None, "shared::cluster"))


def register_bytes(warp: Warp, sources: list[int], size: int) -> Bytes:
    """The low `size` bytes of each source, side by side, with a row per active lane."""
    data = np.empty((WARP, len(sources)), UNSIGNED[size])
    for index, source in enumerate(sources):
        data[:, index] = warp.values[source]
    ids, garbage = warp.lanes.ids, None
    if any(warp.taints[source] & warp.lanes.taint for source in sources):
        garbage = np.hstack([flags_of(warp.taints[source], size) for source in sources])[ids]
    return data.view(np.uint8)[ids], garbage


def fill_registers(warp: Warp, targets: list[int], kind: str, values: Bytes) -> None:
    """The reverse of `register_bytes`. A wider register is extended."""
    (data, garbage), size = values, size_of(kind)
    if warp.lanes.mask != ALL:
        data = _in_all_lanes(warp, data)
        garbage = None if garbage is None else _in_all_lanes(warp, garbage)
    columns = data.view(dtype_of(kind)).T
    for index, target in enumerate(targets):
        value = columns[index].astype(warp.values[target].dtype)
        taint = 0 if garbage is None else taint_of(garbage[:, index * size : (index + 1) * size])
        warp.write(target, value, taint)


def _in_all_lanes(warp: Warp, rows: np.ndarray) -> np.ndarray:
    spread = np.zeros((WARP, rows.shape[1]), rows.dtype)
    spread[warp.lanes.ids] = rows
    return spread


def _width(registers: list[int], kind: str) -> int:
    width = len(registers) * size_of(kind)
    require(width <= PIECE, Kind.UNSUPPORTED, f"an access of {width} bytes")
    return width


@form(rf"ld\.param{VECTOR}\.{SCALAR}")
def load_parameter(decoder: Decoder, kind: str) -> Action:
    results, address = decoder.operands(2)
    targets, pointer = [decoder.target(r) for r in vector(results)], decoder.pointer(address)
    width = _width(targets, kind)

    def run(warp: Warp) -> None:
        index, offset = divmod(warp.address(pointer), PARAMETER_STRIDE)
        parameters, rows = warp.cta.grid.program.module.parameters, len(warp.lanes.ids)
        inside = index < len(parameters) and offset + width <= parameters[index].size
        require(inside, Kind.OUT_OF_BOUNDS, "beyond the end of a parameter")
        given = warp.cta.grid.arguments[index][offset : offset + width]
        data = np.frombuffer(given.ljust(width, bytes([POISON])) * rows, np.uint8)
        garbage = np.tile(np.arange(width) >= len(given), (rows, 1)) if len(given) < width else None
        fill_registers(warp, targets, kind, (data.reshape(rows, width), garbage))

    return run


@form(rf"ld{SPACE}(?:\.(?:ca|cg|cs|nc))?{VECTOR}\.{SCALAR}")
def load(decoder: Decoder, space: str | None, kind: str) -> Action:
    results, address = decoder.operands(2)
    targets, pointer = [decoder.target(r) for r in vector(results)], decoder.pointer(address)
    width = _width(targets, kind)

    def run(warp: Warp) -> None:
        region, offsets = locate(warp, space, pointer)
        fill_registers(warp, targets, kind, region.read(offsets, width, warp.access()))

    return run


@form(rf"ld\.(acquire|relaxed)\.(?:gpu|sys)\.global\.{SCALAR}")
def poll(decoder: Decoder, order: str, kind: str) -> Action:
    result, address = decoder.operands(2)
    target, pointer = decoder.target(vector(result)[0]), decoder.pointer(address)

    def run(warp: Warp) -> Block | None:
        region, offsets = locate(warp, "global", pointer)
        if warp.is_spinning((region, region.writes, offsets.tobytes())):
            return Block(region.waiters)
        values = region.read(offsets, size_of(kind), warp.access(), Use.POLL)
        fill_registers(warp, [target], kind, values)
        for offset in set(offsets.tolist()) if order == "acquire" else ():
            readers = sum(1 << lane for lane in warp.lanes.ids[offsets == offset].tolist())
            warp.clocks.acquire(readers, region.released.get(offset, NOTHING))
        return None

    return run


@form(rf"st{SPACE}(?:\.(?:wb|cg|cs))?{VECTOR}\.{SCALAR}")
def store(decoder: Decoder, space: str | None, kind: str) -> Action:
    address, operands = decoder.operands(2)
    pointer, sources = decoder.pointer(address), [decoder.source(o, kind) for o in vector(operands)]
    _width(sources, kind)

    def run(warp: Warp) -> None:
        region, offsets = locate(warp, space, pointer)
        region.write(offsets, register_bytes(warp, sources, size_of(kind)), warp.access())
        warp.machine.wake(region.waiters)

    return run


def add_atomically(
    region: Region, offsets: np.ndarray, addends: Bytes, kind: str, access: Access
) -> Bytes:
    """Adds elements of type `kind`, or sets bits, at distinct offsets. Returns the old ones."""
    size = size_of(kind)
    old, old_garbage = region.read(offsets, addends[0].shape[1], access, Use.POLL)
    before, addend = old.view(UNSIGNED[size]), addends[0].view(UNSIGNED[size])
    if kind == "b32":
        total = before | addend
    elif kind[0] in "su":
        total = before + addend
    else:
        total = from_float(to_float(before, kind).astype(np.float64) + to_float(addend, kind), kind)
    marks = [flags for flags in (old_garbage, addends[1]) if flags is not None]
    garbage = None
    if marks:
        spoiled = np.any(marks, axis=0).reshape(len(offsets), -1, size).any(axis=2)
        garbage = spoiled.repeat(size, axis=1)
    region.write(offsets, (total.view(np.uint8), garbage), access, Use.ATOMIC)
    return old, old_garbage


@form(
    r"(atom|red)(?:\.(relaxed|acquire|release|acq_rel))?(?:\.(?:gpu|sys))?"
    rf"{SPACE}\.add(?:\.noftz)?{VECTOR}\.([su]32|u64|f32|f16|bf16)(x2)?"
)
@form(rf"(red)(?:\.(relaxed))?{SPACE}\.or\.(b32)()")
def atomic_add(decoder: Decoder, name: str, *modifiers: str | None) -> Action:
    order, space, element, pair = modifiers
    kind = element + (pair or "")
    *result, address, operands = decoder.operands(3 if name == "atom" else 2)
    targets = [decoder.target(r) for r in vector(result[0])] if result else []
    pointer, sources = decoder.pointer(address), [decoder.source(o, kind) for o in vector(operands)]
    _width(sources, kind)

    def add_at_once(warp: Warp) -> None:
        region, offsets = locate(warp, space, pointer)
        addends = register_bytes(warp, sources, size_of(kind))
        old = add_atomically(region, offsets, addends, element, warp.access())
        fill_registers(warp, targets, f"b{8 * size_of(kind)}", old)
        if order not in (None, "relaxed"):
            offset, mask = int(offsets[0]), warp.lanes.mask
            released = region.released.get(offset, NOTHING)
            if order != "release":
                warp.clocks.acquire(mask, released)
            if order != "acquire":
                region.released[offset] = join(released, warp.clocks.release(mask))
        warp.machine.wake(region.waiters)

    def run(warp: Warp) -> None:
        addresses = warp.addresses(pointer).tolist()
        if order in (None, "relaxed") and len(set(addresses)) == len(addresses):
            add_at_once(warp)
        else:
            for _ in warp.each_lane(shuffled=True):
                add_at_once(warp)

    return run


@form(r"stmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared(?:::cta)?\.b16")
def store_matrices(decoder: Decoder, count: str, transposed: str | None) -> Action:
    decoder.whole_warp()
    address, operands = decoder.operands(2)
    pointer, sources = (
        decoder.pointer(address),
        [decoder.source(o, "b32") for o in vector(operands)],
    )
    require(len(sources) == int(count), Kind.ILLEGAL, "the wrong number of registers")

    def as_rows(by_lane: np.ndarray) -> np.ndarray:
        # The axes are row, column pair, matrix, column in the pair, and byte.
        cells = by_lane.reshape(8, 4, len(sources), 2, 2)
        return cells.transpose((2, 1, 3, 0, 4) if transposed else (2, 0, 1, 3, 4)).reshape(
            -1, PIECE
        )

    def run(warp: Warp) -> None:
        data, garbage = register_bytes(warp, sources, 4)
        # A row counts as written by the lane that gives its address.
        with warp.only((1 << 8 * len(sources)) - 1):
            region, offsets = locate(warp, "shared", pointer)
            rows = as_rows(data), None if garbage is None else as_rows(garbage)
            region.write(offsets, rows, warp.access())

    return run


@form(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared(?:::cta)?\.b16")
def load_matrices(decoder: Decoder, count: str, transposed: str | None) -> Action:
    decoder.whole_warp()
    results, address = decoder.operands(2)
    targets, pointer = [decoder.target(r) for r in vector(results)], decoder.pointer(address)
    require(len(targets) == int(count), Kind.ILLEGAL, "the wrong number of registers")

    def by_lane(rows: np.ndarray | None) -> np.ndarray | None:
        if rows is None:
            return None
        # The axes are matrix, row, column and byte. A lane gets two neighbours in a row.
        cells = rows.reshape(-1, 8, 8, 2)
        cells = cells.transpose(0, 2, 1, 3) if transposed else cells
        return np.ascontiguousarray(cells.reshape(-1, WARP, 4).transpose(1, 0, 2)).reshape(WARP, -1)

    def run(warp: Warp) -> None:
        # A row counts as read by the lane that gives its address.
        with warp.only((1 << 8 * len(targets)) - 1):
            region, offsets = locate(warp, "shared", pointer)
            rows = region.read(offsets, PIECE, warp.access())
        fill_registers(warp, targets, "b32", tuple(map(by_lane, rows)))
        if warp.allows(Leniency.LDMATRIX_ENDS_READS):
            warp.clocks.synchronise(ALL)
            warp.clocks.fence_proxy(ALL, [SHARED])

    return run


@form(r"createpolicy\.fractional\.L2::evict_(?:first|normal|last)\.b64")
def create_policy(decoder: Decoder) -> Action:
    """Cache policies change no result."""
    target = decoder.target(decoder.operands(1, 2)[0])
    return lambda warp: warp.write(target, np.zeros(WARP, np.uint64))
