"""The tensors outside the routed experts, among which are quantised linear layers."""

import re
from collections import defaultdict
from collections.abc import Iterable

from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.files import Files
from moe_gemm.checkpoint.projection import Projection, usual_parts
from moe_gemm.checkpoint.readers.registry import FOREIGN_PARTS

# Routers and norms have parameters named `scale`, so that alone is no sign.
_QUANTIZED_PARTS = {
    *("weight_packed", "blocks", "weight_scale", "weight_scale_inv"),
    *("weight_scale_2", "weight_global_scale", "qweight", "qzeros", "g_idx", *FOREIGN_PARTS),
}
_CODE_DTYPES = ("U8", "I8", "I32", "U32", "F4", "F8")
_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "k_bias", "v_bias")
_MODULE_AND_PART = re.compile(r"(?:(.*?)\.)?((?:weight|input|output)_quantizer\..+|[^.]*)")


def sort_tensors(
    files: Files, config: Config, names: Iterable[str]
) -> tuple[list[str], list[Projection]]:
    """Tensors to take as they are, and quantised linear layers. KV-cache scales are in neither."""
    plain, quantized = [], []
    for module, parts in _by_module(names).items():
        if parts.keys() & _QUANTIZED_PARTS or _has_codes(files, parts):
            scheme = config.quantization.of_stored(module)
            quantized.append(Projection(files, f"{module}.", parts, scheme=scheme))
            plain += [parts["bias"]] if "bias" in parts else []
        else:
            plain += parts.values()
    return plain, quantized


def _by_module(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """A table that is saved in pieces keeps their one scale in the module around them."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(_MODULE_AND_PART.fullmatch, names)):
        if match[2] not in _CACHE_SCALES:
            found[match[1] or ""][match[2]] = match.string
    modules = {module: usual_parts(parts) for module, parts in found.items()}
    lenders = set()
    for module, parts in modules.items():
        parent = module.rpartition(".")[0]
        shared = modules.get(parent, {})
        if parts.keys() == {"weight"} and shared and shared.keys() <= _QUANTIZED_PARTS:
            modules[module] = parts | shared
            lenders.add(parent)
    return {module: parts for module, parts in modules.items() if module not in lenders}


def _has_codes(files: Files, parts: dict[str, str]) -> bool:
    """Codes whose scales are lost, or are under names we do not know, must not pass for weights."""
    dtypes = {part: files.header(name).dtype for part, name in parts.items()}
    return dtypes.get("weight", "").startswith(_CODE_DTYPES) or "F8_E4M3" in dtypes.values()
