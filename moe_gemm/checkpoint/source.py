"""A whole checkpoint: its files, its config, and the layers that have experts."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from moe_gemm._checks import alternatives, check_int, expand_home
from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.experts import Experts
from moe_gemm.checkpoint.files import CheckpointError, Files, stamp
from moe_gemm.checkpoint.namings import (
    LayerNames,
    find_layers,
    is_decoder,
    is_prediction_head,
    layer_number,
)


@lru_cache(maxsize=4)
def _contents(path: Path, _stamp: object) -> tuple[Mapping[str, str], Mapping[str, LayerNames]]:
    """Sorting a large model's names takes seconds, which must not be paid again for each layer."""
    files = Files(path)
    return files.homes, find_layers(files.names, Config(files.folder).model_types)


class Checkpoint:
    """A folder, or one safetensors file in it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        place = expand_home(path)
        homes, self.layers = _contents(place, stamp(place))
        self.files = Files(place, homes)
        self.config = Config(self.files.folder)

    def experts(self, prefix: str) -> Experts:
        """The experts under a prefix, which is a key of `layers`."""
        return Experts(self.files, self.config, self.layers[prefix])

    @property
    def other_names(self) -> list[str]:
        """The names of all tensors but the routed experts'."""
        taken = {name for layer in self.layers.values() for name in layer.names}
        return [name for name in self.files.names if name not in taken]

    @property
    def unindexed_hint(self) -> str:
        """What a message about missing experts ends with."""
        outside = ", ".join(path.name for path in self.files.unindexed)
        return f"; the index leaves out {outside}" if outside else ""

    def is_spare(self, name: str) -> bool:
        """Whether a tensor or module is a prediction head's, which a whole model leaves out."""
        count, number = self.config.layer_count, layer_number(name)
        is_beyond = count is not None and number is not None and number >= count
        return is_prediction_head(name) or (is_beyond and is_decoder(name))

    def require_experts(self) -> None:
        """Raises for a dense model, or for a naming that is not known."""
        if self.layers:
            return
        likely = next((name for name in self.files.names if "expert" in name), None)
        why = f": {likely} is not named like an expert's projection" if likely else ""
        raise CheckpointError(
            f"{self.files.path} has no tensors named like layers.N.*.experts.*, "
            f"or like any other routed experts that we know{why}"
        )

    def prefixes_of(self, layer: int | str) -> list[str]:
        """The prefixes that a `layer` argument may stand for."""
        if isinstance(layer, str):
            return [layer] if layer in self.layers else []
        return [
            prefix for prefix in self.layers if layer_number(prefix) == layer and is_decoder(prefix)
        ]

    def find_prefix(self, layer: int | str) -> str:
        """The one prefix that a `layer` argument stands for."""
        self.require_experts()
        first, *_, last = [*self.layers, *self.layers]
        found = self.prefixes_of(layer)
        if len(found) > 1:
            raise ValueError(f"layer {layer} could be {alternatives(found)}; pass one as layer=")
        if found:
            return found[0]
        hint = self.unindexed_hint
        if isinstance(layer, str):
            raise ValueError(f"layer must be an int or a prefix like {first}, got {layer!r}{hint}")
        others = first if first == last else f"{first} to {last}"
        raise CheckpointError(
            f"layer {layer} has no experts in {self.files.path}, which has {others}{hint}"
        )


def find_experts(path: str | os.PathLike[str], layer: int | str) -> Experts:
    """Finds a layer's experts by number or prefix. Files outside the index are searched last."""
    layer = layer if isinstance(layer, str) else check_int("layer", layer, 0)
    checkpoint = Checkpoint(path)
    for file in () if checkpoint.prefixes_of(layer) else checkpoint.files.unindexed:
        with suppress(CheckpointError):
            if (outside := Checkpoint(file)).prefixes_of(layer):
                checkpoint = outside
                break
    return checkpoint.experts(checkpoint.find_prefix(layer))
