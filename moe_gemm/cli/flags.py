"""The flags that the commands share."""

import argparse
import re
import reprlib
from dataclasses import replace
from functools import partial
from typing import Any

from moe_gemm._checks import alternatives
from moe_gemm.backends.registry import auto_precision
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.activations import ACTIVATIONS
from moe_gemm.ops.moe import MAX_ROUTES, MAX_SIZE
from moe_gemm.ops.presets import MODELS, PARALLEL_MODES, PHASES, Model, Workload

MAX_RANKS = 4096
_SIZES = ("hidden_size", "intermediate_size", "num_experts", "top_k")
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16"}


def add_flag(parser: Any, name: str, *short: str, **options: Any) -> None:
    """Adds a flag that can be spelt with `_` or with `-`."""
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    parser.add_argument(*short, *spellings, dest=name, **options)


def int_between(least: int, most: int, text: str) -> int:
    """Parses a flag's value. With its limits bound, it is an argparse type."""
    if not (re.fullmatch(r"-?\d{1,20}", text) and least <= int(text) <= most):
        raise argparse.ArgumentTypeError(
            f"expected a whole number from {least} to {most}, got {reprlib.repr(text)}"
        )
    return int(text)


positive_int = partial(int_between, 1, MAX_SIZE)
rank_count = partial(int_between, 1, MAX_RANKS)


def check_token_count(tokens: int, top_k: int) -> None:
    """Raises `ValueError` if no call may have so many tokens."""
    if tokens * top_k > MAX_ROUTES:
        raise ValueError(
            f"--num_tokens must be at most {MAX_ROUTES // top_k} with a top-k of {top_k}, "
            f"got {tokens}"
        )


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    """Adds what `read_workload` reads."""
    group = parser.add_argument_group("workload")
    add_flag(
        group,
        "model",
        choices=MODELS,
        metavar="NAME",
        help=f"a preset (default: deepseek_r1): {', '.join(MODELS)}",
    )
    for size in _SIZES:
        add_flag(group, size, type=positive_int, metavar="N", help="overrides the preset's")
    add_flag(group, "activation", choices=ACTIVATIONS, help="overrides the preset's")
    add_flag(group, "parallel_mode", type=str.upper, choices=PARALLEL_MODES, default="DEP")
    add_flag(group, "world_size", type=rank_count, default=1, metavar="N", help="default: 1")
    tokens = group.add_mutually_exclusive_group()
    add_flag(tokens, "phase", nargs="+", choices=PHASES, help="token sweeps (default: both)")
    add_flag(tokens, "num_tokens", nargs="+", type=positive_int, metavar="T", help="global counts")
    add_flag(
        group,
        "dtype",
        type=lambda text: _DTYPE_ALIASES.get(text, text),
        choices=list(_DTYPE_ALIASES.values()),
        default="bfloat16",
    )
    add_flag(group, "weights", choices=FORMATS, help="default: nvfp4, or what --precision needs")
    add_flag(group, "precision", choices=("auto", *PRECISIONS), default="auto")
    add_flag(group, "deterministic", action="store_true", help="sum in a fixed order")
    add_flag(
        group,
        "batch_invariant",
        action="store_true",
        help="give a token the same bits in any batch",
    )


def _read_format(args: argparse.Namespace, arch: str) -> tuple[WeightFormat, str]:
    """The weights' format, and the precision that the flags stand for on an architecture."""
    fitting = (w for w in FORMATS.values() if args.precision in ("auto", *w.precisions))
    weights = FORMATS[args.weights] if args.weights else next(fitting)
    if args.precision == "auto":
        return weights, auto_precision(weights, arch, has_input_scales=True)
    if args.precision not in weights.precisions:
        raise ValueError(
            f"--precision must be {alternatives(weights.precisions)} with --weights "
            f"{weights.name}, got {args.precision}"
        )
    return weights, args.precision


def read_workload(args: argparse.Namespace, arch: str = "cpu") -> Workload:
    """Raises `ValueError` for flags that do not go together."""
    sizes = {size: value for size in _SIZES if (value := getattr(args, size)) is not None}
    if args.model is None and sizes:
        if missing := [f"--{size}" for size in _SIZES if size not in sizes]:
            raise ValueError(f"a custom model also needs {', '.join(missing)}; or name a --model")
        name, model = "custom", Model(**sizes)
    else:
        name = args.model or "deepseek_r1"
        model = replace(MODELS[name], **sizes)
    if args.activation:
        model = replace(model, activation=ACTIVATIONS[args.activation])
    weights, precision = _read_format(args, arch)
    for size in _SIZES[:2]:
        if (value := getattr(model, size)) % weights.size_multiple:
            raise ValueError(f"--{size} must be a multiple of {weights.size_multiple}, got {value}")
    if model.top_k > model.num_experts:
        raise ValueError(f"--top_k must be at most {model.num_experts} experts, got {model.top_k}")
    counts = args.num_tokens or [count for phase in args.phase or PHASES for count in PHASES[phase]]
    check_token_count(max(counts), model.top_k)
    workload = Workload(
        name,
        model,
        args.parallel_mode,
        args.world_size,
        tuple(dict.fromkeys(counts)),
        args.dtype,
        precision,
        args.deterministic,
        weights.name,
        args.batch_invariant,
    )
    workload.shares()
    return workload
