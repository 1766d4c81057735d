"""`python -m moe_gemm` is `moe-gemm`."""

from moe_gemm.cli.main import main

raise SystemExit(main())
