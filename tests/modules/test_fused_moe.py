"""What every backend must compute: torch on the CPU, and on Hopper ours and Triton."""

import copy
import warnings

import pytest
import torch

import autotune
from moe_gemm import FusedMoE, GeGLU, ReLU2, SwiGLU
from tests.support import reference
from tests.support.cases import (
    Random,
    assert_all,
    constant,
    identity,
    nvfp4,
    poison,
    uniform,
    uniform_inputs,
    uniform_matrices,
)

DTYPES = [torch.bfloat16, torch.float16]
ACTIVATIONS = [SwiGLU(), SwiGLU(limit=0.7, alpha=1.702, beta=1.0), GeGLU(), ReLU2()]
both_sums = pytest.mark.parametrize("deterministic", [False, True])
both_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)

BACKENDS = {"cpu": ("cpu", "torch"), "cuda": ("cuda", "cutedsl"), "triton": ("cuda", "triton")}


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.hopper) for name in ("cuda", "triton"))]
)
def device(request, monkeypatch):
    """As everywhere, and once more with Triton as the default backend."""
    device, backend = BACKENDS[request.param]
    if backend == "triton":
        pytest.importorskip("triton")
        monkeypatch.setitem(FusedMoE.__init__.__kwdefaults__, "backend", backend)
    assert uniform(device).backend == backend
    return device


@both_dtypes
@both_sums
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_random_layer(device, activation, deterministic, dtype):
    case = Random(device, activation=activation)
    layer = case.layer(deterministic=deterministic, num_experts=24, expert_offset=5)
    for tokens in (1, 37, 700):
        ids = case.rand(tokens, 24).topk(4).indices
        case.check(layer, case.inputs(tokens, dtype=dtype, ids=ids), expert_offset=5)


@both_sums
@pytest.mark.parametrize("tokens", [1, 127, 129])
def test_unwritten_scratch_is_not_read(device, tokens, deterministic):
    layer = uniform(device, deterministic=deterministic)
    out = poison(tokens * 512, device).view(torch.bfloat16).view(tokens, 256)
    workspace = poison(layer.workspace_bytes(tokens, 2), device)
    assert layer(*uniform_inputs(device, tokens), out=out, workspace=workspace) is out
    assert_all(out, 54)


@both_sums
def test_garbage_rows_leave_the_others_alone(device, deterministic):
    case = Random(device, hidden=208)
    x, ids, weights = case.inputs(100)
    expected = case.expected((x, ids, weights))
    x[1::4], x[3::4] = torch.nan, torch.inf
    out = case.layer(deterministic=deterministic)(x, ids, weights)
    reference.assert_matches(out[::2], expected[::2])
    assert out[1::4].isnan().all()


def test_idle_rank(device, cache_dir):
    layer, inputs = uniform(device), uniform_inputs(device, 0)
    assert layer(*inputs).shape == (0, 256)
    with autotune.tuning():
        assert layer(*inputs).shape == (0, 256)
        layer.warmup(0, 2)
    assert not (cache_dir / "tuned.csv").exists()


@both_sums
def test_minus_one_adds_nothing_whatever_its_weight(device, deterministic):
    x, _, weights = uniform_inputs(device, 3)
    ids = torch.tensor([[0, -1], [-1, -1], [0, 1]], device=device)
    weights[ids < 0] = torch.nan
    before = [tensor.clone() for tensor in (x, ids, weights)]
    out = uniform(device, deterministic=deterministic)(x, ids, weights)
    assert [row.unique().tolist() for row in out] == [[18], [0], [54]]
    torch.testing.assert_close([x, ids, weights], before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("offset", "ids", "value"), [(0, (1, 6), 36), (4, (1, 6), 126), (4, (0, 8), 0)]
)
def test_expert_offset(device, offset, ids, value):
    shard = [matrix[offset : offset + 4] for matrix in uniform_matrices(device)]
    layer = FusedMoE(*shard, num_experts=8, expert_offset=offset)
    assert_all(layer(*uniform_inputs(device, 257, ids)), value)


def test_hot_and_empty_experts(device):
    assert_all(uniform(device)(*uniform_inputs(device, 257, (0, 7))), 162)


@both_sums
@pytest.mark.parametrize("activation", [SwiGLU(beta=1.0), ReLU2()], ids=repr)
@pytest.mark.parametrize(
    ("hidden", "intermediate"), [(384, 32), (384, 160), (2880, 352), (16, 16), (400, 48)]
)
def test_sizes_that_no_tile_divides(device, hidden, intermediate, activation, deterministic):
    case = Random(device, 4, hidden, intermediate, activation)
    layer = case.layer(deterministic=deterministic)
    for tokens in (3, 300):
        inputs = case.inputs(tokens)
        guarded = torch.full((tokens + 2, hidden), -0.0, dtype=torch.bfloat16, device=device)
        size = layer.workspace_bytes(tokens, 2)
        scratch = poison(size + 2 * 4097, device)
        layer(*inputs, out=guarded[1:-1], workspace=scratch[4097 : 4097 + size])
        reference.assert_matches(guarded[1:-1], case.expected(inputs))
        assert_all(guarded[[0, -1]].view(torch.int16), -0x8000)
        assert_all(torch.cat([scratch[:4097], scratch[-4097:]]), 0xFF)


def test_gate_and_up_scales_differ(device):
    layer = FusedMoE(*uniform_matrices(device, up_scale=4 / 1024))
    assert_all(layer(*uniform_inputs(device)), 216)


def test_swiglu_limit_is_applied(device):
    assert_all(uniform(device, activation=SwiGLU(limit=10))(*uniform_inputs(device)), 22.5)


def every_weight(device):
    """[1, 128, 16]: row r holds all 16 codes under scale byte r."""
    codes = torch.arange(16, dtype=torch.uint8, device=device)
    scales = torch.arange(128, dtype=torch.uint8, device=device) % 127
    matrix = nvfp4((codes[::2] | codes[1::2] << 4).repeat(1, 128, 1), scales.view(1, 128, 1), 1.0)
    return matrix, reference.decode(matrix.codes, matrix.block_scales, matrix.global_scale)[0]


@both_dtypes
def test_every_code_times_every_scale_is_exact_in_fc1(device, dtype):
    narrow, values = every_weight(device)
    up = nvfp4(narrow.codes.repeat(1, 1, 8), narrow.block_scales.repeat(1, 1, 8), 1 / 32)
    # Every gate is 32, whose sigmoid is 1 in float32.
    layer = FusedMoE(constant((1, 128, 128), 32.0, device), up, identity(128, device))
    ids = torch.zeros(128, 1, dtype=torch.int32, device=device)
    out = layer(torch.eye(128, dtype=dtype, device=device), ids, ids + 1.0)
    assert torch.equal(out.double(), values.T.repeat(8, 1))


@both_dtypes
def test_every_code_times_every_scale_is_exact_in_fc2(device, dtype):
    down, values = every_weight(device)
    eye = identity(128, device)
    up = nvfp4(eye.codes[:, :16], eye.block_scales[:, :16], 1.0)
    ids = torch.zeros(16, 1, dtype=torch.int32, device=device)
    x = torch.eye(16, 128, dtype=dtype, device=device)
    out = FusedMoE(None, up, down, activation=ReLU2())(x, ids, ids + 1.0)
    assert torch.equal(out.double(), values.T)


def test_all_ids_of_a_token_equal(device):
    case = Random(device)
    ids = (torch.arange(50, device=device) % 8)[:, None].repeat(1, 8)
    case.check(case.layer(), case.inputs(50, ids=ids))


@pytest.mark.parametrize("top_k", [12, 22])
def test_many_experts_and_routes(device, top_k):
    case = Random(device, 512, 128, 32)
    case.check(case.layer(), case.inputs(200, top_k))


@pytest.mark.parametrize("huge", [2**32, 2**32 + 1, -(2**32), 2**31, 2**63 - 1])
def test_huge_ids_add_nothing(device, huge):
    x, _, weights = uniform_inputs(device)
    assert_all(uniform(device)(x, torch.tensor([[huge, 1]], device=device), weights), 36)


@pytest.mark.parametrize("view", ["wider rows", "misaligned", "transposed", "broadcast"])
def test_odd_tensors(device, view):
    def odd(tensor):
        rows, width = tensor.shape
        if view == "broadcast":
            return tensor[:1].expand(rows, width)
        if view == "transposed":
            return tensor.T.contiguous().T
        start = 8 if view == "wider rows" else 1
        return tensor.new_zeros(rows, width + 16)[:, start : start + width].copy_(tensor)

    case = Random(device)
    x, ids, weights = map(odd, case.inputs(33))
    inputs = x, ids, weights.bfloat16()
    out = None if view == "broadcast" else odd(torch.ones_like(x))
    reference.assert_matches(case.layer()(*inputs, out=out), case.expected(inputs))


def test_fp16_does_not_overflow_before_the_global_scale(device):
    up = constant((1, 16, 256), 2.0**-12, device, codes=0x77, scale=0x7E)
    layer = FusedMoE(
        constant((1, 16, 256), 1 / 8, device), up, constant((1, 256, 16), 2.0**-9, device)
    )
    x, ids, weights = uniform_inputs(device, ids=(0,), dtype=torch.float16)
    assert_all(layer(x / 6, ids, weights * 2), 168)


@both_sums
def test_fp16_does_not_overflow_between_the_gemms(device, deterministic):
    gate, up, down = uniform_matrices(device, up_scale=4.0)  # FC1 gives 147456
    down = nvfp4(down.codes, down.block_scales, down.global_scale / 4096)
    layer = FusedMoE(gate, up, down, deterministic=deterministic)
    assert_all(layer(*uniform_inputs(device, dtype=torch.float16)), 54)


def test_deterministic_gives_one_bit_pattern(device):
    case = Random(device, 128, 128, 64)
    layer, inputs = case.layer(deterministic=True), case.inputs(64, 8)
    first = layer(*inputs)
    assert all(torch.equal(layer(*inputs), first) for _ in range(200 if device == "cuda" else 5))


@both_sums
@pytest.mark.parametrize("activation", [ACTIVATIONS[1], ReLU2()], ids=repr)
@pytest.mark.parametrize("given", [(0, 1, 2), (1,), (2,)], ids=str)
def test_biases(device, activation, given, deterministic):
    case = Random(device, 4, 400, 48, activation)
    biases = [bias if index in given else None for index, bias in enumerate(case.biases())]
    layer = case.layer(biases=biases, deterministic=deterministic, num_experts=6)
    for tokens in (3, 300):
        case.check(layer, case.inputs(tokens, ids=case.rand(tokens, 6).topk(2)[1]), biases=biases)


def test_biases_are_saved_loaded_and_moved(device):
    case = Random(device)
    biases, inputs = case.biases(), case.inputs(9)
    layer = case.layer(biases=[torch.zeros_like(bias) for bias in biases], backend="auto")
    state = case.layer(biases=biases).state_dict()
    layer.load_state_dict(state)
    expected = case.expected(inputs, biases=biases)
    reference.assert_matches(layer(*inputs), expected)
    reference.assert_matches(layer.cpu()(*(tensor.cpu() for tensor in inputs)), expected.cpu())
    with pytest.raises(RuntimeError, match=r"up: bias must have shape \[8, 128\]"):
        layer.load_state_dict({**state, "up.bias": biases[2]})
    with pytest.raises(RuntimeError, match=r"Unexpected.*gate\.bias"):
        case.layer().load_state_dict(state)


def test_state_dict_is_row_major_and_loads_in_place(device):
    case = Random(device, 3, 208, 48)
    layer, inputs = case.layer(), case.inputs(9)
    state = layer.state_dict()
    for name, matrix in zip(("gate", "up", "down"), case.matrices, strict=True):
        for part, tensor in vars(matrix).items():
            assert torch.equal(state[f"{name}.{part}"].view(torch.uint8), tensor.view(torch.uint8))
    doubled = {**state, "down.global_scale": state["down.global_scale"] * 2}
    layer.load_state_dict({key: value.cpu() for key, value in doubled.items()})
    reference.assert_matches(layer(*inputs), 2 * case.expected(inputs))


def test_the_layer_owns_its_weights(device):
    matrices = uniform_matrices(device)
    layer = FusedMoE(*matrices)
    layer(*uniform_inputs(device))
    twin = copy.deepcopy(layer)
    for matrix in matrices:
        matrix.codes.zero_()
    assert_all(layer(*uniform_inputs(device)), 54)
    layer.load_state_dict(FusedMoE(*matrices).state_dict())
    assert_all(twin(*uniform_inputs(device)), 54)


def test_casts_change_nothing_and_moves_repack(device):
    case = Random("cpu")
    inputs = case.inputs(20)
    expected = case.expected(inputs)
    layer = (
        torch.nn.ModuleList([case.layer(backend="auto")])
        .half()
        .to(device, torch.bfloat16)
        .double()[0]
    )
    assert layer.backend == uniform(device, backend="auto").backend
    reference.assert_matches(layer(*(tensor.to(device) for tensor in inputs)).cpu(), expected)
    reference.assert_matches(layer.cpu()(*inputs), expected)


def test_global_torch_modes_do_not_matter(device):
    case = Random(device)
    inputs = case.inputs(20)
    expected = case.expected(inputs)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast(device), torch.device(device):
            layer = case.layer()
            with autotune.tuning(), warnings.catch_warnings(action="error"):
                out = layer(*inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    reference.assert_matches(out, expected)
    layer.load_state_dict(layer.state_dict())
    assert not layer(inputs[0].requires_grad_(), *inputs[1:]).requires_grad
