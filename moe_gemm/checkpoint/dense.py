"""The tensors outside the routed experts, among which are quantised linear layers."""

from collections import defaultdict
from collections.abc import Iterable

from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.files import Files
from moe_gemm.checkpoint.projection import Projection
from moe_gemm.checkpoint.readers.registry import FOREIGN_PARTS

# Routers and norms have parameters named `scale`, so that alone is no sign.
_QUANTIZED_PARTS = {
    *("weight_packed", "blocks", "weight_scale", "weight_scale_inv"),
    *("weight_scale_2", "weight_global_scale", *FOREIGN_PARTS),
}
_CODE_DTYPES = ("U8", "I8", "I32", "U32", "F4", "F8")
_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "k_bias", "v_bias")


def sort_tensors(
    files: Files, config: Config, names: Iterable[str]
) -> tuple[list[str], list[Projection]]:
    """Tensors to take as they are, and quantised linear layers. KV-cache scales are in neither."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        module, _, part = name.rpartition(".")
        if part not in _CACHE_SCALES:
            modules[module][part] = name
    plain, quantized = [], []
    for module, parts in modules.items():
        if parts.keys() & _QUANTIZED_PARTS or _has_codes(files, parts):
            quantized.append(Projection(files, f"{module}.", parts, fp8_block=config.fp8_block))
            plain += [parts["bias"]] if "bias" in parts else []
        else:
            plain += parts.values()
    return plain, quantized


def _has_codes(files: Files, parts: dict[str, str]) -> bool:
    """Codes whose scales are lost, or are under names we do not know, must not pass for weights."""
    dtypes = {part: files.header(name).dtype for part, name in parts.items()}
    return dtypes.get("weight", "").startswith(_CODE_DTYPES) or "F8_E4M3" in dtypes.values()
