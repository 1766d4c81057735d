"""`python -m moe_gemm` is `moe-gemm`."""

from moe_gemm.cli import main

raise SystemExit(main())
