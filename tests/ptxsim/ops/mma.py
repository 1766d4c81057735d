"""The MMAs of one warp, whose operands are all in registers."""

from functools import cache

import numpy as np

from tests.ptxsim.decoder import Action, Decoder, form, vector
from tests.ptxsim.faults import Kind, require
from tests.ptxsim.formats import UNSIGNED, size_of, to_float
from tests.ptxsim.lanes import ALL, LANE_IDS, PLANES, WARP, mask_of
from tests.ptxsim.ops.access import register_bytes
from tests.ptxsim.warp import Warp

ROWS = 16
SCALE_BLOCK = 16
Matrix = tuple[np.ndarray, np.ndarray | None]
"""The values, and which of them are garbage, if any is."""


@cache
def sum_places(width: int) -> np.ndarray:
    """For each accumulator register and lane, the index into a row-major result."""
    register = np.arange(width // 2)[:, None]
    row = LANE_IDS // 4 + 8 * (register // 2 % 2)
    return row * width + 8 * (register // 4) + 2 * (LANE_IDS % 4) + register % 2


def _a_matrix(by_lane: np.ndarray) -> np.ndarray:
    # The axes are row, lane of the quad, column half, row half, and column in the register.
    return by_lane.reshape(8, 4, 2, 2, -1).transpose(3, 0, 2, 1, 4).reshape(ROWS, -1)


def _b_matrix(by_lane: np.ndarray) -> np.ndarray:
    # The axes are column, lane of the quad, row half, and row in the register.
    return by_lane.reshape(8, 4, 2, -1).transpose(2, 1, 3, 0).reshape(-1, 8)


def _elements(warp: Warp, registers: list[int], kind: str) -> Matrix:
    """Each lane's elements, from the lowest bits of its first register on."""
    data, garbage = register_bytes(warp, registers, 4)
    if kind == "e2m1":
        codes = np.stack([data & 15, data >> 4], -1).reshape(WARP, -1)
        return to_float(codes, kind), None if garbage is None else garbage.repeat(2, axis=1)
    element = UNSIGNED[size_of(kind)]
    values = to_float(data.view(element), kind)
    return values, None if garbage is None else garbage.view(element) != 0


def a_operand(warp: Warp, registers: list[int], kind: str) -> Matrix:
    values, garbage = _elements(warp, registers, kind)
    return _a_matrix(values), None if garbage is None else _a_matrix(garbage)


def _b_operand(warp: Warp, registers: list[int], kind: str) -> Matrix:
    values, garbage = _elements(warp, registers, kind)
    return _b_matrix(values), None if garbage is None else _b_matrix(garbage)


def accumulate(warp: Warp, targets: list[int], addends: list[int], a: Matrix, b: Matrix) -> None:
    """There may be no addends. Garbage spoils its row of A's, or its column of B's."""
    (a_values, a_garbage), (b_values, b_garbage), width = a, b, 2 * len(targets)
    places = sum_places(width)
    # einsum, because a BLAS would start threads for this tiny product.
    total = np.einsum("mk,kn->mn", a_values, b_values).take(places)

    taints = [0] * len(targets)
    if addends:
        total += np.array([warp.values[addend] for addend in addends]).view(np.float32)
        taints = [warp.taints[addend] for addend in addends]
    if a_garbage is not None or b_garbage is not None:
        spoiled = np.zeros((ROWS, width), bool)
        if a_garbage is not None:
            spoiled |= a_garbage.any(axis=1)[:, None]
        if b_garbage is not None:
            spoiled |= b_garbage.any(axis=0)
        by_register = zip(taints, spoiled.take(places), strict=True)
        taints = [taint | mask_of(lanes) * PLANES[4] for taint, lanes in by_register]
    for target, value, taint in zip(targets, total.view(np.uint32), taints, strict=True):
        warp.values[target], warp.taints[target] = value, taint


def _fragments(decoder: Decoder, count: int) -> list[list[int]]:
    """The registers of D, A, B and C, among `count` operands."""
    decoder.whole_warp()
    results, *operands = decoder.operands(count)[:4]
    fragments = [[decoder.target(name) for name in vector(results)]]
    fragments += [[decoder.source(name, "b32") for name in vector(each)] for each in operands]
    require([*map(len, fragments)] == [4, 4, 2, 4], Kind.ILLEGAL, "these operands")
    return fragments


def _multiply(warp: Warp, targets: list[int], addends: list[int], a: Matrix, b: Matrix) -> None:
    require(warp.live == ALL, Kind.ILLEGAL, "some lanes have exited")
    accumulate(warp, targets, addends, a, b)


@form(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(f16|bf16)\.\1\.f32")
@form(r"mma\.sync\.aligned\.m16n8k32\.row\.col\.f32\.(e4m3)\.e4m3\.f32")
def multiply(decoder: Decoder, kind: str) -> Action:
    d, a, b, c = _fragments(decoder, 4)
    return lambda warp: _multiply(warp, d, c, a_operand(warp, a, kind), _b_operand(warp, b, kind))


def _scaled(warp: Warp, rows: Matrix, register: int, lanes: np.ndarray) -> Matrix:
    """Multiplies each row's four blocks by the bytes of a register in that row's lane."""
    (values, garbage), (data, bad_scales) = rows, register_bytes(warp, [register], 4)
    # The type has no sign, and the manual does not say what a set top bit means.
    scales = np.where(data < 0x80, to_float(data, "e4m3"), np.float32("nan"))
    if bad_scales is not None:
        spoiled = bad_scales[lanes].repeat(SCALE_BLOCK, axis=1)
        garbage = spoiled if garbage is None else garbage | spoiled
    return values * scales[lanes].repeat(SCALE_BLOCK, axis=1), garbage


def _transposed(matrix: Matrix) -> Matrix:
    return matrix[0].T, None if matrix[1] is None else matrix[1].T


@form(
    r"mma\.sync\.aligned\.kind::mxf4nvf4\.block_scale\.scale_vec::4X"
    r"\.m16n8k64\.row\.col\.f32\.e2m1\.e2m1\.f32\.ue4m3"
)
def multiply_block_scaled(decoder: Decoder) -> Action:
    """Only the selectors {0, 0} are calibrated, so no others are taken.

    With them, the first lane of each quad gives the scales of A's upper row and of B's column, and
    the second gives those of A's lower row.
    """
    d, a, b, c = _fragments(decoder, 8)
    scales, selectors = decoder.operands(8)[4::2], decoder.operands(8)[5::2]
    a_scales, b_scales = (decoder.source(vector(name)[0], "b32") for name in scales)
    chosen = [decoder.source(name, "b16") for pair in selectors for name in vector(pair)]
    quads = np.arange(0, WARP, 4)

    def run(warp: Warp) -> None:
        is_plain = not any(warp.uniform(each, "a scale selector") for each in chosen)
        require(is_plain, Kind.UNSUPPORTED, "scale selectors other than zero")
        rows = _scaled(warp, a_operand(warp, a, "e2m1"), a_scales, np.r_[quads, quads + 1])
        columns = _scaled(warp, _transposed(_b_operand(warp, b, "e2m1")), b_scales, quads)
        _multiply(warp, d, c, rows, _transposed(columns))

    return run
