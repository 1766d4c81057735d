"""What a checkpoint's JSON files say about its experts."""

from pathlib import Path
from typing import Any

from moe_gemm._checks import alternatives
from moe_gemm.checkpoint.files import CheckpointError, read_json
from moe_gemm.ops.activations import Activation, GeGLU, ReLU2, SwiGLU

_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act")
_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")
_SWIGLU_NAMES = ("silu", "swish", "swiglu", "swigluoai")
_OTHER_ACTIVATIONS: dict[str, Activation] = {
    "gelu_pytorch_tanh": GeGLU(),
    "gelu_new": GeGLU(),
    "gelu_fast": GeGLU(),
    "relu2": ReLU2(),
}
# Per layer, and applied after the sigmoid, which `SwiGLU` cannot express.
_LATE_LIMIT_KEYS = ("swiglu_limits", "expert_swiglu_limit_list")
_GPT_OSS = SwiGLU(limit=7.0, alpha=1.702, beta=1.0)
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    section = parent.get(key)
    return section if isinstance(section, dict) else {}


def _groups(parent: dict[str, Any]) -> list[dict[str, Any]]:
    groups = _section(parent, "config_groups")
    return [_section(groups, name) for name in groups]


class Config:
    """`config.json` and ModelOpt's `hf_quant_config.json`. Either may be absent."""

    def __init__(self, folder: Path) -> None:
        self.path, modelopt = folder / "config.json", folder / "hf_quant_config.json"
        whole = read_json(self.path) if self.path.exists() else {}
        self._model = whole | _section(whole, "llm_config") | _section(whole, "text_config")
        self._quantization = _section(self._model, "quantization_config")
        if modelopt.exists():
            self._quantization = self._quantization | _section(read_json(modelopt), "quantization")
        self._refuse_run_time_transforms()

    def _first(self, keys: tuple[str, ...]) -> tuple[str, Any]:
        present = (key for key in keys if self._model.get(key) is not None)
        key = next(present, keys[-1])
        return key, self._model.get(key)

    def _refuse_run_time_transforms(self) -> None:
        for group in _groups(_section(self._quantization, "transform_config")):
            for use in group.get("apply") or ():
                if isinstance(use, dict) and use.get("location") not in _FOLDED_TRANSFORMS:
                    raise CheckpointError(
                        f"{self.path}: transform_config rotates activations of "
                        f"{use.get('targets')} at run time, which is not supported"
                    )

    @property
    def model_type(self) -> str | None:
        """As transformers names it."""
        return self._model.get("model_type")

    @property
    def num_experts(self) -> int | None:
        """E, if stated."""
        key, count = self._first(_EXPERT_COUNT_KEYS)
        if count is not None and (type(count) is not int or count < 1):
            raise CheckpointError(f"{self.path}: {key} must be a positive integer, got {count!r}")
        return count

    @property
    def promises_input_scales(self) -> bool:
        """Whether the producer says that it calibrated 4-bit activations."""
        inputs = [_section(group, "input_activations") for group in _groups(self._quantization)]
        return self._quantization.get("quant_algo") == "NVFP4" or any(
            scheme.get("num_bits") == 4 and scheme.get("dynamic") is not True for scheme in inputs
        )

    def activation(self, layer: int) -> Activation | None:
        """The experts' activation, if stated."""
        key, name = self._first(_ACTIVATION_KEYS)
        if name in _SWIGLU_NAMES or self.model_type == "gpt_oss":
            return self._swiglu(name, layer)
        if name is not None and name not in tuple(_OTHER_ACTIVATIONS):
            raise CheckpointError(
                f"{self.path}: {key} must be {alternatives([*_SWIGLU_NAMES, *_OTHER_ACTIVATIONS])}"
                f", got {name!r}. Pass activation= to use one of ours in its place"
            )
        return _OTHER_ACTIVATIONS.get(name)

    def _swiglu(self, name: str | None, layer: int) -> SwiGLU:
        key, limits = self._first(_LATE_LIMIT_KEYS)
        if isinstance(limits, list) and any(limits[layer : layer + 1]):
            raise CheckpointError(
                f"{self.path}: {key} clamps layer {layer} after the sigmoid, which is not "
                "supported. Pass activation= to use one of ours in its place"
            )
        is_gpt_oss = name == "swigluoai" or self.model_type == "gpt_oss"
        base = _GPT_OSS if is_gpt_oss or self._model.get("swiglu_alpha") else SwiGLU()
        try:
            return SwiGLU(
                self._model.get("swiglu_limit", base.limit) or None,
                self._model.get("swiglu_alpha") or base.alpha,
                self._model.get("swiglu_beta", base.beta),
            )
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{self.path}: {error}") from None
