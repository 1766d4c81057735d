"""The Triton backend on the GPU. Its kernels are compiled together, before the first test."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_gemm import Linear
from moe_gemm.backends.launch import Padding
from moe_gemm.jit.cache import KernelCache
from tests.support import reference
from tests.support.cases import InFormat, Random, assert_all, uniform, uniform_inputs
from tests.support.triton_cases import (
    EXACT,
    FORMATS,
    FURTHER_FORMATS,
    LINEAR_FORMATS,
    LINEAR_OPTIONS,
    OPTIONS,
    PLACEMENTS,
    LayerCase,
    every_linear_tile,
    every_tactic,
    exact_products,
)

pytestmark = pytest.mark.hopper
pytest.importorskip("triton")

# Longer than any pipeline in K, and with rows on both sides of every tile's edge.
SIZES, EDGES = (1680, 880), (1, 0, 15, 16, 17, 33, 63, 64, 65, 127, 128, 129, 257, 1500)
LAYERS = [
    *every_tactic(lambda _: EDGES, sizes=SIZES),
    *every_tactic(lambda _: EDGES, FURTHER_FORMATS, sizes=(1696, 864))[::3],
    *OPTIONS,
    *FORMATS,
    *PLACEMENTS,
    LayerCase(rows=(5000, 0, 2049), sizes=(32, 16), top_k=1, padding=Padding(6000, 64, False)),
    LayerCase(rows=(0, 1, 2) * 400, sizes=(32, 16)),
    LayerCase(rows=(40000, 0, 9000), sizes=(32, 16), id_dtype=torch.int64),
]
REPEATED = LayerCase(rows=(7, 40) * 32, top_k=8, deterministic=True)
LINEARS = [*every_linear_tile(n=392, k=1680), *LINEAR_OPTIONS, *LINEAR_FORMATS]


@pytest.fixture(scope="module")
def load(kernel_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    (folder / "kernels").symlink_to(kernel_folder)
    cache = KernelCache(folder, "sm_90")
    exact = [exact_products(*kind, "cpu")[0] for kind in EXACT]
    cache.load(spec for case in (*LAYERS, REPEATED, *LINEARS, *exact) for spec in case.specs)
    return cache.load


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_the_layer_matches(case, load):
    weights, call, check = case.prepare("cuda")
    case.launcher(weights, load(case.specs)).launch(call, call.out.device.index)
    check()


def test_ordered_sums_give_the_same_bits(load):
    weights, call, check = REPEATED.prepare("cuda")
    launcher, outputs = REPEATED.launcher(weights, load(REPEATED.specs)), []
    for _ in range(200):
        launcher.launch(call, call.out.device.index)
        outputs.append(call.out.clone())
    check()
    assert (torch.stack(outputs) == call.out).all()


@pytest.mark.parametrize("case", LINEARS, ids=str)
def test_linear_matches_and_repeats(case, load):
    x, operands, check = case.prepare("cuda")
    multiply = case.tactic.bind(case.problem, load(case.specs))
    out = multiply(x, operands)
    check(out)
    assert torch.equal(multiply(x, operands), out)


@pytest.mark.parametrize(("weights", "dtype"), EXACT)
def test_every_code_under_every_scale_is_exact(weights, dtype, load):
    case, x, operands, expected = exact_products(weights, dtype, "cuda")
    out = case.tactic.bind(case.problem, load(case.specs))(x, operands)
    assert torch.equal(out.double(), expected)


def fresh(kernels):
    """Copies that the driver has not seen."""
    return [type(kernel)(kernel.spec, kernel._binary) for kernel in kernels]


def test_the_first_launch_may_be_captured(load):
    case, graph = LayerCase(), torch.cuda.CUDAGraph()
    weights, call, check = case.prepare("cuda")
    launcher = case.launcher(weights, fresh(load(case.specs)))
    with torch.cuda.graph(graph):
        launcher.launch(call, call.out.device.index)
    assert call.out.isnan().all()
    graph.replay()
    graph.replay()
    check()


def test_a_thread_with_no_context_can_launch(load):
    case = LayerCase()
    weights, call, check = case.prepare("cuda")
    launcher = case.launcher(weights, fresh(load(case.specs)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launcher.launch, call, call.out.device.index).result()
    check()


@pytest.fixture
def launched(monkeypatch, load):
    """The names of the Triton functions that the driver was given."""
    from moe_gemm.backends.triton.kernels.launch import TritonKernel  # noqa: PLC0415 - needs cuda.bindings

    names, launch = [], TritonKernel._launch

    def recording(self, *arguments):
        launch(self, *arguments)
        names.append(self.spec.function)

    monkeypatch.setattr(TritonKernel, "_launch", recording)
    return names


def test_a_layer_runs_on_triton_and_replays_with_other_routes(launched):
    layer, (x, ids, weights) = uniform("cuda", backend="triton"), uniform_inputs("cuda", 8)
    assert_all(layer(x, ids, weights), 54)
    assert launched == ["triton_sort", "triton_fc1", "triton_fc2"]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x, ids, weights)
    ids[:, 1] = 7
    graph.replay()
    assert_all(out, 162)


@pytest.mark.parametrize(
    ("weights", "precision", "bound"),
    [("mxfp4", "w4a16", 0.006), ("fp8", "w8a16", 0.006), ("fp8", "auto", 0.06)],
)
def test_a_further_format_runs_on_triton_in_its_own_packing(weights, precision, bound, launched):
    case = InFormat(weights, "cuda", 4, 288, 160)
    layer, inputs = case.layer(backend="triton", precision=precision), case.inputs(20)
    out, expected = layer(*inputs), case.expected(inputs)
    assert (out - expected).norm() <= bound * expected.norm()
    assert launched[-1] == "triton_fc2"
    assert ("triton_quantize_groups" in launched) == (precision == "auto")


def test_offsets_beyond_32_bits(launched):
    case, tokens = Random("cuda", 8, 7168, 16), 40000
    inputs = case.inputs(tokens, 8)
    out = case.layer(backend="triton", deterministic=True)(*inputs)
    assert launched[-1] == "triton_combine"
    reference.assert_matches(out[-64:], case.expected([part[-64:] for part in inputs]))


def test_a_skinny_linear_runs_on_triton_in_a_graph(launched):
    weight = torch.randn(64, 7168, device="cuda").bfloat16()
    linear, x = Linear(weight, backend="triton"), torch.zeros_like(weight[:4])
    assert_all(linear(x), 0)
    assert launched == ["triton_linear", "triton_reduce"]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = linear(x)
    x.normal_()
    graph.replay()
    reference.assert_matches(out, x.double() @ weight.double().T)
