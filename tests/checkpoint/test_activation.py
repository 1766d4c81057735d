"""Whatever a config says of the experts' activation is applied, or refused by name."""

import pytest

from moe_gemm import GELU, GeGLU, ReLU2, SiLU, SiTU, StepSwiGLU, SwiGLU
from tests.checkpoint.folders import EXPORTS, SILU, load, per_expert, read_all, save
from tests.support import cases

GPT_OSS = {"model_type": "gpt_oss", "hidden_act": "silu"}


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        (SILU, SwiGLU()),
        (SILU | {"swiglu_limit": 1}, SwiGLU(limit=1)),
        (SILU | {"swiglu_limit": 0, "swiglu_limits": [7, 7, 7, 0]}, SwiGLU()),
        (SILU | {"swiglu_limits": [0, 0, 0, 0.5]}, StepSwiGLU(0.5)),
        (SILU | {"swiglu_limits_shared": [7] * 4, "final_logit_softcapping": 30}, SwiGLU()),
        (SILU | {"router_aux_loss_coef": 0.1, "activation_dropout": 0.1}, SwiGLU()),
        ({"model_type": "qwen3_moe"}, SwiGLU()),
        ({"model_type": "jetmoe", "activation_function": "gelu_new"}, GeGLU()),
        ({"model_type": "step3p5", "swiglu_limits": [0, 0, 0, 0.5]}, StepSwiGLU(0.5)),
        ({"model_type": "glm5_next", "text_config": {"hidden_act": "silu"}}, SwiGLU(limit=10)),
        ({"model_type": "deepseek_v4", "swiglu_limit": None}, SwiGLU()),
        ({"model_type": "inkling2_text", "mlp_up_softcap": 3}, SiTU(4, 3)),
        ({"model_type": "gemma4_text"}, GeGLU()),
        (GPT_OSS, SwiGLU(7, 1.702, 1)),
        ({"hidden_act": "swigluoai", "swiglu_alpha": 2, "swiglu_limit": 3}, SwiGLU(3, 2, 1)),
        ({"hidden_act": "silu", "text_config": {"hidden_activation": "gelu_new"}}, GeGLU()),
        ({"hidden_act": "gelu"}, GeGLU(approximate="none")),
        ({"hidden_act": "gelu", "moe_hidden_act": "silu"}, SwiGLU()),
        ({"hidden_act": "situ", "activation_situ_beta": 0.5}, SiTU(0.5, None)),
        ({"hidden_act": "situ", "situ_beta": 4, "situ_linear_beta": 0.5}, SiTU(4, 0.5)),
        ({"mlp_hidden_act": "relu2"}, ReLU2()),
        ({"mlp_hidden_act": "silu"}, SiLU()),
        ({"hidden_act": "gelu", "gated_linear_unit": False}, GELU(approximate="none")),
    ],
)
def test_the_activation_comes_from_the_config(folder, check, config, activation):
    case = cases.Random("cpu", 3, 32, 32, activation)
    layer = load(save(folder, per_expert(case.matrices), config))
    assert layer.activation == activation
    case.check(layer, case.inputs(5))
    assert str(activation) in check(folder)[1]


@pytest.mark.parametrize(
    "config", [None, {}, {"swiglu_limit": 0.5}, {"model_type": "qwen9_moe"}, {"hidden_act": None}]
)
def test_an_unstated_activation_is_not_guessed(case, folder, assert_refused, config):
    save(folder, per_expert(case.matrices), config)
    assert_refused(folder, r"config.json (is missing|names no activation).* Pass activation=")
    assert load(folder, activation=GeGLU()).activation == GeGLU()


def test_gpt_oss_tensors_do_not_pass_for_plain_silu(folder):
    save(folder, read_all(EXPORTS / "gpt_oss_mxfp4"), {"hidden_act": "silu", "swiglu_limit": 7})
    with pytest.raises(ValueError, match=r"stored as GPT-OSS's.* Pass activation="):
        load(folder, 0)
    assert load(folder, 0, activation=SwiGLU()).activation == SwiGLU()


@pytest.mark.parametrize(
    "config",
    [
        SILU | {"activation_clamp": 7},
        SILU | {"ffn_softcap": 30.0},
        SILU | {"expert_act_alpha": [1, 1, 1, 2]},
        SILU | {"activation_sparsity_pattern": [0.95] * 4},
        SILU | {"swiglu_limits": [7] * 4, "swiglu_alpha": 1.702},
        {"hidden_act": "gelu", "swiglu_limit": 7},
        {"hidden_act": "situ", "swiglu_limits": [7] * 4},
    ],
    ids=lambda config: [*config][-1],
)
def test_a_key_that_is_not_applied_is_refused_by_name(case, folder, assert_refused, config):
    save(folder, per_expert(case.matrices), config)
    assert_refused(
        folder, f"config.json: {[*config][-1]} is .* could change the experts' activation"
    )
    assert load(folder, activation=SwiGLU()).activation == SwiGLU()


def test_a_list_of_limits_must_reach_the_layer(case, folder, assert_refused):
    save(
        folder, per_expert(case.matrices), SILU | {"swiglu_limits": [0, 7], "num_hidden_layers": 4}
    )
    assert_refused(folder, "config.json: swiglu_limits .* layer 3")
