"""What a checkpoint's config.json says about its experts."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from moe_gemm.checkpoint.files import CheckpointError, read_json, section
from moe_gemm.checkpoint.model_types import activation_defaults
from moe_gemm.checkpoint.namings import layer_number
from moe_gemm.checkpoint.quantization import Quantization

EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_LAYER_COUNT_KEYS = ("num_layers", "num_hidden_layers", "n_layers")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_DECODER_SECTIONS = ("thinker_config", "llm_config", "language_config", "text_config", "ffn_config")
_OTHER_SECTIONS = {"vis": "vision_config", "audio": "audio_config", "talker": "talker_config"}
"""By how a part of a tensor's name starts."""
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
"""Where ModelOpt, GPTQ and AWQ keep their settings, if not in config.json."""


def _flattened(values: dict[str, Any]) -> dict[str, Any]:
    """A wrapper's keys, overridden by those of the language model within it."""
    for key in _DECODER_SECTIONS:
        values = values | section(values, key)
    return values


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
        if (key := self.first(EXPERT_COUNT_KEYS)) is None:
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
        defaults: The model type's values for the language model's keys that the file leaves out.
        quantization: What the config, or an exporter's own file, says of the weights' format.
    """

    def __init__(self, folder: Path, name: str = "config.json") -> None:
        self.path = folder / name
        self._whole = read_json(self.path) if self.path.exists() else {}
        self._decoder = _flattened(self._whole)
        self.defaults: Mapping[str, Any] = activation_defaults(self.model_types)
        self.quantization = self._read_quantization()

    def _read_quantization(self) -> Quantization:
        for key in _QUANTIZATION_KEYS:
            if stated := section(self._decoder, key) or section(self._whole, key):
                # DeepSeek-V4 states its experts' type beside the section.
                experts = {k: v for k, v in self._decoder.items() if k == "expert_dtype"}
                return Quantization(self.path, stated | section(stated, "quantization") | experts)
        for path in map(self.path.with_name, QUANTIZATION_FILES):
            if path.exists():
                stated = read_json(path)
                return Quantization(path, stated | section(stated, "quantization"))
        return Quantization(self.path, {})

    @property
    def model_types(self) -> tuple[str, ...]:
        """The types of the whole model and of the language model within it, where stated."""
        types = (values.get("model_type") for values in (self._whole, self._decoder))
        return tuple(name for name in types if name and isinstance(name, str))

    @property
    def layer_count(self) -> int | None:
        """The decoder's layers, if stated. Any beyond them are a prediction head's."""
        counts = (self._decoder.get(key) for key in _LAYER_COUNT_KEYS)
        kinds = self._decoder.get("layers_block_type")
        listed = len(kinds) if isinstance(kinds, list) else None
        return next((count for count in counts if type(count) is int), listed)

    @property
    def dtype(self) -> str:
        """The dtype in which engines run the model by default: float16 if stated, or bfloat16."""
        stated = (each.get(k) for each in (self._decoder, self._whole) for k in _DTYPE_KEYS)
        return "float16" if next(filter(None, stated), None) == "float16" else "bfloat16"

    def of_layer(self, prefix: str) -> LayerConfig:
        """What holds for the experts under a prefix, which may be an encoder's."""
        values = {**self.defaults, **self._decoder}
        for part in prefix.partition(f".{layer_number(prefix)}.")[0].split("."):
            for start, key in _OTHER_SECTIONS.items():
                if part.startswith(start):
                    values = _flattened(section(self._decoder, key))
        return LayerConfig(self.path, values, layer_number(prefix) or 0)
