"""The `moe-gemm check` command."""

import argparse
import math
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Any

from moe_gemm import packing
from moe_gemm.checkpoint.shares import Rank, nvfp4_bytes
from moe_gemm.checkpoint.survey import LayerSummary, Survey
from moe_gemm.workloads import add_flag, positive_int

_FLOAT_BYTES = 4


def add_command(subparsers: Any) -> None:
    """Adds `check`, whose `run` returns the exit status."""
    command = subparsers.add_parser(
        "check", help=check.__doc__, description=check.__doc__, allow_abbrev=False
    )
    command.set_defaults(run=check)
    command.add_argument("folder", type=Path, metavar="FOLDER", help="or one .safetensors file")
    for axis, what in (("ep", "the experts"), ("tp", "each expert's channels")):
        text = f"ranks that share out {what} (default: 1)"
        add_flag(command, f"{axis}_size", type=positive_int, default=1, metavar="N", help=text)
    add_flag(
        command,
        "precision",
        choices=("auto", "w4a16", "w4a4"),
        default="auto",
        help="w4a16 ignores input scales and w4a4 demands them; auto does if there are any",
    )


def check(args: argparse.Namespace) -> int:
    """List every fault in a checkpoint's experts, and the memory that each rank needs."""
    survey = Survey(args.folder, args.precision)
    for fault in survey.faults:
        print(f"fault: {fault}")
    if survey.layers:
        _print_layers(survey.layers)
        _print_memory(list(survey.layers.values()), args.ep_size, args.tp_size)
        print(f"All other tensors, as stored: {_size(survey.other_bytes)}")
    count = len(survey.faults)
    print(f"{args.folder}: {count or 'no'} fault{'s' * (count != 1)}")
    return 1 if count else 0


def _print_layers(layers: dict[str, LayerSummary]) -> None:
    alike = defaultdict(list)
    for prefix, layer in layers.items():
        alike[layer].append(prefix)
    for layer, (first, *others) in alike.items():
        facts = [
            f"E {layer.experts}, H {layer.hidden}, I {layer.intermediate}",
            layer.activation,
            *(["biases"] if layer.bias_kinds else []),
            *layer.formats,
            "input scales" if layer.has_input_scales else "no input scales, so W4A16 only",
        ]
        print(f"{first} and {len(others)} more like it" if others else first)
        print(f"  {'; '.join(facts)}")


def _print_memory(layers: list[LayerSummary], ep_size: int, tp_size: int) -> None:
    print(f"Expert weights per rank, at ep_size {ep_size} and tp_size {tp_size}:")

    def totals(ep_rank: int) -> list[tuple[int, int]]:
        ranks = [Rank(ep_rank, ep_size, tp_rank, tp_size) for tp_rank in range(tp_size)]
        sizes = [[_layer_bytes(layer, rank) for layer in layers] for rank in ranks]
        return [(sum(s[0] for s in own), sum(s[1] for s in own)) for own in sizes]

    for by_tp_rank, ep_run in groupby(range(ep_size), totals):
        ep_ranks = _span(list(ep_run))
        for (row_major, packed), tp_run in groupby(range(tp_size), by_tp_rank.__getitem__):
            print(
                f"  ep_rank {ep_ranks}, tp_rank {_span(list(tp_run))}: {_size(row_major)}, "
                f"or {_size(packed)} as packed for Hopper"
            )


def _layer_bytes(layer: LayerSummary, rank: Rank) -> tuple[int, int]:
    """Row-major, and packed with its padding."""
    experts, channels = len(rank.experts(layer.experts)), len(rank.channels(layer.intermediate))
    bias_sizes = {"gate": channels, "up": channels, "down": 0 if rank.tp_rank else layer.hidden}
    floats = len(layer.kinds) + sum(bias_sizes[kind] for kind in layer.bias_kinds)
    gemms = [((len(layer.kinds) - 1) * channels, layer.hidden), (layer.hidden, channels)]
    row_major = sum(nvfp4_bytes(rows * columns) for rows, columns in gemms)
    packed = sum(math.prod(packing.packed_shape(*gemm)) for gemm in gemms)
    return experts * (row_major + _FLOAT_BYTES * floats), experts * (packed + _FLOAT_BYTES * floats)


def _span(ranks: list[int]) -> str:
    return f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else str(ranks[0])


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20)):
        if count >> shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} bytes"
