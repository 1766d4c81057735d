"""What a checkpoint's config.json says about its experts."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from moe_gemm.checkpoint.files import CheckpointError, read_json
from moe_gemm.checkpoint.namings import layer_number

_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_LAYER_COUNT_KEYS = ("num_layers", "num_hidden_layers", "n_layers")
_DECODER_SECTIONS = ("thinker_config", "llm_config", "language_config", "text_config", "ffn_config")
_OTHER_SECTIONS = {"vis": "vision_config", "audio": "audio_config", "talker": "talker_config"}
"""By how a part of a tensor's name starts."""
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")


def _section(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = parent.get(key)
    return section if isinstance(section, dict) else {}


def _flattened(section: dict[str, Any]) -> dict[str, Any]:
    """A wrapper's keys, overridden by those of the language model within it."""
    for key in _DECODER_SECTIONS:
        section = section | _section(section, key)
    return section


class LayerConfig:
    """The keys that hold for one layer. Of a list that reaches the layer, it gives that value."""

    def __init__(self, path: Path, values: Mapping[str, Any], layer: int) -> None:
        self.path, self.layer = path, layer
        self.values = {key: _own(value, layer) for key, value in values.items()}

    def first(self, keys: Iterable[str]) -> str | None:
        """The first of some keys that has a value."""
        return next((key for key in keys if self.values.get(key) is not None), None)

    @property
    def expert_count(self) -> tuple[str, int] | None:
        """The key that states E, and its value."""
        if (key := self.first(_EXPERT_COUNT_KEYS)) is None:
            return None
        if type(count := self.values[key]) is not int or count < 1:
            raise CheckpointError(f"{self.path}: {key} must be a positive integer, got {count!r}")
        return key, count


def _own(value: Any, layer: int) -> Any:
    if not isinstance(value, list) or not value:
        return value
    if layer < len(value):
        return value[layer]
    return value[0] if value.count(value[0]) == len(value) else value


class Config:
    """A folder's `config.json`, which may be absent.

    Attributes:
        defaults: For the language model's keys that the file leaves out.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "config.json"
        self._whole = read_json(self.path) if self.path.exists() else {}
        self._decoder = _flattened(self._whole)
        self.defaults: Mapping[str, Any] = {}
        self._quantization = _section(self._decoder, "quantization_config")
        self._refuse_run_time_transforms()

    def _refuse_run_time_transforms(self) -> None:
        groups = _section(_section(self._quantization, "transform_config"), "config_groups")
        for name in groups:
            for use in _section(groups, name).get("apply") or ():
                if isinstance(use, dict) and use.get("location") not in _FOLDED_TRANSFORMS:
                    raise CheckpointError(
                        f"{self.path}: transform_config rotates activations of "
                        f"{use.get('targets')} at run time, which is not supported"
                    )

    @property
    def model_types(self) -> tuple[str, ...]:
        """As transformers names the whole model and the language model within it."""
        types = (section.get("model_type") for section in (self._whole, self._decoder))
        return tuple(name for name in types if name and isinstance(name, str))

    @property
    def layer_count(self) -> int | None:
        """The decoder's layers, if stated. Any beyond them are a prediction head's."""
        counts = (self._decoder.get(key) for key in _LAYER_COUNT_KEYS)
        return next((count for count in counts if type(count) is int), None)

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        """The rows and columns under one FP8 scale, if stated."""
        match self._quantization.get("weight_block_size"):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        return None

    def of_layer(self, prefix: str) -> LayerConfig:
        """What holds for the experts under a prefix, which may be an encoder's."""
        values = {**self.defaults, **self._decoder}
        for part in prefix.partition(f".{layer_number(prefix)}.")[0].split("."):
            for start, key in _OTHER_SECTIONS.items():
                if part.startswith(start):
                    values = _flattened(_section(self._decoder, key))
        return LayerConfig(self.path, values, layer_number(prefix) or 0)
