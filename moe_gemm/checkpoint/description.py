"""A model's MoE layers as its config alone describes them, for commands that need no weights."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moe_gemm.checkpoint.activation import read_activation
from moe_gemm.checkpoint.config import EXPERT_COUNT_KEYS, Config, LayerConfig
from moe_gemm.checkpoint.conversion import stated_precision
from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.model_types import has_biases
from moe_gemm.checkpoint.quantization import Scheme
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.bf16 import BF16
from moe_gemm.formats.int4 import int4_format
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.activations import Activation
from moe_gemm.ops.moe import MAX_SIZE
from moe_gemm.ops.presets import Model
from moe_gemm.ops.route import Routing

_MAX_LAYERS = 1024
_SIZE_KEYS = {
    "num_experts": EXPERT_COUNT_KEYS,
    # Some models project their tokens to a narrower width for the experts.
    "hidden_size": (
        *("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size"),
        *("hidden_size", "d_model"),
    ),
    "intermediate_size": (
        *("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size"),
        *("ffn_hidden_size", "intermediate_size"),
    ),
    "top_k": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
        *("moe_topk", "moe_top_k", "moe_k"),
    ),
}
_SHARED_SIZE_KEYS = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    *("shared_intermediate_size", "share_expert_dim"),
)
_SHARED_COUNT_KEYS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_STACKS = ("model", "model.language_model", "language_model.model", "backbone")
_PROJECTIONS = (
    *("mlp.experts.0.up_proj", "mixer.experts.0.up_proj", "feed_forward.experts.0.up_proj"),
    *("block_sparse_moe.experts.0.w3", "ffn.experts.0.w3", "experts.0.up_proj"),
)
"""How the usual models spell an expert's matrix, for the config's lists of modules."""
_FLOAT_FORMATS = {
    (4, "group", (1, 16)): "nvfp4",
    (4, "group", (1, 32)): "mxfp4",
    (8, "block", (128, 128)): "fp8",
    (8, "channel", None): "fp8_channel",
    (8, "tensor", None): "fp8_tensor",
}


class DescribedLayer(NamedTuple):
    """What a config says of one or more equal layers.

    Attributes:
        precision: `auto`, unless the checkpoint is weight-only.
        is_calibrated: Whether the checkpoint has the input scales that W4A4 needs.
    """

    model: Model
    weights: WeightFormat
    precision: str = "auto"
    is_calibrated: bool = False


def open_config(path: Path) -> Config:
    """Reads a config from its file, or from the folder that holds it."""
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist")
    if file.suffix.lower() != ".json":
        raise CheckpointError(f"{file} is neither a folder nor a .json file")
    return Config(file.parent, file.name)


def describe_layers(
    config: Config,
    sizes: Mapping[str, int],
    activation: Activation | None,
    weights: WeightFormat | None,
) -> list[DescribedLayer]:
    """The kinds of MoE layer, the most common first. What is given overrides the config."""
    layers = (
        config.of_layer(f"layers.{n}.") for n in range(min(config.layer_count or 1, _MAX_LAYERS))
    )
    kinds = Counter(
        _describe(config, layer, sizes, activation, weights)
        for layer in layers
        if _is_sparse(layer)
    )
    if not kinds:
        raise CheckpointError(f"{config.path} gives none of its layers routed experts")
    return [kind for kind, _ in kinds.most_common()]


def _is_sparse(layer: LayerConfig) -> bool:
    values, number = layer.values, layer.layer
    first, pattern = values.get("first_k_dense_replace"), values.get("hybrid_override_pattern")
    return not (
        (isinstance(first, int) and number < first)
        or (isinstance(pattern, str) and pattern[number : number + 1] not in ("E", ""))
        or values.get("mlp_layer_types") == "dense"
        or values.get("moe_layer_freq") == 0
        or (
            values.get("model_type") == "nemotron_h"
            and values.get("layers_block_type", "moe") != "moe"
        )
    )


def _describe(
    config: Config,
    layer: LayerConfig,
    sizes: Mapping[str, int],
    activation: Activation | None,
    weights: WeightFormat | None,
) -> DescribedLayer:
    own = {name: sizes.get(name) or _size(layer, name) for name in _SIZE_KEYS}
    model = Model(
        **own,
        # With no tensors to tell, experts lack a gate only where the config says so.
        activation=activation or read_activation(layer, config.model_types, has_gates=False),
        router=_routing(layer),
        shared_experts=_shared_experts(layer, own["intermediate_size"]),
        has_shared_gate=any(name.startswith("qwen") for name in config.model_types)
        and bool(_value(layer, _SHARED_SIZE_KEYS)),
        biased=has_biases(config.model_types),
    )
    names = [f"{s}.layers.{layer.layer}.{p}" for s, p in product(_STACKS, _PROJECTIONS)]
    if (scheme := config.quantization.of_any(names)) is None or scheme.is_simulated:
        return DescribedLayer(model, weights or BF16)
    stored = _stored_format(config, scheme)
    if (weights := weights or stored) is None:
        raise CheckpointError(
            f"{config.quantization.path}: no layer holds these experts as they are stored "
            f"({config.quantization.method}{_spelt(scheme)}). Pass --weights to name a format"
        )
    is_calibrated = weights == stored and scheme.input_bits == 4
    return DescribedLayer(model, weights, stated_precision(weights, [scheme]), is_calibrated)


def _value(layer: LayerConfig, keys: tuple[str, ...], default: Any = None) -> Any:
    return layer.values.get(layer.first(keys) or "", default)


def _size(layer: LayerConfig, name: str) -> int:
    if (key := layer.first(keys := _SIZE_KEYS[name])) is None:
        doubt = ", so it may be a dense model's" * (name == "num_experts")
        raise CheckpointError(
            f"{layer.path} has none of the keys {', '.join(keys)}{doubt}. Pass --{name}"
        )
    if type(size := layer.values[key]) is not int or not 0 < size <= MAX_SIZE:
        raise CheckpointError(
            f"{layer.path}: {key} must be a whole number from 1 to {MAX_SIZE}, got {size!r}. "
            f"Pass --{name}"
        )
    return size


def _shared_experts(layer: LayerConfig, intermediate: int) -> int:
    size, count = _value(layer, _SHARED_SIZE_KEYS), _value(layer, _SHARED_COUNT_KEYS)
    if type(size) is int:
        return math.ceil(size / intermediate)
    return count if type(count) is int else 0


def _routing(layer: LayerConfig) -> Routing:
    """The rule only chooses which router is compiled or timed, and is in no tuning key."""
    scale = _value(layer, ("routed_scaling_factor", "moe_routed_scaling_factor"))
    is_sigmoid = scale is not None and layer.values.get("topk_method") != "greedy"
    try:
        return Routing(
            _value(layer, ("scoring_func",), "sigmoid" if is_sigmoid else "softmax"),
            _value(layer, ("norm_topk_prob", "moe_renormalize"), True),
            scale or 1.0,
            _value(layer, ("n_group", "num_expert_group"), 1),
            _value(layer, ("topk_group",), 1),
        )
    except (TypeError, ValueError) as error:
        warnings.warn(f"{layer.path}: --block uses a plain router, since {error}", stacklevel=2)
        return Routing()


def _stored_format(config: Config, scheme: Scheme) -> WeightFormat | None:
    if scheme.number == "float":
        return FORMATS.get(
            _FLOAT_FORMATS.get((scheme.bits or 0, scheme.granularity, scheme.block), "")
        )
    if scheme.bits != 4 or scheme.is_act_order or scheme.granularity not in ("group", "channel"):
        return None
    is_half = scheme.packing.startswith(("gptq", "awq")) or config.dtype == "float16"
    with suppress(ValueError):
        group = scheme.block and scheme.block[1]
        return int4_format(
            group, scheme.has_zero_points, torch.float16 if is_half else torch.bfloat16
        )
    return None


def _spelt(scheme: Scheme) -> str:
    facts = (
        scheme.bits and f"{scheme.bits}-bit {scheme.number}",
        scheme.block and f"a scale for each {scheme.block[0]} x {scheme.block[1]}",
        scheme.is_act_order and "act-order",
    )
    return "".join(f", {fact}" for fact in facts if fact)
