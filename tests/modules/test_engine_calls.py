"""What serving engines ask of the layer. On a GPU, changes in place meet a captured graph."""

from functools import partial

import pytest
import torch

from moe_gemm import FusedMoE, NVFP4Tensor, ReLU2, SwiGLU
from moe_gemm.backends.registry import FAMILIES, build_launcher
from moe_gemm.formats.base import parts_of, values_of
from moe_gemm.formats.registry import FORMATS, MAIN_FORMATS
from tests.support import reference
from tests.support.cases import Random, assert_all, uniform, uniform_inputs, uniform_matrices
from tests.support.tactics import main_pairs

TOKENS, CAPACITY = 24, 40
COUNTS = [0, 1, 8, 40, 100, -3, 33, 0]
W4A4 = {"precision": "w4a4", "input_scales": (2.0**-8, 2.0**-6)}
CUDA = partial(pytest.param, "cuda", marks=pytest.mark.hopper)
EVERY_FORMAT = [
    *(("cpu", name, each) for name, weights in MAIN_FORMATS.items() for each in weights.precisions),
    *(CUDA(*pair) for pair in main_pairs(FAMILIES["sm90"])),
]


@pytest.fixture(params=["cpu", CUDA()])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def only_the_expected_family(monkeypatch):
    """Every call launches what this builds, so none can run on another family."""

    def build(problem, weights, cache, sm_count, fc1, fc2):
        assert fc1.family == fc2.family == {"cpu": "torch", "cuda": "sm90"}[weights.device.type]
        return build_launcher(problem, weights, cache, sm_count, fc1, fc2)

    monkeypatch.setattr("moe_gemm.modules.executor.build_launcher", build)


def replayable(layer, *inputs, **options):
    """The call as a function of nothing. On a GPU it replays a graph that is captured now."""
    call = partial(layer, *inputs, **options)
    if layer.device.type == "cpu":
        return call
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    # A graph keeps none of its inputs alive.
    return lambda _inputs=call: graph.replay() or out.clone()


class InFormat(Random):
    def __init__(self, device, weights):
        self.format = FORMATS[weights]
        super().__init__(device)

    def matrix(self, rows, width):
        # The experts' sizes differ, so that a scale which stays behind shows.
        sizes = 2 ** (4 * self.rand(self.experts, 1, 1) - 2) / width**0.5
        return self.format.quantize((2 * self.rand(self.experts, rows, width) - 1) * sizes)

    def other_matrices(self):
        return [self.matrix(*matrix.shape[1:]) for matrix in self.matrices]


def options_of(precision):
    return W4A4 if precision == "w4a4" else {"precision": precision}


def slots_of(pairs, device):
    slots = torch.full((32,), -1, dtype=torch.int32, device=device)
    slots[list(pairs)] = torch.tensor(list(pairs.values()), dtype=torch.int32, device=device)
    return slots


def mapped(inputs, pairs):
    x, ids, weights = inputs
    local = [[pairs.get(each, -1) for each in row] for row in ids.tolist()]
    return x, torch.tensor(local, device=ids.device), weights


SCATTERED = {31: 0, 2: 1, 17: 2, 9: 3, 0: 4, 24: 5, 13: 6, 5: 7}
REDUNDANT = {**SCATTERED, 30: 0, 3: 1, 4: 1}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_expert_map_replaces_the_offset_and_may_change(device, dtype):
    case = Random(device)
    layer = case.layer(num_experts=32, expert_offset=16)
    # Every id once, then some outside the map, and a token whose two routes share a slot.
    far = 2**32 + 2 if dtype == torch.int64 else 2**31 - 1
    ids = [*range(32), -1, 32, -32, far, 3, 4, *range(0, 30, 3)]
    inputs = case.inputs(TOKENS, ids=torch.tensor(ids, dtype=dtype, device=device).view(-1, 2))
    slots = slots_of(SCATTERED, device)
    call = replayable(layer, *inputs, expert_map=slots)
    for pairs in (SCATTERED, REDUNDANT, {}, {1: 7}):
        slots.copy_(slots_of(pairs, device))
        reference.assert_matches(call(), case.expected(mapped(inputs, pairs)))
    case.check(layer, inputs, expert_offset=16)


def test_a_wrong_expert_map_is_named():
    layer, inputs = uniform("cpu", num_experts=32), uniform_inputs("cpu", 8)
    slots, counts = slots_of(SCATTERED, "cpu"), torch.ones(8, dtype=torch.int32)
    for wrong, message in (
        (slots[:8], r"expert_map must have shape \[32\]"),
        (slots.long(), "expert_map must have dtype"),
        (slots.tolist(), "expert_map must be a torch.Tensor"),
        (slots.to("meta"), "expert_map must be on"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            layer(*inputs, expert_map=wrong)
    with pytest.raises(ValueError, match="expert_map must be None with expert_counts"):
        layer(inputs[0], expert_map=slots, expert_counts=counts)


@pytest.mark.parametrize(("device", "weights", "precision"), EVERY_FORMAT)
def test_an_expert_moves_through_the_storage(device, weights, precision):
    case, options = InFormat(device, weights), options_of(precision)
    biases, other, other_biases = case.biases(), case.other_matrices(), case.biases()
    layer = case.layer(biases=biases, **options)
    source = FusedMoE(*other, biases=other_biases, **options)
    ids = torch.arange(2 * TOKENS, device=device).view(-1, 2) % case.experts
    inputs = case.inputs(TOKENS, ids=ids)
    call = replayable(layer, *inputs)
    before = call()

    for target, tensor in zip(layer.expert_tensors(), source.expert_tensors(), strict=True):
        assert (len(target), target.is_contiguous()) == (case.experts, True)
        target[2].copy_(tensor[5])
    for own, new in zip((*case.matrices, *biases), (*other, *other_biases), strict=True):
        for target, tensor in zip(parts_of(own), parts_of(new), strict=True):
            target[2].copy_(tensor[5])

    # A sum of two terms has one order, so even the atomic adds give the same bits.
    after, built = call(), case.layer(biases=biases, **options)
    assert torch.equal(after, built(*inputs))
    assert torch.equal((after != before).any(1), (ids == 2).any(1))
    assert_same_state(layer.state_dict(), built.state_dict())
    if precision.endswith("16"):
        plain = [values_of(matrix) for matrix in case.matrices]
        reference.assert_matches(after, reference.moe(plain, SwiGLU(), *inputs, biases=biases))


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert torch.equal(actual[key].float(), tensor.float()), key


@pytest.mark.parametrize(("device", "weights", "precision"), EVERY_FORMAT)
def test_load_weights_overwrites_in_place(device, weights, precision):
    case, options = InFormat(device, weights), options_of(precision)
    layer, inputs = case.layer(biases=case.biases(), **options), case.inputs(TOKENS)
    call, places = replayable(layer, *inputs), [t.data_ptr() for t in layer.expert_tensors()]
    before, other, biases = call(), case.other_matrices(), case.biases()
    layer.load_weights(*(matrix.to("cpu") for matrix in other), [bias.cpu() for bias in biases])
    assert [tensor.data_ptr() for tensor in layer.expert_tensors()] == places
    assert torch.equal(call(), FusedMoE(*other, biases=biases, **options)(*inputs))
    assert (call() != before).any(1).all()


def test_a_refused_load_changes_nothing(device):
    case = InFormat(device, "nvfp4")
    layer = case.layer(biases=case.biases(), **W4A4)
    state = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    (gate, up, down), biases = case.other_matrices(), case.biases()
    nan_scales = down.block_scales.clone()
    nan_scales.view(torch.uint8)[-1, -1, -1] = 0x7F
    for arguments, message in (
        ((gate, up, NVFP4Tensor(down.codes, nan_scales, down.global_scale), biases), "down"),
        ((gate, up, down.dequantize().bfloat16(), biases), "down"),
        ((gate[:4], up[:4], down[:4]), r"the layer's shape, \[8, 128, 256\]"),
        ((None, up, down, biases), "gate"),
        ((gate, up, down), r"biases must be those that the layer has \(gate, up, down\)"),
        ((gate, up, down, [*biases[:2], biases[0]]), r"\[8, 256\]"),
        ((gate, up, down, biases, (1.0, 0.0)), "input_scales"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            layer.load_weights(*arguments)
        assert_same_state(layer.state_dict(), state)


def test_input_scales_are_stored_and_reloaded(device):
    """Under the narrow scales x is clipped to a half, and the output falls from 54 to 13.5."""
    wide, narrow = (uniform(device, precision="w4a4", input_scales=(s, 1)) for s in (1, 1 / 896))
    state = {key: tensor.clone() for key, tensor in wide.state_dict().items()}
    assert state["input_scales"].tolist() == [1, 1]
    call = replayable(wide, *uniform_inputs(device, TOKENS))
    assert_all(call(), 54)
    wide.load_state_dict(narrow.state_dict())
    assert_all(call(), 13.5)

    del state["input_scales"]
    wide.load_state_dict(state)
    wide.load_weights(*uniform_matrices(device))
    assert_all(call(), 13.5)
    wide.load_weights(*uniform_matrices(device), input_scales=(1, 1))
    assert_all(call(), 54)
    assert "input_scales" not in uniform(device).state_dict()


def padded(case, counts):
    """`[L, C, H]` with NaN in the unused rows, the ids of its rows, and which are in use."""
    used = torch.arange(CAPACITY, device=case.device) < counts[:, None]
    ids = torch.arange(case.experts, device=case.device)[:, None].where(used, -1).view(-1, 1)
    x = case.inputs(len(ids), ids=ids)[0].view(case.experts, CAPACITY, -1)
    x[~used] = torch.nan
    return x, ids, used


def test_expected_rows_only_chooses_the_tactic(device):
    case, counts = Random(device), torch.tensor(COUNTS, device=device)
    layer, (x, ids, _) = case.layer(num_experts=32), padded(case, counts)
    expected = case.expected((x.flatten(0, 1), ids, torch.ones_like(ids)))
    for guess in (None, 0, 1, 122, 10**12):
        out = layer(x, expert_counts=counts, expected_rows=guess)
        assert out.shape == x.shape
        reference.assert_matches(out.flatten(0, 1), expected, f"expected_rows={guess}")


def test_expected_rows_chooses_the_tactic_of_as_many_routed_rows(launched):
    layer, counts = uniform("cpu", num_experts=32), torch.ones(8, dtype=torch.int32)
    tiles = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moe_gemm.modules.executor.build_launcher", build_launcher)
        for guess, tokens in ((16, 64), (None, 8192)):
            layer(torch.zeros(8, 1024, 256).bfloat16(), expert_counts=counts, expected_rows=guess)
            tiles[guess] = launched[-1][0]
            layer(*uniform_inputs("cpu", tokens, ids=(0,)))
            assert launched[-1][0] == tiles[guess]
    assert tiles[16].token_tile < tiles[None].token_tile


@pytest.mark.parametrize("deterministic", [False, True])
def test_unused_rows_can_be_left_alone(device, deterministic):
    case, counts = Random(device), torch.zeros(8, dtype=torch.int32, device=device)
    layer = case.layer(deterministic=deterministic)
    x = padded(case, counts)[0]
    out, weights = torch.empty_like(x), case.rand(x.shape[0] * CAPACITY, 1)
    options = {"expert_counts": counts, "expected_rows": 2 * TOKENS, "zero_unused": False}
    call = replayable(layer, x, None, weights, out, **options)
    for new_counts in (COUNTS, COUNTS[::-1], [0] * 8):
        counts.copy_(torch.tensor(new_counts))
        rows, ids, used = padded(case, counts)
        x.copy_(rows)
        out.fill_(7)
        call()
        assert_all(out[~used], 7)
        expected = case.expected((x.flatten(0, 1), ids, weights))
        reference.assert_matches(out[used], expected[used.flatten()])


@pytest.mark.parametrize(("device", "weights", "precision"), EVERY_FORMAT)
def test_expert_major_input_equals_the_same_rows_routed(device, weights, precision):
    case, counts = InFormat(device, weights), torch.tensor(COUNTS, device=device)
    layer = case.layer(biases=case.biases(), **options_of(precision))
    x, ids, used = padded(case, counts)
    rows, ids = x[used], ids[used.flatten()]
    routed = layer(rows, ids, torch.ones_like(ids, dtype=torch.float32))
    wide = torch.zeros(case.experts, 2 * CAPACITY, case.hidden, dtype=x.dtype, device=device)
    options = {"expert_counts": counts, "expected_rows": len(rows), "zero_unused": False}
    # No view makes `[L * C, H]` of half of each expert's rows.
    for given, out in ((x, None), (wide[:, :CAPACITY].copy_(x), torch.full_like(wide, 7))):
        result = layer(given, out=None if out is None else out[:, :CAPACITY], **options)
        assert torch.equal(result[used], routed)
    assert_all(torch.cat([result[~used], out[:, CAPACITY:].flatten(0, 1)]), 7)


def test_wrong_padding_options_are_named():
    layer, inputs = uniform("cpu"), uniform_inputs("cpu", 8)
    counts = torch.ones(8, dtype=torch.int32)
    for options in ({"expected_rows": 8}, {"zero_unused": False}):
        with pytest.raises(ValueError, match="need expert_counts"):
            layer(*inputs, **options)
    for name, value in (("expected_rows", -1), ("expected_rows", 1.5), ("zero_unused", 0)):
        with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
            layer(inputs[0], expert_counts=counts, **{name: value})


SIZES = {"hidden_size": 256, "intermediate_size": 128, "local_experts": 8}


@pytest.mark.parametrize(("device", "weights", "precision"), EVERY_FORMAT)
def test_what_can_be_built_is_supported(device, weights, precision):
    layer = InFormat(device, weights).layer(**options_of(precision))
    sizes = {name: getattr(layer, name) for name in SIZES}
    assert (sizes, layer.backend) == (SIZES, {"cpu": "torch", "cuda": "cutedsl"}[device])
    asked = {"weights": weights, "precision": precision, "activation": layer.activation}
    assert FusedMoE.unsupported(**sizes, **asked, device=device) is None


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"hidden_size": 264}, "multiples of 16 with NVFP4 weights, got 264 and 128"),
        ({"intermediate_size": 48, "weights": "mxfp4"}, "multiples of 32 with MXFP4 weights"),
        ({"weights": "int3"}, "got 'int3'"),
        ({"weights": "fp8", "precision": "w4a16"}, "w4a16"),
        ({"activation": "swish"}, "activation must be"),
    ],
)
def test_the_query_says_why_not(device, options, reason):
    assert reason in FusedMoE.unsupported(**SIZES | options, device=device)


def test_the_query_tells_of_a_gpu_that_would_be_left_with_the_loop(launched):
    crowded = SIZES | {"local_experts": 1025, "activation": ReLU2(), "device": "cpu"}
    reason = FusedMoE.unsupported(**crowded, precision="w4a4")
    assert "the torch backend, which is slow" in reason
    assert "1024 local experts" in reason
