"""The `moe-gemm check` command."""

import argparse
import math
from collections import defaultdict
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from autotune.support.command_line import add_command
from moe_gemm.backends.registry import FAMILIES, auto_precision
from moe_gemm.checkpoint.loading import reading_modes
from moe_gemm.checkpoint.shares import Rank
from moe_gemm.checkpoint.survey import LayerSummary, Survey
from moe_gemm.cli.flags import add_flag, rank_count
from moe_gemm.formats.base import parts_of
from moe_gemm.formats.bf16 import BF16
from moe_gemm.formats.packings.base import Packing
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS
from moe_gemm.integrations.transformers import library
from moe_gemm.integrations.transformers.pretrained import Pretrained
from moe_gemm.ops.sharding import format_for_ranks

_FLOAT_BYTES = 4
_ARCHS = {"Hopper": "sm_90", "Blackwell": "sm_100"}


def add_check(subparsers: Any) -> None:
    """Adds `check`."""
    command = add_command(subparsers, "check", check)
    command.add_argument("folder", type=Path, metavar="FOLDER", help="or one .safetensors file")
    for axis, what in (("ep", "the experts"), ("tp", "each expert's channels")):
        text = f"ranks that share out {what} (default: 1)"
        add_flag(command, f"{axis}_size", type=rank_count, default=1, metavar="N", help=text)
    text = "as it will be passed to the loader (default: auto)"
    add_flag(command, "precision", choices=("auto", *PRECISIONS), default="auto", help=text)
    text = "the format that the loader will be asked to round the experts to, such as fp12"
    add_flag(command, "quantize", choices=FORMATS, metavar="FORMAT", default=False, help=text)


def check(args: argparse.Namespace) -> int:
    """List all that would stop a checkpoint from loading, and the memory that each rank needs."""
    survey = Survey(args.folder, args.precision, args.quantize)
    if survey.is_whole_model and survey.faults.keys() <= survey.linear_faults.keys():
        _check_whole_model(args.folder, survey)
    for label, messages in (("fault", survey.faults), ("note", survey.notes)):
        for message in messages.values():
            print(f"{label}: {message}")
    if survey.layers:
        _print_layers(survey.layers)
        _print_memory(list(survey.layers.values()), args)
        print(f"All other tensors, as stored: {_size(survey.other_bytes)}")
    count = len(survey.faults)
    print(f"{args.folder}: {count or 'no'} fault{'s' * (count != 1)}")
    return 1 if count else 0


def _check_whole_model(folder: Path, survey: Survey) -> None:
    """Only transformers knows which other tensors a model needs, and what its code computes."""
    try:
        with library.quietly(), reading_modes():
            pretrained = Pretrained(folder, torch.bfloat16)
            survey.excuse_unused(pretrained.has_place_for)
            if not survey.faults:
                pretrained.rehearse()
    except (ImportError, library.UnsupportedModelError) as error:
        survey.excuse_unused(lambda _: False)
        survey.notes["model"] = f"from_checkpoint loads this, but not load_pretrained: {error}"
    except ValueError as error:
        survey.faults["model"] = str(error)


def _print_layers(layers: dict[str, LayerSummary]) -> None:
    alike = defaultdict(list)
    for prefix, layer in layers.items():
        alike[layer].append(prefix)
    for layer, (first, *others) in alike.items():
        facts = [
            f"E {layer.experts}, H {layer.hidden}, I {layer.intermediate}",
            layer.activation,
            *(["biases"] if layer.bias_kinds else []),
            *layer.stored_as,
            *(["input scales"] if layer.has_input_scales else []),
            f"runs as {', '.join(_precisions(layer))}",
        ]
        print(f"{first} and {len(others)} more like it" if others else first)
        print(f"  {'; '.join(facts)}")


def _precisions(layer: LayerSummary) -> list[str]:
    if layer.precision in layer.format.precisions:
        return [layer.precision]
    return [
        name
        for name in layer.format.precisions
        if layer.has_input_scales or not PRECISIONS[name].inputs.is_calibrated
    ]


def _print_memory(layers: list[LayerSummary], args: argparse.Namespace) -> None:
    ep_size, tp_size = args.ep_size, args.tp_size
    print(f"Expert weights per rank, at ep_size {ep_size} and tp_size {tp_size}:")

    def totals(ep_rank: int) -> list[str]:
        ranks = [Rank(ep_rank, ep_size, tp_rank, tp_size) for tp_rank in range(tp_size)]
        return [_describe_memory(layers, rank) for rank in ranks]

    for by_tp_rank, ep_run in groupby(range(ep_size), totals):
        ep_ranks = _span(list(ep_run))
        for text, tp_run in groupby(range(tp_size), by_tp_rank.__getitem__):
            print(f"  ep_rank {ep_ranks}, tp_rank {_span(list(tp_run))}: {text}")


def _describe_memory(layers: list[LayerSummary], rank: Rank) -> str:
    layers = [
        layer._replace(format=format_for_ranks(layer.format, layer.intermediate, rank.tp_size))
        for layer in layers
    ]
    parts = [_size(sum(_layer_bytes(rank, layer, None) for layer in layers))]
    if any(layer.format != BF16 for layer in layers):
        padded = {
            name: sum(_layer_bytes(rank, each, _packing(each, arch)) for each in layers)
            for name, arch in _ARCHS.items()
        }
        parts.append(
            f"padded, {' and '.join(f'{_size(n)} on {name}' for name, n in padded.items())}"
        )
    else:
        rounded = [layer._replace(format=FORMATS["nvfp4"]) for layer in layers]
        size = sum(_layer_bytes(rank, layer, None) for layer in rounded)
        parts.append(f"with quantize='nvfp4', {_size(size)}")
    return "; ".join(parts)


def _packing(layer: LayerSummary, arch: str) -> Packing[Any] | None:
    if (precision := layer.precision) not in layer.format.precisions:
        precision = auto_precision(layer.format, arch, has_input_scales=layer.has_input_scales)
    families = (each for each in FAMILIES.values() if each.is_automatic and each.runs_on(arch))
    packings = (family.packings.get((layer.format.name, precision)) for family in families)
    return next(filter(None, packings), None)


def _layer_bytes(rank: Rank, layer: LayerSummary, packing: Packing[Any] | None) -> int:
    channels = len(rank.channels(layer.intermediate, layer.format))
    bias_sizes = {"gate": channels, "up": channels, "down": 0 if rank.tp_rank else layer.hidden}
    size = _FLOAT_BYTES * sum(bias_sizes[kind] for kind in layer.bias_kinds)
    gemms = ((len(layer.kinds) - 1, channels, layer.hidden), (1, layer.hidden, channels))
    for count, rows, width in gemms:
        if packing:
            data, scales = map(math.prod, packing.shapes(count, rows, width))
            size += data * packing.dtype.itemsize + scales * _FLOAT_BYTES
        else:
            blank = layer.format.blank((count, rows, width), partial(torch.empty, device="meta"))
            size += sum(part.nbytes for part in parts_of(blank))
    return len(rank.experts(layer.experts)) * size


def _span(ranks: list[int]) -> str:
    return f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else str(ranks[0])


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20)):
        if count >> shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} bytes"
