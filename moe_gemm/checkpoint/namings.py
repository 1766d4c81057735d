"""How models name and stack their experts, whatever the format. A new model is a line."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

_ROUTED = r"(?:local_|routed_)?experts|moe|block_sparse_moe"


class Naming(NamedTuple):
    """What one family of models calls the three projections.

    Attributes:
        gate: The same as `up` if one tensor holds both. Experts with no gate just lack it.
        holder: A pattern for the module around the projections.
        model_types: The line is only for a `model_type` that starts with one of these.
        is_interleaved: The rows of gate and up alternate, instead of gate's coming first.
        input_major: The projections that are stored as `[K, N]`, where no shape would tell.
        is_flat: A stack's experts follow each other along the rows of one matrix.
        banks: The numbered experts are, in equal runs, those of several layers with these names.
    """

    gate: str
    up: str
    down: str
    holder: str = _ROUTED
    model_types: tuple[str, ...] = ("",)
    is_interleaved: bool = False
    input_major: tuple[str, ...] = ()
    is_flat: bool = False
    banks: tuple[str, ...] = ()

    @property
    def leaves(self) -> dict[str, str]:
        """The projections' names, by kind of matrix."""
        return {"gate": self.gate, "up": self.up, "down": self.down}


_SEPARATE = ("gate_proj", "up_proj", "down_proj")
_FUSED = ("gate_up_proj", "gate_up_proj", "down_proj")
NAMINGS = (
    Naming(*_FUSED, model_types=("gpt_oss",), is_interleaved=True),
    Naming("w13", "w13", "w2", model_types=("inkling",), is_interleaved=True),
    Naming("fc1", "fc1", "fc2", model_types=("aria",)),
    Naming("fc1", "fc3", "fc2", model_types=("dots3",)),
    Naming(
        *_SEPARATE, model_types=("ernie4_5_vl", "ernie4_5_moe_vl"), banks=("text_moe", "vision_moe")
    ),
    Naming(*_SEPARATE, "feed_forward|experts", ("ergo",), input_major=("up", "down")),
    Naming(
        "",
        "gate_and_up_projs",
        "down_projs",
        model_types=("nemo_speech",),
        input_major=("up", "down"),
    ),
    Naming("w1", "v1", "w2", r"experts\.mlp", ("dbrx",), input_major=("down",), is_flat=True),
    Naming(*_SEPARATE),  # DeepSeek, Qwen, GLM, Nemotron, Step and most others
    Naming(*_FUSED),  # transformers' own modules, and Llama 4
    Naming("w1", "w3", "w2"),  # Mixtral, MiniMax, Kimi, DeepSeek-V4
    # Granite, and JetMoE, whose attention has experts of the same names.
    Naming(
        "input_linear", "input_linear", "output_linear", r"(?:block_sparse_moe|mlp)(?:\.experts)?"
    ),
)
"""Of the lines that explain most of a layer's tensors, the first is taken."""

_LAYER = r"(?:^|\.)(?:layers|blocks)\.(\d+)\."
_SIDE_PART = re.compile(r"(?:^|\.)(?:vis(?:ual|ion)\w*|audio\w*|talker)\.")
_PREDICTION_HEAD = re.compile(r"(?:^|\.)(?:mtp|nextn)\w*\.")
_NUMBER = r"(?:\.(?:experts?[._])?(?P<{}>\d+))?"
_ROUTER_TENSOR = re.compile(
    r"(?:gate|router)\..+|(?:e_score_correction|expert|router)_bias|(?:num_)?tokens_per_expert"
)
_STACKED_SCALES = re.compile(r"(.+)\.experts\.((?:gate_up|down)_proj)_(scale_inv|activation_scale)")
_OUTPUT_NORM = re.compile(r"(?:post_expert|expert_output)_norm\.\w+")


def layer_number(name: str) -> int | None:
    """The number of the layer that a tensor or a module is in."""
    match = re.search(_LAYER, name)
    return int(match[1]) if match else None


def without_numbers(name: str) -> str:
    """What a name has in common with its like in other layers."""
    return re.sub(r"\d+", "0", name)


def is_prediction_head(name: str) -> bool:
    """Whether a tensor or module serves multi-token prediction, which numbers its own layers."""
    return bool(_PREDICTION_HEAD.search(name))


def is_decoder(name: str) -> bool:
    """Whether a tensor or module is the language model's, and not a head's or an encoder's."""
    stack = name.partition(f".{layer_number(name)}.")[0]
    return not is_prediction_head(name) and not _SIDE_PART.search(f"{stack}.")


class TensorName(NamedTuple):
    """An expert's tensor. The part is `weight` if the name ends with the projection's."""

    name: str
    expert: int | None
    leaf: str
    part: str


@dataclass
class LayerNames:
    """The tensors of one layer's routed experts.

    Attributes:
        prefix: Such as `model.layers.3.mlp.experts`.
        stem: What a projection's tensors start with, as a template with `expert` and `leaf`.
        strays: Tensors among the experts' that are no part of any projection.
        output_norms: The tensors of a norm on each expert's output, before the weighted sum.
        stacked_scales: transformers saves codes under the model's own names, but leaves their
            scales in its stacks. These are by `gate_up_proj` or `down_proj`, and by part.
        first: The number of the layer's first expert, which is 0 but in a later bank.
    """

    prefix: str
    naming: Naming
    stem: str
    tensors: list[TensorName] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    output_norms: list[str] = field(default_factory=list)
    stacked_scales: dict[tuple[str, str], str] = field(default_factory=dict)
    first: int = 0

    @property
    def names(self) -> list[str]:
        """The names of all the tensors that a `FusedMoE` stands in for."""
        own = (tensor.name for tensor in self.tensors)
        return [*own, *self.stacked_scales.values(), *self.strays]


def find_layers(names: Collection[str], model_types: Collection[str]) -> dict[str, LayerNames]:
    """Every layer's experts by their prefix, in the layers' order."""
    namings = [n for n in NAMINGS if any(t.startswith(n.model_types) for t in ("", *model_types))]
    leaves = {leaf for naming in namings for leaf in naming.leaves.values() if leaf}
    holders = "|".join(dict.fromkeys(naming.holder for naming in namings))
    pattern = re.compile(
        rf"(?P<prefix>.*?{_LAYER}(?:.+\.)?(?:{holders})){_NUMBER.format('before')}"
        rf"\.(?P<leaf>{'|'.join(sorted(leaves, key=len, reverse=True))})(?:s(?=\.\d))?"
        rf"{_NUMBER.format('after')}(?:(?P<separator>[._])(?P<part>.+))?"
    )
    matches, others, stacked = defaultdict(list), [], []
    for name in names:
        match, scales = pattern.fullmatch(name), _STACKED_SCALES.fullmatch(name)
        if scales and f"{scales[1]}.experts.{scales[2]}" not in names:
            stacked.append(scales)
        elif match and _holds_routed_experts(match, namings):
            matches[match["prefix"]].append(match)
        else:
            others.append(name)
    # Where one layer has `mlp.experts`, another's `mlp` with no experts is a dense one.
    kinds = set(map(without_numbers, matches))
    layers = {
        prefix: _name_layer(prefix, found, namings)
        for prefix, found in matches.items()
        if f"{without_numbers(prefix)}.experts" not in kinds or any(map(_number, found))
    }
    for scales in stacked:
        if layer := layers.get(f"{scales[1]}.experts") or layers.get(scales[1]):
            layer.stacked_scales[scales[2], scales[3]] = scales.string
    _add_neighbours(layers, others)
    banks = [bank for layer in layers.values() for bank in _split_banks(layer)]
    banks.sort(key=lambda layer: (layer_number(layer.prefix), layer.prefix))
    return {layer.prefix: layer for layer in banks}


def _holds_routed_experts(match: re.Match[str], namings: list[Naming]) -> bool:
    prefix = match["prefix"]
    return not re.search(r"\.shared?_", prefix) and any(
        match["leaf"] in naming.leaves.values() and _is_held(prefix, naming) for naming in namings
    )


def _is_held(prefix: str, naming: Naming) -> bool:
    return bool(re.search(rf"\.(?:{naming.holder})$", prefix))


def _name_layer(prefix: str, matches: list[re.Match[str]], namings: list[Naming]) -> LayerNames:
    leaves = {match["leaf"] for match in matches}
    fitting = [naming for naming in namings if _is_held(prefix, naming)]
    naming = max(fitting, key=lambda naming: len(leaves & {*naming.leaves.values()}))
    typical = max(matches, key=lambda match: (bool(_number(match)), bool(match["part"])))
    layer = LayerNames(prefix, naming, _stem_template(typical))
    for match in matches:
        leaf, number = match["leaf"], _number(match)
        if leaf in naming.leaves.values() and bool(number) == bool(_number(typical)):
            expert = int(number) if number else None
            layer.tensors.append(TensorName(match.string, expert, leaf, match["part"] or "weight"))
        else:
            layer.strays.append(match.string)
    return layer


def _number(match: re.Match[str]) -> str | None:
    return match["before"] or match["after"]


def _stem_template(match: re.Match[str]) -> str:
    stem = match.string[: match.start("part")] if match["part"] else f"{match.string}_"
    for group, field_name in (("after", "expert"), ("leaf", "leaf"), ("before", "expert")):
        if match[group]:
            stem = f"{stem[: match.start(group)]}{{{field_name}}}{stem[match.end(group) :]}"
    return stem


def _add_neighbours(layers: dict[str, LayerNames], names: list[str]) -> None:
    """A module that is named for the experts holds nothing else. Others hold a router and more."""
    for name in names:
        for dot in re.finditer(r"\.", name):
            prefix, rest = name[: dot.start()], name[dot.end() :]
            if prefix not in layers or _ROUTER_TENSOR.fullmatch(rest):
                continue
            if _OUTPUT_NORM.fullmatch(rest):
                layers[prefix].output_norms.append(name)
            elif prefix.endswith("experts") or rest[0].isdecimal():
                layers[prefix].strays.append(name)


def _split_banks(layer: LayerNames) -> list[LayerNames]:
    numbers = {tensor.expert for tensor in layer.tensors if tensor.expert is not None}
    banks = layer.naming.banks
    if not banks or not numbers or any(bank in layer.prefix for bank in banks):
        return [layer]
    size, (block, _, holder) = max(numbers) // len(banks) + 1, layer.prefix.rpartition(".")
    split = [
        replace(layer, prefix=f"{block}.{bank}.{holder}", tensors=[], first=place * size)
        for place, bank in enumerate(banks)
    ]
    for tensor in layer.tensors:
        split[(tensor.expert or 0) // size].tensors.append(tensor)
    return split
