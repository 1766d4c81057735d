"""What a checkpoint's config says of how it was quantised, in each exporter's own words."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from moe_gemm.checkpoint.files import CheckpointError, section
from moe_gemm.checkpoint.targets import Targets

UNROUNDED = 16
"""The bits of activations that a weight-only checkpoint leaves as they are."""
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")
_EXCLUSION_KEYS = (
    "ignore",
    "exclude",
    "exclude_modules",
    "ignored_layers",
    "modules_to_not_convert",
)


@dataclass(frozen=True)
class Scheme:
    """How the config says that one module was quantised. An empty field is not stated.

    Attributes:
        number: `int` or `float`.
        bits: The width of one weight's code.
        granularity: What one scale covers: `tensor`, `channel`, `group` or `block`.
        block: The rows and columns under one scale, for groups and blocks.
        input_bits: The width that the module's input is rounded to.
        has_zero_points: Whether integer codes are asymmetric.
        packing: How integer codes lie in their words, such as `gptq_v2` or `awq`.
        is_act_order: Whether a `g_idx` tensor may scatter each group along the inputs.
        is_simulated: Whether the weights were rounded and then saved as floats.
    """

    number: str = ""
    bits: int | None = None
    granularity: str = ""
    block: tuple[int, int] | None = None
    input_bits: int | None = None
    has_zero_points: bool = False
    packing: str = ""
    is_act_order: bool = False
    is_simulated: bool = False


class _Rule(NamedTuple):
    """The scheme of the modules that a target matches. None leaves them unquantised."""

    target: str
    scheme: Scheme | None


_Rules = Iterator[_Rule]
_Stated = Mapping[str, Any]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _whole(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def _scales(block: Any = None, group: Any = None, otherwise: str = "tensor") -> dict[str, Any]:
    """A scheme's granularity and block, from the size of a block or of a group along a row."""
    match [_whole(size) for size in _listed(block)], _whole(group):
        case [int(rows), int(columns)], _:
            return {"granularity": "block", "block": (rows, columns)}
        case _, int(columns):
            return {"granularity": "group", "block": (1, columns)}
    return {"granularity": otherwise}


def _compressed_tensors(stated: _Stated) -> _Rules:
    rules = []
    for name in (groups := section(stated, "config_groups")):
        group = section(groups, name)
        if not (weights := section(group, "weights")):
            continue
        strategy = "channel" if weights.get("strategy") == "channel" else "tensor"
        scheme = Scheme(
            str(weights.get("type", "int")),
            _whole(weights.get("num_bits")),
            input_bits=_whole(section(group, "input_activations").get("num_bits")) or UNROUNDED,
            has_zero_points=weights.get("symmetric") is False,
            is_act_order=weights.get("actorder") in ("group", "dynamic", True),
            **_scales(weights.get("block_structure"), weights.get("group_size"), strategy),
        )
        rules += [_Rule(str(target), scheme) for target in _listed(group.get("targets", "Linear"))]
    # The library prefers a module's name to a pattern, and a pattern to a class.
    rules.sort(key=lambda rule: (rule.target[:1].isupper(), rule.target.startswith("re:")))
    for target, own in rules:
        is_ours = re.fullmatch(r"Linear|[A-Z]\w*(Experts?|MoE|Moe)\w*", target)
        yield _Rule("*" if is_ours else target, own)


_NVFP4, _MXFP4 = (Scheme("float", 4, "group", (1, size)) for size in (16, 32))
_FP8 = Scheme("float", 8, "tensor", input_bits=8)
_FP8_BLOCKS = replace(_FP8, granularity="block", block=(128, 128))
_MODELOPT_ALGORITHMS = {
    "NVFP4": replace(_NVFP4, input_bits=4),
    "W4A16_NVFP4": replace(_NVFP4, input_bits=UNROUNDED),
    "W4A8_NVFP4_FP8": replace(_NVFP4, input_bits=8),
    "MXFP4": _MXFP4,
    "W4A8_MXFP4_FP8": _MXFP4,
    "MXFP8": replace(_FP8, granularity="group", block=(1, 32)),
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": replace(_FP8, granularity="channel"),
    "FP8_BLOCK_SCALES": _FP8_BLOCKS,
    "FP8_PB_WO": replace(_FP8_BLOCKS, input_bits=UNROUNDED),
}


def _modelopt(stated: _Stated) -> _Rules:
    def scheme(own: _Stated) -> Scheme:
        return _MODELOPT_ALGORITHMS.get(str(own.get("quant_algo")).upper(), Scheme())

    layers = section(stated, "quantized_layers")
    yield from (_Rule(name, scheme(section(layers, name))) for name in layers)
    if not layers:
        # An export may name an algorithm that rounds activations, and yet have left them alone.
        widths = {rule.scheme.input_bits for rule in _compressed_tensors(stated) if rule.scheme}
        changes: dict[str, Any] = {"input_bits": UNROUNDED} if widths == {UNROUNDED} else {}
        yield _Rule("*", replace(scheme(stated), **changes))


def _quark(stated: _Stated) -> _Rules:
    export = section(stated, "export")

    def first_stage(layer: _Stated, key: str) -> tuple[_Stated, int | None]:
        spec = next((each for each in _listed(layer.get(key)) if isinstance(each, dict)), {})
        digits = re.search(r"\d+", str(spec.get("dtype")))
        return spec, int(digits[0]) if digits else None

    def scheme(layer: _Stated) -> Scheme | None:
        weights, bits = first_stage(layer, "weight")
        dtype, is_by_row = str(weights.get("dtype")), weights.get("qscheme") == "per_channel"
        found = Scheme(
            "int" if "int" in dtype else "float",
            bits,
            input_bits=first_stage(layer, "input_tensors")[1] or UNROUNDED,
            has_zero_points=dtype.startswith("uint") or weights.get("symmetric") is False,
            packing=f"quark {dtype} {export.get('pack_method', 'reorder')}",
            is_simulated=export.get("weight_format") == "fake_quantized",
            **_scales(
                weights.get("block_size"),
                weights.get("group_size"),
                "channel" if is_by_row else "tensor",
            ),
        )
        return found if weights else None

    layers = section(stated, "layer_quant_config")
    yield from (_Rule(name, scheme(section(layers, name))) for name in layers)
    linears = section(section(stated, "layer_type_quant_config"), "Linear")
    yield _Rule("*", scheme(linears or section(stated, "global_quant_config")))


def _fp8(stated: _Stated) -> _Rules:
    is_weight_only = str(stated.get("activation_scheme", "dynamic")).lower() == "none"
    scales = _scales(stated.get("weight_block_size"))
    if stated.get("expert_dtype") == "fp4":
        yield _Rule("experts", _MXFP4)
    yield _Rule("*", replace(_FP8, input_bits=UNROUNDED if is_weight_only else 8, **scales))


def _integers(stated: _Stated, packing: Any, has_zero_points: bool) -> Scheme:
    return Scheme(
        "int",
        _whole(stated.get("bits", stated.get("w_bit"))),
        input_bits=UNROUNDED,
        has_zero_points=has_zero_points,
        packing=str(packing).lower(),
        is_act_order=bool(stated.get("desc_act")) and not stated.get("static_groups"),
        **_scales(None, stated.get("group_size", stated.get("q_group_size")), "channel"),
    )


def _gptq(stated: _Stated) -> _Rules:
    def scheme(own: _Stated) -> Scheme:
        packing = own.get("checkpoint_format") or own.get("format") or "gptq"
        packing = "marlin" if own.get("is_marlin_format") else packing
        return _integers(own, packing, own.get("sym") is not True)

    for pattern in (overrides := section(stated, "dynamic")):
        own = (
            None if pattern.startswith("-:") else scheme({**stated, **section(overrides, pattern)})
        )
        yield _Rule(f"re:{re.sub('^[-+]:', '', pattern)}", own)
    yield _Rule("*", scheme(stated))


def _awq(stated: _Stated) -> _Rules:
    version = str(stated.get("version") or stated.get("format") or "gemm").lower()
    packing = "awq" if version == "gemm" else f"awq {version}"
    yield _Rule("*", _integers(stated, packing, stated.get("zero_point") is not False))


_AUTO_ROUND_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
}


def _auto_round(stated: _Stated) -> _Rules:
    def scheme(own: _Stated) -> Scheme | None:
        name = str(own.get("packing_format", "auto_round:auto_gptq"))
        found = _integers(own, _AUTO_ROUND_PACKINGS.get(name, name), own.get("sym") is False)
        if not str(own.get("data_type", "int")).startswith("int"):
            found = replace(found, number="float", input_bits=_whole(own.get("act_bits")))
        return None if found.bits == UNROUNDED else found

    for name in (overrides := section(stated, "extra_config")):
        target = f"re:{name}" if ".*" in name else name
        yield _Rule(target, scheme({**stated, **section(overrides, name)}))
    yield _Rule("*", scheme(stated))


def _always(scheme: Scheme) -> Callable[[_Stated], _Rules]:
    return lambda _: iter([_Rule("*", scheme)])


_METHODS: dict[str, Callable[[_Stated], _Rules]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "fp8": _fp8,
    "fbgemm-fp8": _always(replace(_FP8, granularity="channel")),
    "mxfp4": _always(_MXFP4),
    "gpt-oss-mxfp4": _always(_MXFP4),
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
}
_TELLING_KEYS = {
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "weight_block_size": "fp8",
    "qformat_weight": "fp8",
    "desc_act": "gptq",
    "w_bit": "awq",
}
"""Older exports state no `quant_method`, but have a key that only their tool writes."""


class Quantization:
    """A config's `quantization_config`, or the like from a file beside it.

    Attributes:
        method: The exporter, as `quant_method` spells it. It is empty if nothing is stated.
    """

    def __init__(self, path: Path, stated: _Stated) -> None:
        self.path, self._stated = path, stated
        told = next((method for key, method in _TELLING_KEYS.items() if key in stated), "")
        method = str(stated.get("quant_method") or told).lower().replace("_", "-")
        self.method = "modelopt" if method.startswith("modelopt") else method
        rules = list(_METHODS.get(self.method, _always(Scheme()))(stated))
        if algorithm := stated.get("moe_quant_algo"):
            rules.insert(0, _Rule("experts", _MODELOPT_ALGORITHMS.get(str(algorithm), Scheme())))
        self._targets = Targets(path, [rule.target for rule in rules])
        self._schemes = [rule.scheme for rule in rules]
        distinct = set(filter(None, self._schemes))
        self._sole_scheme = distinct.pop() if len(distinct) == 1 else Scheme()
        excluded = [str(each) for key in _EXCLUSION_KEYS for each in _listed(stated.get(key))]
        self._excluded = Targets(path, excluded)
        self._refuse_run_time_transforms()

    def _refuse_run_time_transforms(self) -> None:
        groups = section(section(self._stated, "transform_config"), "config_groups")
        for name in groups:
            for use in _listed(section(groups, name).get("apply")):
                if isinstance(use, dict) and use.get("location") not in _FOLDED_TRANSFORMS:
                    raise CheckpointError(
                        f"{self.path}: transform_config rotates activations of "
                        f"{use.get('targets')} at run time, which is not supported"
                    )

    def of_stored(self, module: str) -> Scheme:
        """The scheme of a module whose tensors are quantised, though perhaps under another name."""
        place = self._targets.first([module])
        return (None if place is None else self._schemes[place]) or self._sole_scheme

    def of_any(self, spellings: list[str]) -> Scheme | None:
        """The scheme of a module that has one of these names, or None if it is not quantised."""
        if not self.method or self._excluded.first(spellings) is not None:
            return None
        place = self._targets.first(spellings)
        return None if place is None else self._schemes[place]
