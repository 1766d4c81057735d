"""A random layer and call, with an empty expert, uneven experts and ids that are not local."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from moe_gemm import NVFP4Tensor, SwiGLU, quantize_nvfp4
from moe_gemm.backends.base import Family
from moe_gemm.backends.registry import home_family
from moe_gemm.formats.nvfp4 import NVFP4
from moe_gemm.ops.activations import Activation
from moe_gemm.ops.moe import MAX_RELATIVE_ERROR, MAX_ROW_ERROR, Problem
from tests.ptxsim.faults import Kind, require
from tests.support import a8, reference

EXPERT_OFFSET = 3
_FOREIGN_SHARE = 0.15


def as_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


def check_accuracy(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 error, if it is within the bounds overall and in each row."""
    wrong, sizes = (actual.double() - expected).norm(dim=1), expected.norm(dim=1)
    error = float(wrong.norm() / sizes.norm()) if wrong.norm() != 0 else 0.0
    bad_rows = (~(wrong <= MAX_ROW_ERROR * sizes)).nonzero().flatten().tolist()
    require(
        error <= MAX_RELATIVE_ERROR and not bad_rows,
        Kind.WRONG_RESULT,
        f"relative error {error:.3g}; {len(bad_rows)} rows are beyond their bound: {bad_rows[:8]}",
    )
    return error


@dataclass(frozen=True)
class LayerCase:
    seed: int
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    activation: Activation = SwiGLU()
    dtype: str = "bfloat16"
    deterministic: bool = False
    arch: str = "sm_90"
    precision: str = "w4a16"
    biased: bool = False
    quantized_x: bool = False
    weights: str = ""
    backend: str = "cutedsl"

    @property
    def family(self) -> Family:
        return home_family(self.arch, self.problem, self.backend)

    max_sms: int | None = None

    @cached_property
    def problem(self) -> Problem:
        return Problem(
            self.hidden,
            self.intermediate,
            self.experts + 2 * EXPERT_OFFSET,
            self.experts,
            self.top_k,
            self.dtype,
            self.activation,
            self.precision,
            self.deterministic,
            self.biased,
            self.weights or "nvfp4",
        )

    @property
    def input_scales(self) -> tuple[float, float] | None:
        """A few values clip under them. The first is a power of two, so x has exact ties."""
        return (2.0**-10, float(np.float32(0.0023))) if self.problem.w4a4 else None

    @cached_property
    def biases(self) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(self.seed + 1)
        shapes = {name: w.shape[:2] for name, w in self.matrices.items() if self.biased}
        return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}

    @cached_property
    def matrices(self) -> dict[str, NVFP4Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        inward = (self.experts, self.intermediate, self.hidden)
        shapes = {"gate": inward, "up": inward, "down": (self.experts, self.hidden, inward[1])}
        if not self.activation.gated:
            del shapes["gate"]
        if self.weights:
            return {n: a8.random_matrix(self.weights, s, generator) for n, s in shapes.items()}
        matrices = {name: NVFP4.random(shape, generator) for name, shape in shapes.items()}
        if self.precision == "bf16":
            return {name: matrix.dequantize().bfloat16() for name, matrix in matrices.items()}
        return matrices

    @cached_property
    def inputs(self) -> tuple[torch.Tensor | NVFP4Tensor, torch.Tensor, torch.Tensor]:
        """x, ids and routing weights. Odd seeds have 64-bit ids."""
        random = np.random.default_rng(self.seed)
        shape = (self.tokens, self.top_k)
        popularity = random.permutation(self.experts) + (self.experts == 1)
        ids = random.choice(self.experts, shape, p=popularity / popularity.sum()) + EXPERT_OFFSET
        foreign = [-1, EXPERT_OFFSET - 1, EXPERT_OFFSET + self.experts, self.problem.num_experts]
        ids = np.where(random.random(shape) < _FOREIGN_SHARE, random.choice(foreign, shape), ids)
        x = torch.tensor(random.standard_normal((self.tokens, self.hidden)))
        quantize = quantize_nvfp4 if self.problem.w4a4 else a8.in_groups
        return (
            quantize(x) if self.quantized_x else x.to(getattr(torch, self.dtype)),
            torch.tensor(ids, dtype=torch.int64 if self.seed % 2 else torch.int32),
            torch.tensor(0.1 + random.random(shape), dtype=torch.float32),
        )

    def expected(self, own_hidden: torch.Tensor | None = None) -> torch.Tensor:
        names = ("gate", "up", "down")
        moe = partial(reference.moe, input_scales=self.input_scales)
        return (a8.moe if self.precision.endswith("a8") else moe)(
            [self.matrices.get(name) for name in names],
            self.activation,
            *self.inputs,
            expert_offset=EXPERT_OFFSET,
            biases=[self.biases.get(name) for name in names],
            own_hidden=own_hidden,
        )

    def unrounded(self) -> torch.Tensor:
        """What a kernel gives that multiplies the precision's weights by unrounded activations."""
        names = ("gate", "up", "down")
        return a8.unrounded_moe(
            [self.matrices.get(name) for name in names],
            self.precision,
            self.activation,
            *self.inputs,
            expert_offset=EXPERT_OFFSET,
            biases=[self.biases.get(name) for name in names],
        )
