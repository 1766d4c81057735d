"""`python -m bench_moe` is `bench_moe`."""

from bench_moe.cli import main

raise SystemExit(main())
