"""The NVFP4 format: 4-bit e2m1 codes, an e4m3 scale per 16 of them, and a scale per matrix."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from moe_gemm._checks import check_tensor

BLOCK = 16
MAX_CODE = 6.0
MAX_BLOCK_SCALE = 448.0
MAX_SCALE_BYTE = 0x7E
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN_BIT = 8


@dataclass(frozen=True, eq=False)
class NVFP4Tensor:
    """Matrices whose values are `code * block_scale * global_scale`.

    Attributes:
        codes: uint8 `[..., N, K/2]`, the even element in the low nibble.
        block_scales: float8_e4m3fn `[..., N, K/16]`, row-major.
        global_scale: float32 `[...]`, a multiplier and not its reciprocal.
    """

    codes: torch.Tensor
    block_scales: torch.Tensor
    global_scale: torch.Tensor

    def __post_init__(self) -> None:
        check_tensor("codes", self.codes, (torch.uint8,))
        if self.codes.ndim < 2 or self.codes.shape[-1] % (BLOCK // 2):
            raise ValueError(
                f"codes must be [..., N, K/2] with K a multiple of {BLOCK}, "
                f"got shape {list(self.codes.shape)}"
            )
        *matrices, rows, width = self.shape
        scales_shape = (*matrices, rows, width // BLOCK)
        check_tensor(
            "block_scales", self.block_scales, (torch.float8_e4m3fn,), scales_shape, self.device
        )
        check_tensor("global_scale", self.global_scale, (torch.float32,), (*matrices,), self.device)

    def __reduce__(self) -> tuple[object, ...]:
        # torch pickles a float8 tensor, but only `torch.load` can read it back.
        return _from_bytes, (self.codes, self.block_scales.view(torch.uint8), self.global_scale)

    @property
    def shape(self) -> torch.Size:
        """The logical shape, `[..., N, K]`."""
        return torch.Size((*self.codes.shape[:-1], 2 * self.codes.shape[-1]))

    @property
    def device(self) -> torch.device:
        """Where all three tensors are."""
        return self.codes.device

    def __getitem__(self, index: int | slice) -> "NVFP4Tensor":
        """Selects matrices along the first dimension."""
        if self.codes.ndim == 2:
            raise IndexError("a single NVFP4 matrix cannot be indexed")
        return NVFP4Tensor(self.codes[index], self.block_scales[index], self.global_scale[index])

    def to(self, device: torch.device | str) -> "NVFP4Tensor":
        """The same values on a device."""
        device = torch.device(device)
        return NVFP4Tensor(
            self.codes.to(device), self.block_scales.to(device), self.global_scale.to(device)
        )

    def dequantize(self) -> torch.Tensor:
        """The values, in float32."""
        # Worked out on the device, since a copy from the host could not be captured in a graph.
        code = torch.arange(_SIGN_BIT, dtype=torch.float32, device=self.device)
        magnitudes = torch.maximum(code / 2, torch.maximum(code - 2, 2 * code - 8))
        values = torch.cat([magnitudes, -magnitudes])
        byte_values = torch.cartesian_prod(values, values).flip(1)
        decoded = torch.nn.functional.embedding(self.codes.int(), byte_values)
        blocks = decoded.reshape(*self.block_scales.shape, BLOCK)
        blocks *= self.block_scales.float()[..., None]
        return blocks.reshape(self.shape).mul_(self.global_scale[..., None, None])


class InputScales(NamedTuple):
    """W4A4's global scales of the two GEMMs' inputs, rounded to float32."""

    fc1: float
    fc2: float
    fc1_on_device: torch.Tensor
    """Stands where an NVFP4 input would have its own."""

    @staticmethod
    def on(device: torch.device, scales: tuple[float, float]) -> "InputScales":
        """For calls on a device."""
        values = torch.tensor(scales, dtype=torch.float32, device="cpu")
        return InputScales(float(values[0]), float(values[1]), values[0].to(device))


def _from_bytes(codes: torch.Tensor, scale_bytes: torch.Tensor, scale: torch.Tensor) -> NVFP4Tensor:
    return NVFP4Tensor(codes, scale_bytes.view(torch.float8_e4m3fn), scale)


def check_scales(name: str, tensor: NVFP4Tensor) -> None:
    """Refuses scales that no quantiser writes. This reads the data, so it waits for the device."""
    scale_bytes = tensor.block_scales.view(torch.uint8)
    if scale_bytes.numel() and int(scale_bytes.max()) > MAX_SCALE_BYTE:
        index = (scale_bytes > MAX_SCALE_BYTE).nonzero()[0].tolist()
        raise ValueError(
            f"{name}.block_scales must be neither negative nor NaN (bytes 0x00 to 0x7E), "
            f"got byte 0x{int(scale_bytes[tuple(index)]):02X} at {index}"
        )
    if not tensor.global_scale.isfinite().all():
        index = (~tensor.global_scale.isfinite()).nonzero()[0].tolist()
        value = float(tensor.global_scale[tuple(index)])
        raise ValueError(f"{name}.global_scale must be finite, got {value} at {index}")


def _nearest_codes(values: torch.Tensor) -> torch.Tensor:
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) * _SIGN_BIT
    for code in range(1, len(_MAGNITUDES)):
        midpoint = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
        # A tie goes to the even code.
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint
    return codes


def quantize_with_scale(tensor: torch.Tensor, global_scale: torch.Tensor) -> NVFP4Tensor:
    """Quantises under a given global scale. Values beyond its range clip; NaN stays NaN."""
    blocks = tensor.float().unflatten(-1, (tensor.shape[-1] // BLOCK, BLOCK))
    encode = (1 / global_scale)[..., None, None, None]
    # By a tensor, as the kernels divide: on a GPU, torch multiplies by a number's reciprocal.
    scales = encode * blocks.abs().amax(-1, keepdim=True) / torch.full_like(encode, MAX_CODE)
    scales = scales.clamp(max=MAX_BLOCK_SCALE).to(torch.float8_e4m3fn)
    rounded = scales.float()
    codes = _nearest_codes(torch.where(rounded > 0, blocks * encode / rounded, 0.0)).flatten(-2)
    return NVFP4Tensor(codes[..., 0::2] | (codes[..., 1::2] << 4), scales[..., 0], global_scale)


def quantize_nvfp4(tensor: torch.Tensor) -> NVFP4Tensor:
    """Quantises `[..., N, K]` with one global scale per matrix, rounding to nearest even."""
    check_tensor("tensor", tensor, (torch.float32, torch.bfloat16, torch.float16, torch.float64))
    if tensor.ndim < 2 or tensor.shape[-1] % BLOCK or tensor.numel() == 0:
        raise ValueError(
            f"tensor must be [..., N, K], not empty, with K a multiple of {BLOCK}, "
            f"got shape {list(tensor.shape)}"
        )
    tensor = tensor.detach()
    largest = torch.maximum(tensor.amax((-2, -1)), -tensor.amin((-2, -1))).float()
    if not largest.isfinite().all():
        raise ValueError("tensor must be finite in float32, got NaN or infinity")
    # The floor keeps the reciprocal finite.
    scale = (largest / (MAX_CODE * MAX_BLOCK_SCALE)).clamp(min=torch.finfo(torch.float32).tiny)
    scale = torch.where(largest > 0, scale, 1.0)
    # One matrix at a time: the float32 temporaries of all experts would not fit.
    matrices = tensor.reshape(-1, *tensor.shape[-2:])
    parts = [quantize_with_scale(*pair) for pair in zip(matrices, scale.flatten(), strict=True)]
    rows = (*tensor.shape[:-1], -1)
    return NVFP4Tensor(
        torch.stack([part.codes for part in parts]).view(rows),
        torch.stack([part.block_scales for part in parts]).view(rows),
        scale,
    )
