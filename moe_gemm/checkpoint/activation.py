"""The experts' activation, from a config. Every key that bears on it is applied or refused."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from moe_gemm._checks import alternatives
from moe_gemm.checkpoint.config import LayerConfig
from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.model_types import fixed_activation
from moe_gemm.ops.activations import GELU, Activation, GeGLU, ReLU2, SiLU, SiTU, StepSwiGLU, SwiGLU

_NAME_KEYS = (
    "mlp_hidden_act",
    "hidden_activation",
    "hidden_act",
    "activation_function",
    "ffn_act_fn",
    "dense_act_fn",
    "activation_type",
    "activation",
    "act_fn",
)
_EXPERTS_NAME_KEY = re.compile(r"(moe|experts?)_(mlp_|hidden_)?act(ivation)?(_fn|_function|_type)?")
_GATE_KEYS = ("gated_linear_unit", "is_gated_act", "gated_mlp", "use_gated_mlp", "use_glu")
_LATE_LIMIT_KEYS = ("swiglu_limits", "expert_swiglu_limit_list")
_GATE_CAP_KEYS = ("activation_situ_beta", "situ_beta", "mlp_gate_softcap")
_UP_CAP_KEYS = ("activation_situ_linear_beta", "situ_linear_beta", "mlp_up_softcap")

# The words by which a key that we do not know shows that it could change the activation.
_FUNCTION_WORDS = {"swiglu", "geglu", "glu", "situ", "silu", "gelu", "relu", "relu2", "swish"}
_PLACE_WORDS = {"act", "activation", "mlp", "ffn", "moe", "expert", "experts", "gate", "up"}
_CHANGE_WORDS = {
    *("limit", "clamp", "clip", "cap", "softcap", "softcapping", "bound", "alpha", "beta"),
    *("slope", "offset", "shift", "sparsity", "multiplier", "clamping", "clipping"),
}
_FILLER_WORDS = {"hidden", "value", "val", "max", "min", "list", "use"}
_ELSEWHERE_WORDS = {
    *("share", "shared", "dense", "router", "routing", "loss", "aux", "attn", "attention"),
    *("vision", "audio", "projector", "mtp", "layernorm", "norm", "factor", "kda", "mamba"),
}


class _Keys:
    """A layer's config, which notes the keys that have been applied."""

    def __init__(self, config: LayerConfig) -> None:
        self._config, self._applied = config, set[str]()

    def take(self, *keys: str, default: Any = None) -> Any:
        """The value of the first key that has one. A null overrides the default."""
        key = self._config.first(keys)
        if key is None:
            return self._config.values.get(keys[0], default)
        value = self._config.values[key]
        if isinstance(value, list) and value:
            raise ValueError(f"{key} is {value}, which has no value for layer {self._config.layer}")
        self._applied |= {other for other in keys if self._config.values.get(other) == value}
        return value

    def unapplied(self) -> Iterator[tuple[str, Any]]:
        """The keys that seem to change the activation. A zero turns such a setting off."""
        for key, value in self._config.values.items():
            if value and key not in self._applied and _bears_on_activation(key, value):
                yield key, value


def _bears_on_activation(key: str, value: Any) -> bool:
    words = {word.removesuffix("s") for word in key.lower().split("_")} | {*key.lower().split("_")}
    if words & _ELSEWHERE_WORDS or key.endswith("layer_offset"):
        return False
    if words & _CHANGE_WORDS:
        is_bare = all(w.removesuffix("s") in _CHANGE_WORDS | _FILLER_WORDS for w in words)
        return is_bare or bool(words & (_FUNCTION_WORDS | _PLACE_WORDS))
    names_function = bool(words & (_FUNCTION_WORDS | {"act", "activation"}))
    return names_function and type(value) in (int, float, dict) and "dropout" not in words


def _swiglu(keys: _Keys, base: SwiGLU = SwiGLU()) -> Activation:
    if late_limit := keys.take(*_LATE_LIMIT_KEYS):
        return StepSwiGLU(late_limit)
    if base == SwiGLU() and keys.take(*_GATE_CAP_KEYS):
        return _situ(keys)
    if keys.take("swiglu_alpha") not in (None, 0, 1):
        base = _GPT_OSS
    return SwiGLU(
        keys.take("swiglu_limit", default=base.limit) or None,
        keys.take("swiglu_alpha") or base.alpha,
        keys.take("swiglu_beta", default=base.beta) or 0.0,
    )


def _situ(keys: _Keys) -> Activation:
    return SiTU(keys.take(*_GATE_CAP_KEYS) or 1.0, keys.take(*_UP_CAP_KEYS) or None)


_GPT_OSS = SwiGLU(limit=7.0, alpha=1.702, beta=1.0)
_SILU_NAMES = ("silu", "swish")
_ERF_NAMES = ("gelu", "gelu_python")
_TANH_NAMES = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate")
_GATED: dict[str, Callable[[_Keys], Activation]] = {
    **dict.fromkeys((*_SILU_NAMES, "swiglu"), _swiglu),
    "swigluoai": lambda keys: _swiglu(keys, _GPT_OSS),
    "situ": _situ,
    "quick_gelu": lambda _: SwiGLU(alpha=1.702),
    **dict.fromkeys(_ERF_NAMES, lambda _: GeGLU(approximate="none")),
    **dict.fromkeys(_TANH_NAMES, lambda _: GeGLU()),
}
_UNGATED: dict[str, Activation] = {
    "relu2": ReLU2(),
    **dict.fromkeys(_SILU_NAMES, SiLU()),
    **dict.fromkeys(_ERF_NAMES, GELU(approximate="none")),
    **dict.fromkeys(_TANH_NAMES, GELU(approximate="tanh")),
}
_ADVICE = "Pass activation= to use one of ours in its place"


def read_activation(
    config: LayerConfig, model_types: tuple[str, ...], has_gates: bool
) -> Activation:
    """The activation that a config states. It may not fit the tensors, which the caller checks."""
    keys = _Keys(config)
    key, name = _stated_name(config, model_types)
    if name is None:
        why = "names no activation" if config.path.exists() else "is missing"
        raise CheckpointError(
            f"{config.path} {why}, and the tensors do not tell what the experts compute. "
            "Pass activation=, or state hidden_act there"
        )
    try:
        keys.take(key)
        # Lost gates must not pass for a model with none, so the config must say that it has none.
        says_ungated = key == "mlp_hidden_act" or keys.take(*_GATE_KEYS) is False
        activation = _named(name, key, keys, says_ungated and not has_gates)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{config.path}: {error}") from None
    for other, value in keys.unapplied():
        raise CheckpointError(
            f"{config.path}: {other} is {value!r}, which could change the experts' activation, "
            f"and {activation} does not apply it. {_ADVICE}"
        )
    return activation


def _stated_name(config: LayerConfig, model_types: tuple[str, ...]) -> tuple[str, Any]:
    key = config.first([*filter(_EXPERTS_NAME_KEY.fullmatch, config.values), *_NAME_KEYS])
    name = config.values.get(key or "")
    if isinstance(name, dict) and name.keys() == {"name"}:
        name = name["name"]
    return key or "hidden_act", fixed_activation(model_types) or name


def _named(name: Any, key: str, keys: _Keys, is_ungated: bool) -> Activation:
    names = tuple(_GATED | _UNGATED)
    if name not in names:
        raise ValueError(f"{key} must be {alternatives(names)}, got {name!r}. {_ADVICE}")
    if name in _UNGATED and (is_ungated or name not in _GATED):
        return _UNGATED[name]
    return _GATED[name](keys)
