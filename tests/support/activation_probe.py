"""A layer whose weights only copy, so that each output is one value of the activation."""

import torch

from moe_gemm import SiTU, StepSwiGLU, SwiGLU
from moe_gemm.ops.activations import ACTIVATIONS
from tests.support import reference
from tests.support.cases import ONE_SCALE, nvfp4

EVERY = [*ACTIVATIONS.values(), SwiGLU(3, 1.702, 1), StepSwiGLU(0.5), SiTU(1, None)]
WIDTH, EXPERTS = 16, 3
SIZES = torch.tensor([2**-20, 0.01, 0.3, 0.49, 0.75, 1.5, 2.7, 3.3, 4.5, 6, 9, 20, 60, 1e4, 0])
GATES = torch.cat([SIZES, -SIZES])
UPS = torch.tensor([2**-12, 0.4, 1, 2.7, 3.3, 8, 30, 1e3]).repeat_interleave(2)
UPS[::2] *= -1


def copier(matrix):
    codes = (2 * matrix).to(torch.uint8).expand(EXPERTS, -1, -1)
    scales = torch.full_like(codes[..., ::16], ONE_SCALE).contiguous()
    return nvfp4(codes[..., ::2] | codes[..., 1::2] << 4, scales, 1.0)


class Probe:
    """Expert 0 takes all values. Experts 1 and 2 take a token each, and add NaN to gate or up."""

    def __init__(self, activation, device="cpu"):
        self.activation = activation
        first, second = torch.eye(2 * WIDTH, device=device).chunk(2)
        self.matrices = {"gate": copier(first), "up": copier(second), "down": copier(first.T)}
        self.biases = {n: first.new_zeros(m.shape[:2]) for n, m in self.matrices.items()}
        gates, ups = GATES[:, None].expand(-1, WIDTH), UPS.expand(len(GATES), -1)
        if not activation.gated:
            del self.matrices["gate"], self.biases["gate"]
            ups = gates * torch.linspace(1, 1.5, WIDTH)
        self.biases.get("gate", self.biases["up"])[1] = torch.nan
        self.biases["up"][2] = torch.nan
        x = torch.cat([torch.cat([gates, ups], 1), torch.ones(2, 2 * WIDTH)]).to(device)
        ids = torch.tensor([0] * len(GATES) + [1, 2], dtype=torch.int32, device=device)[:, None]
        self.inputs = x.bfloat16(), ids, torch.ones_like(ids, dtype=torch.float32)

    def check(self, out):
        """To one rounding, but for what `1 + erf` and `1 + tanh` lose in float32."""
        gate, up = self.inputs[0][:-2].double().chunk(2, 1)
        expected = reference.activate(self.activation, gate, up)
        lost = 2e-7 * (gate * up if self.activation.gated else up).abs()
        is_gelu = "gelu" in self.activation.name or "geglu" in self.activation.name
        bound = 2**-8 * 1.3 * expected.abs() + (lost if is_gelu else 0) + 1e-30
        wrong = ~((out[:-2, :WIDTH].double() - expected).abs() <= bound)
        assert not wrong.any(), f"at gate {gate[wrong][:4]} and up {up[wrong][:4]}"
        assert out[-2:, :WIDTH].isnan().all()
