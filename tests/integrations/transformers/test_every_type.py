"""Every type of MoE model in transformers gives its logits, or is refused with a short reason."""

import json
import re
from unittest import mock

import pytest
import torch

from moe_gemm import FusedMoE, load_pretrained
from moe_gemm.checkpoint.activation import read_activation
from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.description import describe_layers
from moe_gemm.checkpoint.model_types import activation_defaults
from moe_gemm.integrations.transformers.sites import find_sites
from tests.support.cases import ROOT

transformers = pytest.importorskip("transformers")
from tests.integrations.transformers.moe_types import auto_class, moe_types, shrunk, tiny_model  # noqa: E402

REFUSED = ("doge", "nllb-moe", "switch_transformers")
QUICK = ("granitemoe", "laguna", "llama4_text", "qwen3_vl_moe", "step3p5")
INCOMPLETE = (
    *("gemma4", "diffusion_gemma", "dots1", "deepseek_v2", "deepseek_ocr2", "dbrx", "lfm2_moe"),
    *("hunyuan_v1_moe", "qwen3_omni_moe", "qwen4_exp"),
)
"""The default configs of these types build no model with experts, so their tiny ones stand in."""
TOKENS = torch.randint(3, 60, (2, 12), generator=torch.Generator().manual_seed(0))


def logits_of(model):
    torch.manual_seed(0)  # a diffusion model starts from random tokens
    decoder = getattr(model, "thinker", model)
    return decoder(input_ids=TOKENS, use_cache=False).logits.flatten(0, 1).double()


def median_error(logits, expected):
    """Any rounding can flip a near-tie in a router, which changes a few tokens altogether."""
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())


def saved_model(model_type, folder):
    """Its experts are made large, so that they count in the logits and reach any limit."""
    model = tiny_model(model_type)
    for name, tensor in model.named_parameters():
        if re.search(r"\.(experts\.(?!post)|(in|out)put_linear)", name) and "shared" not in name:
            tensor.normal_(0, 0.15)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in moe_types()],
)
@torch.no_grad()
def test_it_matches_transformers_or_is_refused(folder, check, model_type):
    theirs = saved_model(model_type, folder)
    faults, _ = check(folder)
    if model_type in REFUSED:
        with pytest.raises(ValueError, match="has no experts that a FusedMoE can replace") as error:
            load_pretrained(folder, device="cpu")
        assert len(str(error.value).replace(str(folder), "")) < 200
        assert faults
        return
    assert not faults
    ours, their_logits = load_pretrained(folder, device="cpu"), logits_of(theirs)
    expected = logits_of(theirs.float())
    error = median_error(logits_of(ours), expected)
    assert error < 2 * median_error(their_logits, expected), "as near as transformers' bfloat16"
    for layer in (module for module in ours.modules() if isinstance(module, FusedMoE)):
        layer.register_forward_hook(lambda _, arguments, out: out.roll(1, -1))
    assert median_error(logits_of(ours), expected) > max(5 * error, 0.03), "the experts must count"


def test_a_config_that_states_only_its_type_gets_that_types_activation(tmp_path):
    def activation(values):
        (tmp_path / "config.json").write_text(json.dumps(values))
        config = Config(tmp_path)
        return read_activation(config.of_layer("layers.0.experts"), config.model_types, True)

    known = [name for name in moe_types() if name not in REFUSED and activation_defaults([name])]
    assert len(known) > 60
    for name in known:
        whole = json.loads(transformers.AutoConfig.for_model(name).to_json_string(use_diff=False))
        with mock.patch("moe_gemm.checkpoint.config.activation_defaults", return_value={}):
            expected = activation(whole)
        assert activation({"model_type": name}) == expected, name


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in moe_types()
        if name not in (*REFUSED, "ernie4_5_vl_moe")  # whose two banks need --intermediate_size
    ],
)
def test_its_config_alone_describes_its_experts(tmp_path, model_type):
    config = transformers.AutoConfig.for_model(model_type)
    sizes = shrunk(config) if model_type.startswith(INCOMPLETE) else {}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        sites = find_sites(auto_class(model_type).from_config(config)).values()
    for layer in describe_layers(Config(tmp_path), {}, None, None):
        model = layer.model
        facts = (model.num_experts, model.hidden_size, model.intermediate_size), model.biased
        alike = [site for site in sites if (tuple(site.sizes), site.has_bias) == facts]
        assert any(site.computes(model.activation) for site in alike)


def test_the_docs_list_the_few_that_are_refused():
    section = (
        (ROOT / "docs/guide/transformers.md")
        .read_text()
        .partition("## Models")[2]
        .split("\n## ")[0]
    )
    listed = re.findall(r"`([\w-]+)`", "".join(re.findall(r"^\|[^|]*", section, re.MULTILINE)))
    assert sorted(listed) == sorted(REFUSED)
    assert len(REFUSED) <= 6
