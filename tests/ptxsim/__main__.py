"""Runs a random layer's kernels on the CPU, prints the error, and fails on any fault."""

import argparse
import sys
import time
from collections.abc import Sequence

from moe_gemm import GeGLU, ReLU2, SwiGLU
from moe_gemm.nvfp4 import BLOCK
from moe_gemm.settings import read_settings
from tests.ptxsim import hopper
from tests.ptxsim.faults import KernelError
from tests.ptxsim.layer_case import LayerCase
from tests.ptxsim.machine import Machine
from tests.ptxsim.ptx_cache import compile_ptx

LAYERS = {hopper.ARCH: hopper}
"""By architecture, a module with `default_tactics`, `all_tactics`, `kernels` and `run_layer`."""
ACTIVATIONS = {activation.name: activation for activation in (SwiGLU(), GeGLU(), ReLU2())}
SIZES = {"tokens": 40, "hidden": 256, "intermediate": 128, "experts": 4, "top_k": 2, "sm_count": 2}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.ptxsim", description=__doc__)
    parser.add_argument("--arch", required=True, choices=["sm_90", "sm_100", "sm_103"])
    parser.add_argument("--seed", type=int, default=0, help="of the data and the schedule")
    for name, default in SIZES.items():
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*flags, type=int, default=default, help=f"default {default}")
    parser.add_argument("--activation", choices=ACTIVATIONS, default="swiglu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--all-tactics", "--all_tactics", action="store_true")
    parser.add_argument("--forms", action="store_true", help="list the forms that were executed")
    options = parser.parse_args(argv)
    if options.arch not in LAYERS:
        parser.error(f"moe-gemm has no {options.arch} kernels yet, so there is nothing to run")
    if options.seed < 0 or any(getattr(options, name) < 1 for name in SIZES):
        parser.error("sizes must be positive, and the seed must not be negative")
    if options.hidden % BLOCK or options.intermediate % BLOCK:
        parser.error(f"--hidden and --intermediate must be multiples of {BLOCK}")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_arguments(argv)
    layer = LAYERS[options.arch]
    case = LayerCase(
        options.seed,
        options.tokens,
        options.hidden,
        options.intermediate,
        options.experts,
        options.top_k,
        ACTIVATIONS[options.activation],
        options.dtype,
        options.deterministic,
    )
    if options.all_tactics:
        pairs = layer.all_tactics(case)
    else:
        pairs = [layer.default_tactics(case, options.sm_count)]
    specs = [spec for tactics in pairs for spec in layer.kernels(case, tactics)]
    ptx = compile_ptx(specs, options.arch, read_settings().cache_dir)
    faults, forms = 0, set[str]()
    for tactics in pairs:
        machine, start = Machine(options.seed, options.sm_count), time.monotonic()
        try:
            outcome = f"relative error {layer.run_layer(case, tactics, ptx, machine):.5f}"
        except KernelError as error:
            outcome, faults = f"FAULT: {error}", faults + 1
        seconds = time.monotonic() - start
        print(f"fc1 {tactics[0]}, fc2 {tactics[1]} ({seconds:.1f} s): {outcome}", flush=True)
        forms |= machine.forms
    if options.forms:
        print(*sorted(forms), sep="\n")
    print(f"{len(pairs) - faults} of {len(pairs)} passed")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
