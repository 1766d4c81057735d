"""The flags that the commands share."""

import argparse
import re
import reprlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from moe_gemm._checks import alternatives, expand_home
from moe_gemm.backends.registry import auto_precision
from moe_gemm.checkpoint.config import QUANTIZATION_FILES
from moe_gemm.checkpoint.description import DescribedLayer, describe_layers, open_config
from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS, MAIN_FORMATS
from moe_gemm.integrations.transformers.library import local_folder
from moe_gemm.ops.activations import ACTIVATIONS
from moe_gemm.ops.moe import MAX_ROUTES, MAX_SIZE
from moe_gemm.ops.presets import ENGINE_MODES, MODELS, PARALLEL_MODES, PHASES, Model, Workload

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
        metavar="MODEL",
        help="a config.json, a checkpoint's folder, a name on the Hub, or a preset "
        f"(default: deepseek_r1): {', '.join(MODELS)}",
    )
    for size in _SIZES:
        add_flag(group, size, type=positive_int, metavar="N", help="overrides the model's")
    add_flag(group, "activation", choices=ACTIVATIONS, help="overrides the model's")
    add_flag(
        group,
        "parallel_mode",
        type=lambda text: ENGINE_MODES.get(text.upper(), text.upper()),
        choices=(*PARALLEL_MODES, *ENGINE_MODES),
        default="DEP",
        help="default: DEP; TP and EP are the engines' words for TTP and TEP",
    )
    add_flag(group, "world_size", type=rank_count, default=1, metavar="N", help="default: 1")
    tokens = group.add_mutually_exclusive_group()
    add_flag(tokens, "phase", nargs="+", choices=PHASES, help="token sweeps (default: both)")
    add_flag(tokens, "num_tokens", nargs="+", type=positive_int, metavar="T", help="global counts")
    add_flag(
        group,
        "dtype",
        type=lambda text: _DTYPE_ALIASES.get(text, text),
        choices=list(_DTYPE_ALIASES.values()),
        help="default: the config's, or bfloat16",
    )
    add_flag(
        group,
        "weights",
        choices=FORMATS,
        metavar="FORMAT",
        help=f"{', '.join(MAIN_FORMATS)}, or a variant such as int4_g128_zp_f16. Default: the "
        "config's; for a preset nvfp4, or what --precision needs",
    )
    add_flag(group, "precision", choices=("auto", *PRECISIONS), default="auto")
    add_flag(group, "deterministic", action="store_true", help="sum in a fixed order")
    add_flag(
        group,
        "batch_invariant",
        action="store_true",
        help="give a token the same bits in any batch",
    )


def _preset_layer(args: argparse.Namespace, sizes: dict[str, Any]) -> tuple[str, DescribedLayer]:
    if args.model is None and sizes:
        if missing := [f"--{size}" for size in _SIZES if size not in sizes]:
            raise ValueError(f"a custom model also needs {', '.join(missing)}; or name a --model")
        name, model = "custom", Model(**sizes)
    else:
        name = args.model or "deepseek_r1"
        model = replace(MODELS[name], **sizes)
    if args.activation:
        model = replace(model, activation=ACTIVATIONS[args.activation])
    fitting = (w for w in FORMATS.values() if args.precision in ("auto", *w.precisions))
    weights = FORMATS[args.weights] if args.weights else next(fitting)
    return name, DescribedLayer(model, weights, is_calibrated=True)


def _config_path(model: str) -> Path:
    """Of a name on the Hub, only the configs are downloaded."""
    path = expand_home(model)
    if not path.exists() and path.suffix != ".json":
        path = local_folder(model, ("config.json", *QUANTIZATION_FILES))
    if not path.exists():
        raise ValueError(
            f"--model must be a config.json, a folder, a name on the Hub or one of the presets "
            f"{', '.join(MODELS)}; got {model}, which does not exist"
        )
    return path


def read_workloads(args: argparse.Namespace, arch: str = "cpu") -> list[Workload]:
    """One for each kind of layer that the model has, the most common first.

    Raises `ValueError` for flags that do not go together.
    """
    sizes = {size: value for size in _SIZES if (value := getattr(args, size)) is not None}
    if args.model is None or args.model in MODELS:
        return [_workload(args, arch, *_preset_layer(args, sizes), args.dtype or "bfloat16")]
    config = open_config(_config_path(args.model))
    chosen = ACTIVATIONS.get(args.activation), FORMATS.get(args.weights)
    try:
        layers = describe_layers(config, sizes, *chosen)
    except CheckpointError as error:
        raise CheckpointError(str(error).replace("activation=", "--activation")) from None
    dtype = args.dtype or config.dtype
    workloads = (_workload(args, arch, args.model, layer, dtype) for layer in layers)
    return [replace(workload, cuts_like_engines=True) for workload in dict.fromkeys(workloads)]


def read_workload(args: argparse.Namespace, arch: str = "cpu") -> Workload:
    """The workload of the model's most common kind of layer."""
    return read_workloads(args, arch)[0]


def _precision(args: argparse.Namespace, arch: str, layer: DescribedLayer) -> str:
    weights = layer.weights
    precision: str = layer.precision if args.precision == "auto" else args.precision
    if precision == "auto":
        return auto_precision(weights, arch, has_input_scales=layer.is_calibrated)
    if precision not in weights.precisions:
        source = "--weights" if args.weights else "this model's format,"
        raise ValueError(
            f"--precision must be {alternatives(weights.precisions)} with {source} "
            f"{weights.name}, got {precision}"
        )
    return precision


def _workload(
    args: argparse.Namespace, arch: str, name: str, layer: DescribedLayer, dtype: str
) -> Workload:
    model, weights, precision = layer.model, layer.weights, _precision(args, arch, layer)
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
        dtype,
        precision,
        args.deterministic,
        weights.name,
        args.batch_invariant,
    )
    workload.shares()
    return workload
