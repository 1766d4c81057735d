"""NVFP4 in the order of `fragments`, with scales that decode in two instructions."""

from functools import cache

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats.geometry import CHUNK_K, PANEL_UNITS, UNIT_BYTES, UNIT_CODE_BYTES, cdiv
from moe_gemm.formats.nvfp4 import BLOCK, MAX_SCALE_BYTE
from moe_gemm.formats.packings import fragments
from moe_gemm.formats.packings.nvfp4_packing import NVFP4Packing

# How far left each of a word's four scale bytes is rotated, by step and then row.
_SCALE_ROTATIONS = (4, 20, 28, 12)
_SCALE_EXPONENT_BIAS = 21
# Row-major axes: panel, unit, row half, row; then chunk, word, step within the word.
_SCALE_ORDER = (0, 4, 1, 3, 5, 6, 2)


@cache
def _scale_tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the tables from an e4m3 byte to the packed scale, and back."""
    byte = torch.arange(256, device="cpu")
    e4m3 = byte[1 : MAX_SCALE_BYTE + 1]
    # float32's exponent and top three mantissa bits, which normalises e4m3's subnormals.
    bits = e4m3.to(torch.uint8).view(torch.float8_e4m3fn).float().view(torch.int32) >> 20
    packed = bits.long() + ((_SCALE_EXPONENT_BIAS - 127) << 3)
    encode, decode = torch.zeros_like(byte), torch.zeros_like(byte)
    encode[e4m3], decode[packed] = packed, e4m3
    return encode.to(device, torch.uint8), decode.to(device, torch.uint8)


class NVFP4Fragments(NVFP4Packing):
    """A panel is chunks of units. Codes under a zero scale become zero."""

    @override
    def panel_shape(self, width: int) -> tuple[int, ...]:
        return cdiv(width, CHUNK_K), PANEL_UNITS, UNIT_BYTES

    @override
    def pack_panels(self, codes: torch.Tensor, scale_bytes: torch.Tensor) -> torch.Tensor:
        rows, blocks = scale_bytes.shape
        padding = (0, -blocks % (CHUNK_K // BLOCK))
        # The packed form has no zero scale.
        codes = codes.reshape(rows, blocks, BLOCK // 2) * (scale_bytes != 0)[..., None]
        code_words = fragments.pack_codes(pad(codes, (0, 0, *padding)).flatten(1))
        scales = _scale_tables(codes.device)[0][pad(scale_bytes, padding).int()].contiguous()
        by_word = fragments.split_rows(scales, 2, 2).permute(_SCALE_ORDER).flatten(-2)
        scale_words = fragments.rotate_into_words(by_word, _SCALE_ROTATIONS)
        return torch.cat([code_words, scale_words.flatten(3)], -1).view(torch.uint8)

    @override
    def unpack_panels(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        code_words, scale_words = packed.view(torch.int32).split(UNIT_CODE_BYTES // 4, -1)
        by_word = fragments.rotate_out_of_words(scale_words.unflatten(-1, (8, 2)), _SCALE_ROTATIONS)
        scales = _scale_tables(packed.device)[1][by_word].unflatten(-1, (2, 2))
        return fragments.unpack_codes(code_words), fragments.restore_rows(scales, _SCALE_ORDER)


NVFP4_FRAGMENTS = NVFP4Fragments()
