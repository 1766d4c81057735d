"""A format and an activation that the package does not know, added by registering them alone."""

import json
from dataclasses import dataclass

import pytest
import torch

import autotune
from autotune import Device
from bench_moe import cli as bench
from moe_gemm import FusedMoE
from moe_gemm.backends import registry
from moe_gemm.cli import main as cli
from moe_gemm.formats.base import QuantizedTensor, WeightFormat
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.activations import ACTIVATIONS, Activation
from moe_gemm.ops.moe import Problem
from tests.support.reference import assert_matches

EXPERTS, HIDDEN, INTERMEDIATE = 4, 64, 32
WORKLOAD = (
    f"--hidden_size {HIDDEN} --intermediate_size {INTERMEDIATE} --num_experts {EXPERTS} --top_k 2 "
    "--weights int8 --activation leaky_glu --num_tokens 8"
).split()


@dataclass(frozen=True, eq=False)
class Int8Tensor(QuantizedTensor):
    codes: torch.Tensor
    scales: torch.Tensor

    @property
    def shape(self):
        return self.codes.shape

    def dequantize(self):
        return self.codes * self.scales


class Int8Format(WeightFormat):
    name, title, holder = "int8", "INT8", "an Int8Tensor"
    part_names = ("codes", "scales")
    bytes_per_weight = 1.0
    precisions = auto_precisions = ("w8a16",)

    def holds(self, matrix):
        return isinstance(matrix, Int8Tensor)

    def from_parts(self, parts):
        return Int8Tensor(*parts)

    def blank(self, shape, allocate):
        scales = allocate((*shape[:-1], 1), dtype=torch.float32)
        return Int8Tensor(allocate(shape, dtype=torch.int8), scales)

    def quantize(self, tensor):
        scales = tensor.abs().amax(-1, keepdim=True) / 127
        return Int8Tensor((tensor / scales).round().to(torch.int8), scales)


@dataclass(frozen=True)
class LeakyGLU(Activation):
    slope: float = 0.1

    name = "leaky_glu"

    def __call__(self, gate, up):
        return torch.nn.functional.leaky_relu(gate, self.slope) * up


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(FORMATS, "int8", Int8Format())
    monkeypatch.setitem(ACTIVATIONS, "leaky_glu", LeakyGLU())


def toy_matrices(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    return [Int8Format().quantize(torch.randn(EXPERTS, *s, generator=generator)) for s in shapes]


def toy_inputs():
    generator = torch.Generator().manual_seed(5)
    weights, ids = torch.rand(8, EXPERTS, generator=generator).topk(2)
    return torch.randn(8, HIDDEN, generator=generator).bfloat16(), ids, weights


def by_definition(matrices, slope, x, ids, weights):
    gate, up, down = (m.codes.double()[ids] * m.scales.double()[ids] for m in matrices)
    g, u = (torch.einsum("tkih,th->tki", matrix, x.double()) for matrix in (gate, up))
    return torch.einsum("tkhi,tki,tk->th", down, g.where(g > 0, slope * g) * u, weights.double())


def test_they_are_refused_until_they_are_registered(monkeypatch):
    with pytest.raises(TypeError, match="got Int8Tensor"):
        FusedMoE(*toy_matrices())
    monkeypatch.setitem(FORMATS, "int8", Int8Format())
    with pytest.raises(TypeError, match="got LeakyGLU"):
        FusedMoE(*toy_matrices(), activation=LeakyGLU())


def test_a_layer_runs_them_and_stores_their_state(registered):
    layer, inputs = FusedMoE(*toy_matrices(), activation=LeakyGLU(0.25)), toy_inputs()
    assert (layer.backend, layer.precision) == ("torch", "w8a16")
    assert_matches(layer(*inputs), by_definition(toy_matrices(), 0.25, *inputs))
    layer.load_state_dict(FusedMoE(*toy_matrices(seed=1)).state_dict())
    assert_matches(layer(*inputs), by_definition(toy_matrices(seed=1), 0.25, *inputs))


def test_they_are_tuned_under_keys_of_their_own(registered, cache_dir):
    layer = FusedMoE(*toy_matrices(), activation=LeakyGLU(0.25))
    with autotune.tuning():
        layer(*toy_inputs())
    report = layer.explain(8, 2)["layer"]
    assert report["source"] == "cache"
    assert all(text in report["key"] for text in ("int8", "leaky_glu slope=0.25"))
    assert cli.main(["audit", str(cache_dir / "tuned.csv"), "--no-timing", "--strict"]) == 0


def test_the_commands_take_them(registered, tmp_path):
    path = tmp_path / "out.json"
    assert bench.main([*WORKLOAD, "--iters", "1", "-q", "-o", str(path)]) == 0
    (row,) = json.loads(path.read_text())["results"]
    assert row["backend"] == "torch" and 0 < row["error"] < 0.006


@pytest.mark.parametrize("backend", ["cutedsl", "triton"])
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"activation": LeakyGLU()}, "LeakyGLU"),
        ({"activation": ACTIVATIONS["swiglu"], "precision": "w8a16", "weights": "int8"}, "int8"),
    ],
    ids=["activation", "format"],
)
def test_kernels_that_lack_them_say_so(registered, backend, options, named):
    problem = Problem(HIDDEN, INTERMEDIATE, EXPERTS, EXPERTS, 2, "bfloat16", **options)
    card = Device("sm_90", "NVIDIA H200", 132)
    assert named.lower() in registry.rejection(backend, card, problem).lower()
    assert "torch backend" in registry.fallback_notice(card, problem)
