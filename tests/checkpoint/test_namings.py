"""Where a checkpoint keeps its experts, what may lie among them, and what `check` lets pass."""

import json
import re
import time

import pytest
import torch

from tests.checkpoint.folders import (
    LEAVES,
    PREFIX,
    SILU,
    assert_holds,
    compressed_tensors,
    join,
    load,
    modelopt,
    per_expert,
    save,
)


@pytest.mark.parametrize(
    ("template", "leaves"),
    [
        ("model.layers.3.moe.experts.{expert}.{leaf}", LEAVES),
        ("model.layers.3.moe.{leaf}.experts.{expert}", LEAVES),
        ("model.layers.3.mlp.experts.{leaf}.{expert}", LEAVES),
        ("model.layers.3.mlp.experts.expert_{expert}.{leaf}", LEAVES),
        ("model.layers.3.mlp.local_experts.{expert}.{leaf}", LEAVES),
        ("transformer.blocks.3.ffn.experts.{expert}.{leaf}", ("w1", "w3", "w2")),
    ],
)
def test_the_experts_number_may_be_anywhere(case, folder, check, template, leaves):
    tensors = {}
    for leaf, stack in zip(leaves, case.matrices, strict=True):
        for expert in range(5):
            tensors |= modelopt(template.format(expert=expert, leaf=leaf), stack[expert])
    assert_holds(load(save(folder, tensors), ep_rank=1, ep_size=2), case.matrices, slice(3, 5))
    assert not check(folder)[0]


def test_stacks_need_no_experts_in_their_name(case, folder, check):
    tensors = {"model.layers.3.moe.gate.weight": torch.ones(5, 64)}
    for leaf, stack in zip(LEAVES, case.matrices, strict=True):
        tensors |= modelopt(f"model.layers.3.moe.{leaf}", stack)
        tensors |= modelopt(f"model.layers.3.share_expert.{leaf}", stack[0])
    assert_holds(load(save(folder, tensors)), case.matrices)
    assert not check(folder)[0]


@pytest.mark.parametrize("stem", ["{}", "{}.experts.{{}}", "experts.{{}}.{}"])
def test_granites_names(case, folder, stem):
    gate, up, down = stacks = [matrix.dequantize().bfloat16() for matrix in case.matrices]
    tensors = {"model.layers.3.shared_mlp.input_linear.weight": join(gate, up)[0]}
    for leaf, stack in {"input_linear": join(gate, up), "output_linear": down}.items():
        name = f"model.layers.3.block_sparse_moe.{stem.format(leaf)}.weight"
        tensors |= (
            {name.format(e): m for e, m in enumerate(stack)} if "{" in name else {name: stack}
        )
    state = load(save(folder, tensors)).state_dict()
    for kind, stack in zip(("gate", "up", "down"), stacks, strict=True):
        assert torch.equal(state[f"{kind}.weight"], stack)


@pytest.mark.parametrize(
    "name",
    [
        "e_score_correction_bias",
        "expert_bias",
        "gate.weight",
        "2.up_proj.input_global_scale",
        "2.up_proj.activation_scale",
        "2.up_proj.weight_quantizer._amax",
        "2.up_proj.weight_shape",
    ],
)
def test_a_harmless_tensor_may_lie_among_the_experts(case, folder, check, name):
    save(folder, per_expert(case.matrices) | {f"{PREFIX}.{name}": torch.ones(1)})
    assert_holds(load(folder), case.matrices)
    assert not check(folder)[0]


@pytest.mark.parametrize(
    "name", ["per_expert_scale", "2.act_fn.alpha", "2.up_proj.lora_A.weight", "2.up_proj.scale"]
)
def test_one_that_could_change_the_result_may_not(case, folder, assert_refused, name):
    save(folder, per_expert(case.matrices) | {f"{PREFIX}.{name}": torch.ones(1)})
    assert_refused(folder, f"{PREFIX}.{name} is no.* could change the result")


@pytest.mark.parametrize("form", [modelopt, compressed_tensors])
def test_a_weight_only_export_passes_with_a_note(case, folder, check, form):
    tensors = {n: t for n, t in per_expert(case.matrices, form).items() if "input" not in n}
    faults, out = check(save(folder, tensors))
    assert not faults
    assert re.search("note: .* no input scales", out)


@pytest.mark.parametrize("prefix", ["mtp.layers.0.mlp.experts", "model.layers.4.mlp.experts"])
def test_a_fault_in_a_part_that_is_never_loaded_is_a_note(case, folder, check, prefix):
    head = per_expert(case.matrices, prefix=prefix)
    del head[lost := f"{prefix}.1.up_proj.weight_scale"]
    faults, out = check(
        save(folder, per_expert(case.matrices) | head, SILU | {"num_hidden_layers": 4})
    )
    assert not faults
    assert re.search(f"note: a prediction head.*{lost} is missing", out)


def test_a_file_outside_the_index_is_searched_and_named(case, folder, check):
    save(folder, per_expert(case.matrices, prefix=PREFIX.replace("3", "4")))
    (folder / "model.safetensors").rename(folder / "mtp.safetensors")
    save(folder, per_expert(case.matrices), shard_of=lambda _: 0)
    assert_holds(load(folder, 4), case.matrices)
    assert "note: mtp.safetensors is not in the index" in check(folder)[1]
    with pytest.raises(ValueError, match=r"the index leaves out mtp\.safetensors"):
        load(folder, 5)


@pytest.mark.parametrize("count", [8, 10**9])
def test_a_wrong_count_in_the_config_is_one_fault_at_once(case, folder, check, count):
    prefixes = [PREFIX.replace("3", str(layer)) for layer in range(3)]
    tensors = {n: t for p in prefixes for n, t in per_expert(case.matrices, prefix=p).items()}
    save(folder, tensors)
    (folder / "config.json").write_text(json.dumps(SILU | {"num_local_experts": count}))
    start = time.process_time()
    (fault,) = check(folder)[0]
    assert f"config.json: num_local_experts is {count}" in fault
    assert time.process_time() - start < 5
