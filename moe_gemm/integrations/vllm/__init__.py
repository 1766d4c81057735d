"""The vLLM plug-in. Every vLLM process imports this, so it imports nothing until switched on."""

import os


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    switch = os.environ.get("MOE_GEMM_VLLM", "").strip()
    if switch not in ("", "0", "1"):
        raise ValueError(f"MOE_GEMM_VLLM must be unset, empty, 0 or 1, got {switch!r}")
    if switch == "1":
        from moe_gemm.integrations.vllm.attachment import attach  # noqa: PLC0415

        attach()
