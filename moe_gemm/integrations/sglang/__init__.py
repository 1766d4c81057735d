"""The SGLang plug-in, which `--moe-runner-backend moe_gemm` turns on."""
