"""What a `model_type` settles about the experts where its config is silent."""

from collections.abc import Sequence
from typing import Any, TypeVar

Value = TypeVar("Value")

_FIXED_ACTIVATIONS = {
    **dict.fromkeys(("gpt_oss", "openai_privacy_filter", "minimax_m3"), "swigluoai"),
    "lfm2_moe": "silu",
    "ergo": "relu2",
}
"""By how `model_type` starts. These models' code pays no heed to `hidden_act`."""

_BIASED = ("gpt_oss", "openai_privacy_filter")

_SILU = {"act_fn": "silu"}
"""This is the last key in which a name is looked for, so any that the config states wins."""
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    **{start: {**_SILU, "swiglu_limit": 10.0} for start in ("deepseek_v4", "glm5_next", "hy_v4")},
    **{
        start: {"hidden_activation": "gelu_pytorch_tanh"} for start in ("gemma4", "diffusion_gemma")
    },
    "inkling2": {**_SILU, "mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0},
    "nemotron_h": {"mlp_hidden_act": "relu2"},
}
"""By how `model_type` starts: the defaults of its config class that bear on the activation."""

_SILU_TYPES = """
    afmoe aria axk1 axk2 bailing_hybrid beam cohere2_moe dbrx deepseek_ocr2 deepseek_v2 deepseek_v3
    deepseek_v32 dots1 dots3_note ernie4_5_moe ernie4_5_vl_moe exaone_moe flex_olmo flint glm4_moe
    glm4_moe_lite glm4v_moe glm_moe_dsa granitemoe granitemoe_swa granitemoehybrid granitemoeshared
    hunyuan_v1_moe hy_v3 inkling inkling_mm_model jamba jetmoe kimi_k2 kimi_linear kolibri1
    kolibri1_1 laguna lara_mini llama4 longcat_flash mellum mimo_v2_flash minicpm5_moe minimax
    minimax_m2 mistral4 mistral_large4 mixtral muse_spark olmoe phimoe qwen2_moe qwen3_5_moe
    qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_exp qwen4_moe solar_open step3p5 step3p7
    unlimited_ocr zaya
"""
"""Their default is plain SiLU. These are whole names, since a successor may add a limit."""


def _by_start(table: dict[str, Value], model_types: Sequence[str]) -> Value | None:
    found = (table[start] for name in model_types for start in table if name.startswith(start))
    return next(found, None)


def has_biases(model_types: Sequence[str]) -> bool:
    """Whether the model's experts have biases, which no key of a config states."""
    return any(name.startswith(_BIASED) for name in model_types)


def fixed_activation(model_types: Sequence[str]) -> str | None:
    """The name of the activation that the model's code uses, whatever its config says."""
    return _by_start(_FIXED_ACTIVATIONS, model_types)


def activation_defaults(model_types: Sequence[str]) -> dict[str, Any]:
    """The values of the activation's keys that a config leaves out. An unknown type has none."""
    if own := _by_start(_OWN_DEFAULTS, model_types):
        return own
    is_silu = any(name.removesuffix("_text") in _SILU_TYPES.split() for name in model_types)
    return _SILU if is_silu else {}
