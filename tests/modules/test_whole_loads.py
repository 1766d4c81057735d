"""A `load_state_dict` that raises changes nothing, in any module."""

import pytest
import torch
from torch import distributed

from moe_gemm import FusedMoE, Linear, MoEBlock, ParallelMoE, Router, quantize_fp8, quantize_nvfp4

H = 128


def layer(**options):
    weights = (quantize_fp8(torch.randn(2, H, H)) for _ in range(3))
    return FusedMoE(*weights, **options)


def router():
    return Router(torch.randn(2, H), 1, bias=torch.randn(2), selection_bias=torch.randn(2))


def block(experts=None):
    shared = [quantize_nvfp4(torch.randn(H, H)) for _ in range(3)]
    return MoEBlock(
        router(), experts or layer(), shared_experts=shared, shared_gate=torch.randn(1, H)
    )


MODULES = {
    "layer": lambda: layer(biases=tuple(torch.randn(3, 2, H))),
    "router": router,
    "linear": lambda: Linear(torch.randn(8, H), torch.randn(8)),
    "quantised linear": lambda: Linear(quantize_nvfp4(torch.randn(8, H)), torch.randn(8)),
    "block": block,
    "parallel": lambda: ParallelMoE(layer(), "TEP"),
    "parallel block": lambda: block(ParallelMoE(layer(), "TEP")),
}
SPOILERS = {
    "meta": lambda tensor: tensor.to("meta"),
    "shape": lambda tensor: tensor.new_zeros(3, 5, 7, 11),
    "no tensor": lambda _: "text",
    "sparse": lambda tensor: torch.zeros(tensor.shape).to_sparse(),
}


@pytest.fixture(params=MODULES)
def make(request):
    torch.manual_seed(0)
    if is_parallel := "parallel" in request.param:
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield MODULES[request.param]
    if is_parallel:
        distributed.destroy_process_group()


def contents(module):
    tensors = module.state_dict().values()
    return [tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors]


def assert_refused(module, state, match, **options):
    before = contents(module)
    with pytest.raises(RuntimeError, match=match):
        module.load_state_dict(state, **options)
    assert contents(module) == before


@pytest.mark.parametrize("how", SPOILERS)
def test_any_one_bad_entry_leaves_all_as_it_was(make, how):
    module, state = make(), make().state_dict()
    inside = torch.nn.Sequential(module)
    for key, tensor in state.items():
        spoilt = {**state, key: SPOILERS[how](tensor)}
        assert_refused(module, spoilt, "Error.s. in loading", strict=False)
        assert_refused(inside, {f"0.{k}": v for k, v in spoilt.items()}, "Error.s. in loading")


def test_a_missing_or_an_unexpected_key_leaves_all_as_it_was(make):
    module, source = make(), make()
    state = source.state_dict()
    for key in state:
        assert_refused(module, {k: v for k, v in state.items() if k != key}, f"Missing.*{key}")
    assert_refused(module, {**state, "other": torch.ones(1)}, 'Unexpected.*"other"')
    result = module.load_state_dict({**state, "other": torch.ones(1)}, strict=False)
    assert (result.unexpected_keys, contents(module)) == (["other"], contents(source))


def test_biases_are_never_dropped():
    state = MODULES["layer"]().state_dict()
    assert_refused(layer(), state, "built without one", strict=False)


def test_a_block_stays_where_it_was_if_its_experts_cannot_follow_the_router():
    state, module = block().state_dict(), block().to("meta")
    module.experts._wanted_backend = "cutedsl"
    with pytest.raises(RuntimeError, match="cutedsl"):
        module.load_state_dict(state, assign=True)
    assert module.router.weight.is_meta and module.router.bias.is_meta
    assert module(torch.zeros(1, H, dtype=torch.bfloat16, device="meta")).is_meta


def test_a_hook_may_still_rename_a_states_keys():
    module, source = router(), router()
    module.register_load_state_dict_pre_hook(lambda _, s, *__: s.update(weight=s.pop("old")))
    state = source.state_dict()
    state["old"] = state.pop("weight")
    module.load_state_dict(state)
    assert contents(module) == contents(source)
