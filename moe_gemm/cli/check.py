"""The `moe-gemm check` command."""

import argparse
import math
from collections import defaultdict
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from moe_gemm.checkpoint.shares import Rank, nvfp4_bytes
from moe_gemm.checkpoint.survey import LayerSummary, Survey
from moe_gemm.cli.flags import add_flag, positive_int
from moe_gemm.formats.bf16 import BF16_ROWS
from moe_gemm.formats.nvfp4_fragments import NVFP4_FRAGMENTS
from moe_gemm.formats.nvfp4_images import NVFP4_IMAGES
from moe_gemm.formats.packing import Packing

_FLOAT_BYTES, _BF16_BYTES = 4, 2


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
        scales = "input scales" if layer.has_input_scales else "no input scales, so W4A16 only"
        facts = [
            f"E {layer.experts}, H {layer.hidden}, I {layer.intermediate}",
            layer.activation,
            *(["biases"] if layer.bias_kinds else []),
            *layer.formats,
            *([] if layer.is_plain else [scales]),
        ]
        print(f"{first} and {len(others)} more like it" if others else first)
        print(f"  {'; '.join(facts)}")


def _print_memory(layers: list[LayerSummary], ep_size: int, tp_size: int) -> None:
    print(f"Expert weights per rank, at ep_size {ep_size} and tp_size {tp_size}:")

    def totals(ep_rank: int) -> list[str]:
        ranks = [Rank(ep_rank, ep_size, tp_rank, tp_size) for tp_rank in range(tp_size)]
        return [_describe_memory(layers, rank) for rank in ranks]

    for by_tp_rank, ep_run in groupby(range(ep_size), totals):
        ep_ranks = _span(list(ep_run))
        for text, tp_run in groupby(range(tp_size), by_tp_rank.__getitem__):
            print(f"  ep_rank {ep_ranks}, tp_rank {_span(list(tp_run))}: {text}")


def _describe_memory(layers: list[LayerSummary], rank: Rank) -> str:
    def total(packing: Packing[Any] | None, *, quantize: bool = False) -> str:
        packings = (BF16_ROWS if layer.is_plain and not quantize else packing for layer in layers)
        return _size(sum(map(partial(_layer_bytes, rank), layers, packings)))

    parts = [total(None)]
    if not all(layer.is_plain for layer in layers):
        hopper, blackwell = total(NVFP4_FRAGMENTS), total(NVFP4_IMAGES)
        parts.append(f"padded, {hopper} on Hopper and {blackwell} on Blackwell")
    if any(layer.is_plain for layer in layers):
        parts.append(f"with quantize=True, {total(None, quantize=True)}")
    return "; ".join(parts)


def _layer_bytes(rank: Rank, layer: LayerSummary, packing: Packing[Any] | None) -> int:
    experts, channels = len(rank.experts(layer.experts)), len(rank.channels(layer.intermediate))
    bias_sizes = {"gate": channels, "up": channels, "down": 0 if rank.tp_rank else layer.hidden}
    biases = _FLOAT_BYTES * sum(bias_sizes[kind] for kind in layer.bias_kinds)
    if packing is BF16_ROWS:
        return experts * (_BF16_BYTES * len(layer.kinds) * channels * layer.hidden + biases)
    gemms = [((len(layer.kinds) - 1) * channels, layer.hidden), (layer.hidden, channels)]
    weights = sum(
        math.prod(packing.shapes(1, rows, width)[0]) if packing else nvfp4_bytes(rows * width)
        for rows, width in gemms
    )
    return experts * (weights + _FLOAT_BYTES * len(layer.kinds) + biases)


def _span(ranks: list[int]) -> str:
    return f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else str(ranks[0])


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20)):
        if count >> shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} bytes"
