"""Where a pickled `NVFP4Tensor` of release 2ab7912 looks for its constructor."""

from moe_gemm.formats.nvfp4 import NVFP4Tensor, _from_bytes

__all__ = ["NVFP4Tensor", "_from_bytes"]
