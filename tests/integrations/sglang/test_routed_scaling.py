"""Each model's routed scaling factor counts exactly once, under every dispatcher."""

import ast
import inspect
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from moe_gemm.integrations.sglang import internals
from tests.support.sglang.deep_ep import LoneBuffer
from tests.support.sglang.server import EXPORTS, OURS, routed_tokens, start

# isort: split
from sglang.srt import models, runtime_context
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE as Layer
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_loader.utils import set_default_torch_dtype

BLOCKS = {
    "bailing_moe_v3": "BailingMoE",
    "deepseek_v2": "DeepseekV2MoE",
    "dots3_common.modeling": "Dots3MoE",
    "glm4_moe": "Glm4MoeSparseMoeBlock",
    "glm4_moe_lite": "Glm4MoeLiteSparseMoeBlock",
    "hunyuan_v4_flash": "HYV4FlashMoE",
    "kimi_k3": "KimiK3MoE",
    "kimi_linear": "KimiMoE",
    "llada2": "LLaDA2MoeSparseMoeBlock",
    "minicpm5": "MiniCPM5Moe",
    "nemotron_h": "NemotronHMoE",
}
"""The classes that give a factor to a layer which we take. The others scale by themselves."""
DECLINED = {"bailing_moe", "bailing_moe_linear", "beam", "ergo", "nemotron_shortcut", "sarvam_moe"}
DEEPEP = f"{OURS} --moe-a2a-backend deepep"
MODES = {"plain": (OURS, True), "normal": (DEEPEP, True), "low_latency": (DEEPEP, False)}
SYNONYMS = {
    64: "hidden_size intermediate_size",
    32: "moe_intermediate_size",
    4: "n_routed_experts num_experts vocab_size",
    2: "num_experts_per_tok num_experts_per_token",
    1: "n_group topk_group num_expert_group n_shared_experts num_shared_experts",
    "silu": "hidden_act",
    "relu2": "mlp_hidden_act",
    "sigmoid": "scoring_func score_function moe_router_activation_func",
    "noaux_tc": "topk_method",
    None: "activation_situ_beta activation_situ_linear_beta routed_expert_hidden_size swiglu_limit",
}
CONFIG = {name: value for value, names in SYNONYMS.items() for name in names.split()} | {
    "norm_topk_prob": True,
    "moe_renormalize": True,
    "moe_router_enable_expert_bias": True,
    "moe_shared_expert_intermediate_size": 32,
    "sandwich_norm": False,
    "mlp_bias": False,
    "use_bias": False,
}


pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")


@pytest.fixture(autouse=True)
def uncompiled_routers():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(autouse=True)
def link(monkeypatch):
    LoneBuffer(rank=0, ranks=1, experts=4).install(monkeypatch)
    # Nemotron's router asks for a float32 product, which only CUDA has.
    mm = torch.mm
    monkeypatch.setattr(
        torch, "mm", lambda a, b, out_dtype=None: mm(a.to(out_dtype), b.to(out_dtype))
    )


def block_of(name, factor, flags, **changes):
    """A model's own MoE block, with random weights that do not depend on the factor."""
    start(EXPORTS / "qwen3_modelopt", flags)
    runtime_context.get_parallel().override_permanently(moe_ep_group=MagicMock())
    block_class = getattr(import_module(f"{models.__name__}.{name}"), BLOCKS[name])
    config = SimpleNamespace(**CONFIG | changes, routed_scaling_factor=factor)
    arguments = {"config": config, "layer_id": 0, "layer_idx": 0, "quant_config": None}
    wanted = inspect.signature(block_class).parameters
    with set_default_torch_dtype(torch.bfloat16):
        block = block_class(**{k: v for k, v in arguments.items() if k in wanted}, prefix="mlp")
    torch.manual_seed(0)
    for key, parameter in sorted(block.named_parameters()):
        if key.startswith("shared"):
            parameter.data.zero_()
        elif parameter.is_floating_point():
            parameter.data.normal_(0, 1 / 8)
    assert type(block.experts.quant_method).__name__ == "MoeGemmMethod"
    return block


def output_of(block, is_prefill, monkeypatch):
    block.experts.quant_method.process_weights_after_loading(block.experts)
    set_is_extend_in_batch(is_prefill)
    batch = MagicMock(forward_mode=ForwardMode.EXTEND, num_token_non_padded=None)
    batch.moe_num_token_non_padded.return_value = None
    takes_batch = "forward_batch" in inspect.signature(block.forward).parameters
    x, module = routed_tokens(64)[0], inspect.getmodule(block)
    with monkeypatch.context() as patches, torch.no_grad():
        # On other devices than NVIDIA's, models scale the plain path's output themselves.
        if not hasattr(block, "device_module"):
            patches.setattr(module, "_is_cuda", True, raising=False)
        # Dots3 fails wherever symmetric memory is off.
        patches.setattr(module, "use_symmetric_memory", MagicMock(), raising=False)
        return block(x, *[batch] * takes_batch).float()


def assert_near(result, expected):
    assert (result - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("name", BLOCKS)
def test_every_dispatcher_gives_the_scaled_plain_output(name, monkeypatch):
    unscaled = output_of(block_of(name, 1.0, OURS), True, monkeypatch)
    for flags, is_prefill in MODES.values():
        block = block_of(name, 2.5, flags)
        assert block.experts.should_fuse_routed_scaling_factor_in_topk
        assert_near(output_of(block, is_prefill, monkeypatch), 2.5 * unscaled)


def test_a_fused_shared_expert_is_not_scaled(monkeypatch):
    fused = utils.SharedExpertsConfig(num_fused_shared_experts=1)
    monkeypatch.setattr(utils, "default_shared_experts_config", lambda _: fused)

    def output(factor, flags=OURS, is_prefill=True):
        block = block_of("deepseek_v2", factor, flags)
        assert block.experts.num_local_experts == 5
        return output_of(block, is_prefill, monkeypatch)

    once, twice = output(1.0), output(2.0)
    routed = twice - once
    assert (once - routed).norm() > routed.norm() / 2
    LoneBuffer(rank=0, ranks=1, experts=5).install(monkeypatch)
    for mode in MODES.values():
        assert_near(output(2.5, *mode), once + 1.5 * routed)


def test_a_hash_router_beside_a_fused_shared_expert_does_not_fold(monkeypatch):
    fused = utils.SharedExpertsConfig(num_fused_shared_experts=1)
    monkeypatch.setattr(utils, "default_shared_experts_config", lambda _: fused)
    flags = f'{OURS} --json-model-override-args {{"num_hash_layers":1}}'
    block = block_of("deepseek_v2", 2.5, flags, num_hash_layers=1)
    assert type(block.topk).__name__ == "HashTopK"
    assert not block.topk.apply_routed_scaling_factor_on_output


def test_an_unknown_model_with_a_factor_is_declined_under_deepep(caplog):
    start(EXPORTS / "qwen3_modelopt", DEEPEP)
    layer = Layer(4, 64, 32, 0, 2, params_dtype=torch.bfloat16, routed_scaling_factor=2.5)
    assert type(layer.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert "cannot tell whether this model applies its routed scaling factor" in caplog.text


def gives_a_factor_to_a_layer(node):
    keywords = {keyword.arg: keyword.value for keyword in getattr(node, "keywords", ())}
    factor = keywords.get("routed_scaling_factor")
    is_layer = {"num_experts", "hidden_size", "intermediate_size"} <= keywords.keys()
    return is_layer and factor is not None and not isinstance(factor, ast.Constant)


def test_no_model_of_sglangs_is_left_out():
    root, found = Path(models.__path__[0]), {}
    for file in root.rglob("*.py"):
        source = file.read_text()
        if "routed_scaling_factor=" in source and any(
            map(gives_a_factor_to_a_layer, ast.walk(ast.parse(source)))
        ):
            found[".".join(file.relative_to(root).with_suffix("").parts)] = source
    assert found.keys() - DECLINED == BLOCKS.keys()
    assert all(internals.FOLDING_FLAG in found[name] for name in BLOCKS)
