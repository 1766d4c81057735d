"""Row-major weights through a tensor map, and the dense product's clusters."""

from dataclasses import replace

import pytest
import torch

from moe_gemm import Linear
from moe_gemm.backends.sm90.kernels.a16_spec import LinearArgs
from moe_gemm.backends.sm90.linear import Sm90Linear
from moe_gemm.formats.registry import FORMATS
from tests.checker.test_hopper import SMALL, run
from tests.ptxsim.faults import KernelError, Kind
from tests.ptxsim.launch import KernelLaunch
from tests.ptxsim.layer import plain_map
from tests.ptxsim.layer_case import as_bytes, check_accuracy
from tests.ptxsim.machine import Machine
from tests.ptxsim.ptx_cache import compile_ptx
from tests.support import reference
from tests.support.every_value import INT4_KERNELS, as_multiplied, every_matrix

pytest.importorskip("cutlass")
N, K = 164, 752
SAMPLED = ("fp12", "int4", "int4_zp_f32")


@pytest.fixture
def cache(kernel_folder):
    return kernel_folder / "ptxsim"


def test_the_layer_on_bfloat16_weights(cache):
    assert (
        0
        < run(replace(SMALL, weights="bf16", precision="bf16", biased=True), (256, 16, 1), cache)[0]
        <= 0.006
    )


def run_linear(tactic, tokens, cache, monkeypatch, *, quantized, out_dtype=None, edit=str):
    generator, k = torch.Generator().manual_seed(tokens), K - 16 * (quantized == "mxfp4")
    x, weight, bias = (
        torch.randn(shape, generator=generator).bfloat16() for shape in [(tokens, k), (N, k), N]
    )
    weight = FORMATS[quantized].quantize(weight) if quantized else weight
    result = simulate(
        Linear(weight, bias, out_dtype=out_dtype), x, tactic, cache, monkeypatch, edit
    )
    return check_accuracy(result, x.double() @ reference.values(weight).T + bias.double())


def simulate(module, x, tactic, cache, monkeypatch, edit=str):
    tokens, quantized = len(x), module._product.quantized
    operands = module._operands()
    problem = module._product.runner(operands, tokens, x.dtype).problem
    (spec,), calls = tactic.kernels(problem), []
    monkeypatch.setattr("moe_gemm.backends.launch.current_stream", lambda _: 0)
    out = tactic.bind(problem, [lambda *values: calls.append(values)])(x, operands)

    machine, ((values, grid, _),) = Machine(tokens, tactic.splits), calls
    inputs = {name: t for name, t in {"x": x, **operands._asdict()}.items() if t is not None}
    moved = {t.data_ptr(): machine.memory.input(name, as_bytes(t)) for name, t in inputs.items()}
    moved[out.data_ptr()] = machine.memory.output("out", out.nbytes)
    args = LinearArgs(*(moved.get(value, value) for value in values))
    arguments = [*args, *([] if quantized else [plain_map(args.weights, 1, N, K)])]
    ptx = edit(compile_ptx([spec], "sm_90", cache)[spec])
    shape = (grid, 1, 1), spec.threads, spec.shared_bytes, (args.splits, 1, 1)
    machine.run([KernelLaunch(spec.name, ptx, arguments, *shape, programmatic=True)])
    return torch.from_numpy(machine.memory.result(args.out)).view(out.dtype).view(out.shape)


@pytest.mark.parametrize(
    ("tactic", "tokens", "quantized", "out_dtype", "bound"),
    [
        (Sm90Linear(128, 16, 2, 8), 19, False, torch.float32, 1e-5),
        (Sm90Linear(128, 16, 2, 1), 3, False, None, 0.003),
        (Sm90Linear(128, 8, 2, 2), 5, "nvfp4", None, 0.003),
        (Sm90Linear(128, 8, 2, 2), 5, "mxfp4", torch.float32, 1e-5),
        pytest.param(Sm90Linear(256, 128, 1, 2), 130, "nvfp4", None, 0.003, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_dense_product(tactic, tokens, quantized, out_dtype, bound, cache, monkeypatch):
    options = {"quantized": quantized, "out_dtype": out_dtype}
    assert 0 < run_linear(tactic, tokens, cache, monkeypatch, **options) <= bound


@pytest.mark.parametrize(
    "weights",
    [
        pytest.param(name, marks=[] if name in SAMPLED else pytest.mark.slow)
        for name in ("fp12", *INT4_KERNELS)
    ],
)
def test_every_weight_is_decoded_with_at_most_one_rounding(weights, cache, monkeypatch):
    """Each token picks out one column, so no sum rounds."""
    matrix = every_matrix(weights, 128, 64, "cpu")
    module, x = Linear(matrix, out_dtype=torch.float32), torch.eye(64).bfloat16()
    result = simulate(module, x, Sm90Linear(128, 64, 1, 1), cache, monkeypatch)
    assert torch.equal(result.double(), as_multiplied(matrix).T)


def test_a_split_with_no_cluster_barrier_is_caught(cache, monkeypatch):
    def edit(ptx):
        return "\n".join(line for line in ptx.splitlines() if "barrier.cluster" not in line)

    with pytest.raises(KernelError) as caught:
        run_linear(Sm90Linear(128, 8, 2, 2), 5, cache, monkeypatch, quantized="nvfp4", edit=edit)
    assert caught.value.kind in (Kind.RACE, Kind.UNINITIALISED, Kind.ILLEGAL)
