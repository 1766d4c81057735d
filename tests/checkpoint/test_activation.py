"""Whatever a config says of the experts' activation is applied, or refused by name."""

import pytest

from moe_gemm import GELU, GeGLU, ReLU2, SiLU, SiTU, StepSwiGLU, SwiGLU
from tests.checkpoint.folders import SILU, load, per_expert, save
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
    ("config", "activation"),
    [
        (None, SwiGLU()),
        ({"swiglu_limits": [0, 0, 0, 0.5]}, StepSwiGLU(0.5)),
        ({"swiglu_limit": 0.5}, SwiGLU(limit=0.5)),
    ],
)
def test_an_unstated_activation_is_assumed_aloud_with_its_limit(case, folder, config, activation):
    save(folder, per_expert(case.matrices), config)
    with pytest.warns(UserWarning, match="no hidden_act.*SwiGLU"):
        assert load(folder).activation == activation
    assert load(folder, activation=GeGLU()).activation == GeGLU()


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
