"""Inputs for tests: `uniform` has answers known by hand, `Random` is judged against float64."""

import math
import os
import subprocess
import sys
from pathlib import Path

import torch

from moe_gemm import FusedMoE, NVFP4Tensor, SwiGLU
from moe_gemm.formats.registry import FORMATS
from tests.support import reference

ROOT = Path(__file__).parents[2]
ONE_CODES, ONE_SCALE = 0x22, 0x38


def nvfp4(codes, scale_bytes, global_scale):
    scale = torch.as_tensor(global_scale, dtype=torch.float32, device=codes.device)
    return NVFP4Tensor(
        codes, scale_bytes.view(torch.float8_e4m3fn), scale.expand(len(codes)).contiguous()
    )


def constant(shape, global_scale, device, codes=ONE_CODES, scale=ONE_SCALE):
    def full(columns, byte):
        return torch.full((*shape[:2], columns), byte, dtype=torch.uint8, device=device)

    return nvfp4(full(shape[2] // 2, codes), full(shape[2] // 16, scale), global_scale)


def identity(size, device):
    codes = torch.eye(size, dtype=torch.uint8, device=device) * 2
    ones = torch.full((1, size, size // 16), ONE_SCALE, dtype=torch.uint8, device=device)
    return nvfp4((codes[:, ::2] | codes[:, 1::2] << 4)[None], ones, 1.0)


def uniform_matrices(device, up_scale=1 / 1024):
    """On x = 6, gate is 24, up is 1.5, SwiGLU gives 36, and expert e returns 36 (e + 1)."""
    return (
        constant((8, 128, 256), 1 / 64, device),
        constant((8, 128, 256), up_scale, device),
        constant((8, 256, 128), [(e + 1) / 128 for e in range(8)], device),
    )


def uniform(device, **options):
    return FusedMoE(*uniform_matrices(device), **options)


def uniform_inputs(device, tokens=1, ids=(0, 1), dtype=torch.bfloat16):
    return (
        torch.full((tokens, 256), 6.0, dtype=dtype, device=device),
        torch.tensor([ids], dtype=torch.int32, device=device).repeat(tokens, 1),
        torch.full((tokens, len(ids)), 0.5, device=device),
    )


def assert_all(tensor, value):
    assert tensor.unique().tolist() == [value]


def poison(size, device):
    return torch.full((size,), 0xFF, dtype=torch.uint8, device=device)


class Random:
    """Global scales differ between experts, and between gate and up."""

    def __init__(self, device, experts=8, hidden=256, intermediate=128, activation=SwiGLU()):
        self.generator = torch.Generator(device).manual_seed(hidden + intermediate)
        self.device, self.experts, self.hidden, self.activation = (
            device,
            experts,
            hidden,
            activation,
        )
        self.matrices = (
            self.matrix(intermediate, hidden) if activation.gated else None,
            self.matrix(intermediate, hidden),
            self.matrix(hidden, intermediate),
        )

    def rand(self, *shape):
        return torch.rand(shape, generator=self.generator, device=self.device)

    def bytes(self, low, high, *shape):
        options = {"generator": self.generator, "dtype": torch.uint8, "device": self.device}
        return torch.randint(low, high, (self.experts, *shape), **options)

    def matrix(self, rows, width):
        scale = (0.5 + 1.5 * self.rand(self.experts)) / (450 * math.sqrt(width))
        return nvfp4(
            self.bytes(0, 256, rows, width // 2), self.bytes(0x58, 0x7F, rows, width // 16), scale
        )

    def biases(self):
        return [None if w is None else self.rand(*w.shape[:2]) - 0.5 for w in self.matrices]

    def layer(self, **options):
        return FusedMoE(*self.matrices, activation=self.activation, **options)

    def inputs(self, tokens, top_k=2, dtype=torch.bfloat16, ids=None):
        if ids is None:
            ids = self.rand(tokens, self.experts).topk(top_k).indices.int()
        x = torch.randn(tokens, self.hidden, generator=self.generator, device=self.device)
        return x.to(dtype), ids, 0.1 + self.rand(*ids.shape)

    def expected(self, inputs, **options):
        return reference.moe(self.matrices, self.activation, *inputs, **options)

    def check(self, layer, inputs, **options):
        reference.assert_matches(layer(*inputs), self.expected(inputs, **options))


class Plain(Random):
    def matrix(self, rows, width):
        return super().matrix(rows, width).dequantize().bfloat16()


class InFormat(Random):
    """Gaussian weights in a format. Rows and blocks differ in size, so a misplaced scale shows."""

    def __init__(self, weights, *arguments, **options):
        self.format = FORMATS[weights]
        super().__init__(*arguments, **options)

    def matrix(self, rows, width):
        def sizes(count, run):
            return (2 ** (2 * self.rand(self.experts, count) - 1)).repeat_interleave(run, 1)

        shape = self.experts, rows, width
        values = torch.randn(shape, generator=self.generator, device=self.device) / width**0.5
        for run in (1, 128):
            values *= sizes(rows, run)[:, :rows, None] * sizes(width, run)[:, None, :width] / 1.4
        return self.format.quantize(values)


def layer_in(case, precision, **options):
    """W4A4 gets input scales that suit Gaussian inputs."""
    scales = {"input_scales": (2.0**-9, 2.0**-7)} if precision == "w4a4" else {}
    return case.layer(precision=precision, **scales, **options)


def start_python(*arguments, cwd=None, **environment):
    path = os.pathsep.join([str(cwd or ROOT), str(ROOT), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return out


def run_python(*arguments, **options):
    return finish(start_python(*arguments, **options))
