"""What users of any torch module expect, of `Linear`, `Router` and `MoEBlock`."""

import copy
import pickle

import pytest
import torch

from moe_gemm import FusedMoE, Linear, MoEBlock, Router, quantize_nvfp4


def random(*shape):
    return torch.randn(shape).bfloat16() / 8


def router():
    return Router(random(4, 32), 2, scoring="sigmoid", selection_bias=torch.rand(4))


def block(convert):
    def matrices(*experts):
        return [convert(random(*experts, *shape)) for shape in [(16, 32), (16, 32), (32, 16)]]

    experts = FusedMoE(*matrices(4))
    return MoEBlock(router(), experts, shared_experts=matrices(), shared_gate=random(1, 32))


MAKERS = {
    "bf16 linear": lambda: Linear(random(8, 32), random(8)),
    "nvfp4 linear": lambda: Linear(quantize_nvfp4(random(8, 32)), random(8)),
    "router": router,
    "bf16 block": lambda: block(torch.clone),
    "nvfp4 block": lambda: block(quantize_nvfp4),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_copies_outlive_the_original(make):
    module, x = make(), random(5, 32)
    expected, copies = module(x), [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    module.load_state_dict(make().state_dict())
    for each in copies:
        assert_same(each(x), expected)


def test_one_built_in_inference_mode_is_reloaded_outside_it(make):
    source, x = make(), random(5, 32)
    with torch.inference_mode():
        module = make()
        module.warmup(8)
    module.load_state_dict(source.state_dict())
    assert_same(module(x), source(x))


def test_autocast_changes_nothing(make):
    module, x = make(), random(5, 32)
    with torch.autocast("cpu", torch.float16):
        out = module(x)
    assert_same(out, module(x))


def test_it_is_exported(make):
    module, x = make(), random(5, 32)
    assert_same(torch.export.export(module, (x,)).module()(x), module(x))


def test_assigned_biases_keep_the_dtype_that_the_kernels_read(make):
    module = make()
    before = module.state_dict()
    halved = {name: t.half() if name.endswith("bias") else t for name, t in before.items()}
    module.load_state_dict(halved, assign=True)
    assert [t.dtype for t in module.state_dict().values()] == [t.dtype for t in before.values()]
