"""Has DeepEP's low-latency mode send FP8 that the layer need not round again."""

from typing import Any


class PowerOfTwoScales:
    """Stands for DeepEP's buffer. The engines have it round scales only if it also packs them."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)

    def low_latency_dispatch(self, *args: Any, **options: Any) -> Any:
        """Asks for float32 scales that are powers of two."""
        options |= {"round_scale": True, "use_ue8m0": False}
        return self._buffer.low_latency_dispatch(*args, **options)
