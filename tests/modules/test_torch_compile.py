"""The layer and the block under `torch.compile` and `torch.export`."""

import copy
import gc

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from moe_gemm import FusedMoE, Linear, quantize_nvfp4
from moe_gemm.formats.registry import FORMATS
from tests.support import reference
from tests.support.block_case import DEEPSEEK, RandomBlock
from tests.support.cases import Random, assert_all, uniform, uniform_inputs, uniform_matrices

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def scaled_layers(device, count):
    """Layer n gives 54 n."""
    return [FusedMoE(*uniform_matrices(device, n / 1024)) for n in range(1, count + 1)]


@pytest.mark.parametrize("device", DEVICES)
def test_the_ops_pass_opcheck(device):
    layer, (x, ids, weights) = uniform(device), uniform_inputs(device, 16)
    packed, counts = quantize_nvfp4(x), ids[:8, 1].clone()
    tensors = [packed.codes, packed.block_scales.view(torch.uint8), packed.global_scale]
    parts = "NVFP4Tensor", tensors, [False, True, False]
    router = RandomBlock(device, DEEPSEEK).block().router
    logits = torch.randn(5, 8, device=device)
    rule = router.bias, router.selection_bias, 2, router.backend, *vars(DEEPSEEK).values()
    plain = Linear(router.weight, out_dtype=torch.float32)
    nvfp4 = Linear(quantize_nvfp4(router.weight), router.bias)
    routed, by_expert = (ids, weights, None, None, None, True), (None, None, counts, None, 4, True)
    for op, arguments in (
        (torch.ops.moe_gemm.fused_moe, (layer._handle, "", [x], [False], *routed)),
        (torch.ops.moe_gemm.fused_moe, (layer._handle, *parts, *by_expert)),
        (torch.ops.moe_gemm.route, (logits, *rule)),
        (torch.ops.moe_gemm.linear, (plain._product._handle, x, *plain._operands(), 8, True)),
        (torch.ops.moe_gemm.linear, (nvfp4._product._handle, x, *nvfp4._operands(), 8, False)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_serves_every_layer_and_token_count(device):
    call, counter = compiled(lambda layer, *inputs: layer(*inputs), dynamic=True)
    # More layers than the compiler's limit on recompiles.
    for number, layer in enumerate(scaled_layers(device, 10), 1):
        out = call(layer, *uniform_inputs(device, 8 + number % 7 + 1))
        assert_all(out, torch.tensor(54 * number).bfloat16().item())
    assert counter.frame_count == 1
    assert "moe_gemm.fused_moe" in counter.graphs[0].code


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_of_several_blocks_is_one_graph(device):
    cases = [RandomBlock(device, DEEPSEEK, kind, gated=True) for kind in ("dense", "nvfp4")]
    blocks = torch.nn.ModuleList(case.block() for case in cases)
    model, counter = compiled(lambda x: [block(x) for block in blocks])
    for tokens in (7, 5):
        x = cases[0].tokens(2 * tokens)
        batch = x.view(2, tokens, -1).requires_grad_()
        torch._dynamo.mark_dynamic(batch, 1)
        for case, out in zip(cases, model(batch), strict=True):
            assert not out.requires_grad
            reference.assert_matches(out.flatten(0, 1), case.expected(x))
    assert counter.frame_count == 1


def test_every_form_of_call_compiles():
    layer, (x, ids, weights) = uniform("cpu"), uniform_inputs("cpu", 8)

    def calls(out, packed, counts):
        layer(x, ids, weights, out=out, workspace=torch.empty(0))
        idle = layer(x[:0], ids[:0], weights[:0])
        return idle, layer(packed, ids, weights), layer(x, expert_counts=counts)

    out = torch.empty_like(x)
    idle, from_nvfp4, by_expert = compiled(calls)[0](out, quantize_nvfp4(x), torch.arange(8) % 2)
    assert (idle.shape, from_nvfp4.dtype) == ((0, 256), torch.bfloat16)
    assert_all(torch.cat([out, from_nvfp4]), 54)
    assert by_expert[:, 0].tolist() == [0, 72, 0, 144, 0, 216, 0, 288]


@pytest.mark.parametrize("weights", ["mxfp4", "fp8_channel"])
def test_x_may_be_in_any_format(weights):
    layer, (x, ids, factors) = uniform("cpu"), uniform_inputs("cpu", 8)
    call, _ = compiled(lambda x: layer(x, ids, factors) * 2)
    assert_all(call(FORMATS[weights].quantize(x)), 108)


def test_a_compiled_call_has_the_errors_of_an_eager_one():
    x, ids, weights = uniform_inputs("cpu", 3)
    with pytest.raises(ValueError, match=r"topk_weights must have shape \[3, 2\]"):
        compiled(uniform("cpu"))[0](x, ids, weights[:2])


def test_copies_and_reloaded_weights_are_found(tmp_path):
    layer, inputs = uniform("cpu"), uniform_inputs("cpu")
    call, counter = compiled(lambda layer: layer(*inputs))
    torch.save(layer, tmp_path / "layer")
    copies = [copy.deepcopy(layer), torch.load(tmp_path / "layer", weights_only=False)]
    assert_all(call(layer), 54)
    layer.load_state_dict(scaled_layers("cpu", 2)[1].state_dict())
    assert [call(each)[0, 0].item() for each in (layer, *copies)] == [108, 54, 54]
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_runs_while_the_layer_lives(strict):
    case, tokens = Random("cpu"), {0: torch.export.Dim("tokens")}
    layer = case.layer()
    program = torch.export.export(layer, case.inputs(5), dynamic_shapes=[tokens] * 3, strict=strict)
    case.check(program.module(), case.inputs(9))
    assert "moe_gemm.fused_moe" in program.graph_module.code


def test_a_graph_whose_layer_is_gone_says_so():
    layer, (x, ids, weights) = uniform("cpu"), uniform_inputs("cpu")
    arguments = layer._handle, "", [x], [False], ids, weights, None
    assert_all(torch.ops.moe_gemm.fused_moe(*arguments), 54)
    del layer
    gc.collect()
    with pytest.raises(RuntimeError, match="no longer exists"):
        torch.ops.moe_gemm.fused_moe(*arguments)


def test_an_eager_call_goes_round_the_dispatcher():
    seen = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.namespace)
            return op(*args, **kwargs or {})

    case = RandomBlock("cpu", DEEPSEEK)
    block, x = case.block(), case.tokens(2)
    with Spy():
        block(x)
    assert seen == {"aten"}


@pytest.mark.hopper
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_inductor_and_its_cuda_graphs_keep_layers_apart():
    first = uniform("cpu").to("cuda")
    layers = [first, *scaled_layers("cuda", 3)[1:]]
    for layer in layers:
        layer.warmup(16, 2)
    torch._dynamo.utils.counters.clear()
    call = torch.compile(lambda layer, *i: layer(*i), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        for number, layer in enumerate(layers, 1):
            torch.compiler.cudagraph_mark_step_begin()
            assert_all(call(layer, *uniform_inputs("cuda", 14)), 54 * number)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.hopper
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_inductor_compiles_the_block():
    case = RandomBlock("cuda", DEEPSEEK, "dense")
    block = torch.compile(case.block(), fullgraph=True, dynamic=True)
    for tokens in (14, 9):
        x = case.tokens(tokens)
        reference.assert_matches(block(x), case.expected(x))
