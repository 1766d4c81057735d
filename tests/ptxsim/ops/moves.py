"""Moves within a lane and between lanes, and changes of width and address space."""

import numpy as np

from tests.ptxsim.decoder import Action, Decoder, form
from tests.ptxsim.faults import Kind, require
from tests.ptxsim.formats import UNSIGNED, size_of
from tests.ptxsim.lanes import ALL, LANE_IDS, PLANES, WARP, flags_of, lanes_of, mask_of, taint_of
from tests.ptxsim.memory import PARAMETER_WINDOW, RANK_SHIFT, SHARED_WINDOW
from tests.ptxsim.ops.elementwise import elementwise, moved_by
from tests.ptxsim.ops.integer import dtype_of
from tests.ptxsim.warp import Warp


@form(r"mov\.(pred|[bsu](?:16|32|64)|f32)")
def move(decoder: Decoder, kind: str) -> Action:
    result, operand = decoder.operands(2)
    if isinstance(operand, list) and len(operand) > 1:
        return _pack(decoder, result, operand, size_of(kind))
    if isinstance(result, list):
        return _unpack(decoder, result, operand, size_of(kind))
    target, source = decoder.target(result), decoder.source(operand, kind)
    decoder.moves_to = [target]
    return lambda warp: warp.write(target, warp.values[source], warp.taints[source])


def _pack(decoder: Decoder, result: str, parts: list[str], size: int) -> Action:
    part_size = size // len(parts)
    target, sources = (
        decoder.target(result),
        [decoder.source(p, f"b{8 * part_size}") for p in parts],
    )
    decoder.moves_to = [target]

    def run(warp: Warp) -> None:
        value, taint = np.empty(WARP * len(parts), UNSIGNED[part_size]), 0
        for index, source in enumerate(sources):
            value[index :: len(parts)] = warp.values[source]
            taint |= warp.taints[source] << WARP * part_size * index
        warp.write(target, value.view(UNSIGNED[size]), taint)

    return run


def _unpack(decoder: Decoder, parts: list[str], operand: str, size: int) -> Action:
    part_size, source = size // len(parts), decoder.source(operand, f"b{8 * size}")
    targets = {index: decoder.target(part) for index, part in enumerate(parts) if part != "_"}
    decoder.moves_to = list(targets.values())

    def run(warp: Warp) -> None:
        pieces = np.ascontiguousarray(warp.values[source]).view(UNSIGNED[part_size])
        taint = warp.taints[source]
        for index, target in targets.items():
            part_taint = taint >> WARP * part_size * index & ALL * PLANES[part_size]
            warp.write(target, pieces[index :: len(parts)], part_taint)

    return run


@form(r"cvt\.([su](?:8|16|32|64))\.([su](?:8|16|32|64))")
def resize(decoder: Decoder, result: str, source: str) -> Action:
    # Either register may be wider than its type.
    register = UNSIGNED[decoder.size(decoder.target(decoder.operands(2)[0]))]
    source_dtype, result_dtype = dtype_of(source), dtype_of(result)

    def function(value: np.ndarray) -> np.ndarray:
        return value.astype(source_dtype).astype(result_dtype).astype(register)

    return elementwise(decoder, [source], function, moved_by(function, 1))


@form(r"cvta(\.to)?\.(global|param|shared|shared::cta|shared::cluster)\.u64")
def convert_address(decoder: Decoder, from_generic: str | None, space: str) -> Action:
    window = np.uint64({"global": 0, "param": PARAMETER_WINDOW}.get(space, SHARED_WINDOW))
    return elementwise(decoder, ["u64"], lambda a: a - window if from_generic else a + window)


@form(r"mapa\.shared::cluster\.u32")
def map_address(decoder: Decoder) -> Action:
    def function(address: np.ndarray, rank: np.ndarray) -> np.ndarray:
        return address % (1 << RANK_SHIFT) | rank << RANK_SHIFT

    return elementwise(decoder, ["u32"] * 2, function)


@form(r"shfl\.sync\.(idx|up|down|bfly)\.b32")
def shuffle(decoder: Decoder, mode: str) -> Action:
    result, *operands, members = decoder.operands(5)
    decoder.whole_warp(members)
    target = decoder.target(result)
    source, choice, limits = (decoder.source(operand, "b32") for operand in operands)

    def run(warp: Warp) -> None:
        for register in (choice, limits):
            warp.defined(register, "a shuffle's lane")
        lane, limit = (warp.values[register].astype(np.int64) for register in (choice, limits))
        lane, segment = lane & 31, limit >> 8 & 31
        bound = LANE_IDS & segment | limit & 31 & ~segment
        if mode == "idx":
            origin = LANE_IDS & segment | lane & ~segment
        else:
            origin = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}[mode](
                LANE_IDS, lane
            )
        origin = np.where(origin >= bound if mode == "up" else origin <= bound, origin, LANE_IDS)
        taint = warp.taints[source] | (ALL & ~warp.live) * PLANES[4]
        warp.write(
            target, warp.values[source][origin], taint and taint_of(flags_of(taint, 4)[origin])
        )

    return run


@form(r"redux\.sync\.(add|min|max)\.([su]32)")
def reduce_lanes(decoder: Decoder, name: str, kind: str) -> Action:
    result, operand, members = decoder.operands(3)
    decoder.whole_warp(members)
    target, source = decoder.target(result), decoder.source(operand, kind)
    combine = {"add": sum, "min": min, "max": max}[name]

    def run(warp: Warp) -> None:
        total = combine(warp.values[source].view(dtype_of(kind))[warp.lanes.ids].tolist())
        taint = ALL * PLANES[4] if warp.taints[source] & warp.lanes.taint else 0
        warp.write(target, np.full(WARP, total % (1 << 32), np.uint32), taint)

    return run


@form(r"vote\.sync\.(?:(all|any)\.pred|ballot\.b32)")
def vote(decoder: Decoder, name: str | None) -> Action:
    result, operand, members = decoder.operands(3)
    decoder.whole_warp(members)
    target, source = decoder.target(result), decoder.source(operand, "pred")

    def run(warp: Warp) -> None:
        warp.defined(source, "a vote")
        ballot = mask_of(warp.values[source]) & warp.live
        outcomes = {"all": ballot == warp.live, "any": ballot != 0, None: np.uint32(ballot)}
        warp.write(target, np.full(WARP, outcomes[name]))

    return run


@form(r"elect\.sync")
def elect(decoder: Decoder) -> Action:
    results, members = decoder.operands(2)
    decoder.whole_warp(members)
    require("|" in results, Kind.UNSUPPORTED, f"the operand {results}")
    leader, is_leader = map(decoder.target, results.split("|"))

    def run(warp: Warp) -> None:
        lane = int(warp.lanes.ids[0])
        warp.write(leader, np.full(WARP, lane, np.uint32))
        warp.write(is_leader, lanes_of(1 << lane).flags)

    return run
