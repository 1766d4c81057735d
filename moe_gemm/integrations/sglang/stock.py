"""Has SGLang's own quantisation methods make the parameters that a checkpoint is loaded into."""

from functools import partial
from typing import Any

from moe_gemm.integrations.serving.startup_report import UnsupportedError
from moe_gemm.integrations.sglang import internals


def create_parameters(layer: Any, method: Any, sizes: dict[str, Any]) -> Any:
    """Returns the method or the scheme that made them. Raises `UnsupportedError` if none can."""
    try:
        method = method or _weight_only_fp8(layer) or _stock_method(layer)
        method.create_weights(layer=layer, **sizes)
    except (AssertionError, RuntimeError, ValueError) as cause:
        # The kernel that SGLang has chosen for the model may still take these weights.
        raise UnsupportedError(f"SGLang has no plain layout for its weights ({cause})") from None
    for name, parameter in layer.named_parameters():
        if name.endswith("_weight_zero_point"):
            parameter.weight_loader = partial(_load_like_scales, parameter.weight_loader)
    return layer.scheme or method


def _load_like_scales(
    loader: Any, param: Any, loaded_weight: Any, weight_name: str, *args: Any, **options: Any
) -> None:
    """SGLang keeps compressed-tensors' zero points transposed, but transposes only the scales."""
    loader(param, loaded_weight, weight_name.replace("zero_point", "scale"), *args, **options)


def _stock_method(layer: Any) -> Any:
    config = layer.quant_config
    method = None if config is None else config.get_quant_method(layer, layer.layer_name)
    return method or internals.UnquantizedFusedMoEMethod()


def _weight_only_fp8(layer: Any) -> Any:
    """SGLang has no method for such experts, but they are stored like those of W8A8."""
    if not isinstance(layer.quant_config, internals.CompressedTensorsConfig):
        return None
    group = layer.quant_config._get_moe_scheme_dict(layer, layer.layer_name)
    if group is None or group.get("input_activations") is not None:
        return None
    weights = group["weights"]
    if (weights.type, weights.num_bits) != ("float", 8):
        return None
    strategy = "tensor" if weights.strategy == "tensor" else "token"
    inputs = type(weights)(num_bits=8, type="float", strategy=strategy, dynamic=True)
    layer.scheme = internals.CompressedTensorsW8A8Fp8MoE(weights, inputs)
    layer.scheme.input_quant = None
    return layer.scheme
