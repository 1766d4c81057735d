"""INT4 checkpoints that the real tools exported, through SGLang's loader."""

import json

import pytest

from tests.support.sglang.checkpoints import assert_serves, write
from tests.support.sglang.server import EXPORTS, OURS, Blocks, serve, start, tensors_in

# isort: split
from sglang.srt.layers.quantization import marlin_utils
from sglang.srt.layers.quantization.awq import awq

SYMMETRIC_GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 32,
    "sym": True,
    "desc_act": False,
}
CASES = {
    "compressed-tensors": ("qwen3_int4_llm_compressor", None),
    "with zero points": ("qwen3_uint4_llm_compressor", None),
    "AWQ": ("qwen3_awq", None),
    "GPTQ": ("qwen3_auto_round", SYMMETRIC_GPTQ),
}


@pytest.fixture(autouse=True)
def marlin(monkeypatch):
    """SGLang loads AWQ and GPTQ for Marlin, which needs a GPU and larger experts than these."""
    monkeypatch.setattr(marlin_utils, "_check_marlin_supported", lambda *_, **__: (True, None))
    monkeypatch.setattr(awq, "_is_cuda", True)
    monkeypatch.setattr(awq, "check_moe_marlin_supports_layer", lambda *_, **__: True)


def export(case, folder, tensors=None, **changes):
    name, quantization = CASES[case]
    config = json.loads((EXPORTS / name / "config.json").read_text())
    quantization = (quantization or config["quantization_config"]) | changes
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tensors = tensors or tensors_in(EXPORTS / name)
    return write(folder, tensors, EXPORTS / name, quantization_config=quantization, **heads)


@pytest.mark.parametrize("case", CASES)
def test_one_rank_and_a_partial_update(case, tmp_path, caplog):
    folder = export(case, tmp_path / "model")
    blocks, tensors = serve(folder), tensors_in(folder)
    assert_serves(blocks, folder)
    assert "(1 int4" in caplog.text
    some = {k.replace(".0.up_proj", ".1.up_proj"): v for k, v in tensors.items() if ".0.up_p" in k}
    assert some
    assert_serves(blocks.load(some), export(case, tmp_path / "new", tensors | some))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", ["tp", "ep"])
def test_a_second_rank(case, kind, tmp_path):
    folder = export(case, tmp_path / "model")
    blocks = serve(folder, f"{OURS} --tp-size 2 {'--ep-size 2' * (kind == 'ep')}", rank=1)
    assert_serves(blocks, folder, **{f"{kind}_rank": 1, f"{kind}_size": 2})


@pytest.mark.parametrize("change", [{"desc_act": True}, {"bits": 8}])
def test_act_order_and_other_widths_stay_with_sglang(change, tmp_path, caplog):
    start(export("GPTQ", tmp_path / "model", **change))
    assert type(Blocks().experts().quant_method).__name__ == "GPTQMarlinMoEMethod"
    assert "does not read the format that GPTQMarlinMoEScheme loads here" in caplog.text
