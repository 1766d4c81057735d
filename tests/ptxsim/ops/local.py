"""Local memory, which holds a thread's own arrays and so has no races."""

import numpy as np

from tests.ptxsim.decoder import Action, Decoder, Pointer, form, vector
from tests.ptxsim.faults import Kind, require
from tests.ptxsim.formats import size_of
from tests.ptxsim.ops.access import SCALAR, VECTOR, fill_registers, register_bytes
from tests.ptxsim.warp import Warp


def _places(warp: Warp, pointer: Pointer, width: int) -> tuple[np.ndarray, np.ndarray]:
    offsets = warp.addresses(pointer)
    inside = offsets.min() >= 0 and offsets.max() + width <= warp.local_data.shape[1]
    require(inside, Kind.OUT_OF_BOUNDS, f"{width} bytes at {offsets} of local memory")
    require(not (offsets % width).any(), Kind.MISALIGNED, f"{width} bytes of local memory")
    return warp.lanes.ids[:, None], offsets[:, None] + np.arange(width)


@form(rf"ld\.local{VECTOR}\.{SCALAR}")
def load(decoder: Decoder, kind: str) -> Action:
    results, address = decoder.operands(2)
    targets, pointer = [decoder.target(r) for r in vector(results)], decoder.pointer(address)

    def run(warp: Warp) -> None:
        places = _places(warp, pointer, len(targets) * size_of(kind))
        fill_registers(warp, targets, kind, (warp.local_data[places], warp.local_garbage[places]))

    return run


@form(rf"st\.local{VECTOR}\.{SCALAR}")
def store(decoder: Decoder, kind: str) -> Action:
    address, operands = decoder.operands(2)
    pointer, sources = decoder.pointer(address), [decoder.source(o, kind) for o in vector(operands)]

    def run(warp: Warp) -> None:
        data, garbage = register_bytes(warp, sources, size_of(kind))
        places = _places(warp, pointer, data.shape[1])
        warp.local_data[places] = data
        warp.local_garbage[places] = False if garbage is None else garbage

    return run
