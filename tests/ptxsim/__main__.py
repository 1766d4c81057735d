"""Runs a random layer's kernels on the CPU, prints the error, and fails on any fault."""

import argparse
import sys
import time
from collections.abc import Sequence

from moe_gemm.backends.registry import FAMILIES, auto_precision, family_on
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.activations import ACTIVATIONS
from moe_gemm.settings import read_settings
from tests.ptxsim import layer
from tests.ptxsim.faults import KernelError
from tests.ptxsim.layer_case import LayerCase
from tests.ptxsim.machine import Machine
from tests.ptxsim.ptx_cache import compile_ptx

SIZES = {"tokens": 40, "hidden": 256, "intermediate": 128, "experts": 4, "top_k": 2, "sm_count": 2}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.ptxsim", description=__doc__)
    archs = [arch for name in ("sm90", "sm100", "sm120") for arch in FAMILIES[name].archs]
    parser.add_argument("--arch", required=True, choices=archs)
    parser.add_argument("--backend", choices=["cutedsl", "warp_mma"], default="cutedsl")
    parser.add_argument("--seed", type=int, default=0, help="of the data and the schedule")
    for name, default in SIZES.items():
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*flags, type=int, default=default, help=f"default {default}")
    parser.add_argument("--activation", choices=ACTIVATIONS, default="swiglu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: the GPU's own")
    parser.add_argument("--weights", choices=FORMATS, default="nvfp4")
    parser.add_argument("--biases", action="store_true")
    parser.add_argument("--nvfp4-input", "--nvfp4_input", action="store_true")
    parser.add_argument("--all-tactics", "--all_tactics", action="store_true")
    parser.add_argument("--forms", action="store_true", help="list the forms that were executed")
    options = parser.parse_args(argv)
    packings = family_on(options.arch, options.backend).packings
    precisions = [name for weights, name in packings if weights == options.weights]
    usual = auto_precision(FORMATS[options.weights], options.arch, has_input_scales=True)
    options.precision = options.precision or usual
    if options.precision not in precisions:
        parser.error(f"{options.arch} has no {options.precision} kernels for {options.weights}")
    if options.nvfp4_input and (options.precision, options.dtype) != ("w4a4", "bfloat16"):
        parser.error("--nvfp4-input needs w4a4 and bfloat16")
    if options.seed < 0 or any(getattr(options, name) < 1 for name in SIZES):
        parser.error("sizes must be positive, and the seed must not be negative")
    multiple = FORMATS[options.weights].size_multiple
    if options.hidden % multiple or options.intermediate % multiple:
        parser.error(f"--hidden and --intermediate must be multiples of {multiple}")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_arguments(argv)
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
        options.arch,
        options.precision,
        options.biases,
        options.nvfp4_input,
        "" if options.weights == "nvfp4" else options.weights,
        options.backend,
    )
    if options.all_tactics:
        pairs = layer.all_tactics(case)
    else:
        pairs = [layer.default_tactics(case, options.sm_count)]
    specs = [spec for tactics in pairs for spec in layer.kernels(case, tactics)]
    ptx = compile_ptx(specs, options.arch, read_settings().cache_dir)
    faults, forms = 0, set[str]()
    for tactics in pairs:
        sm_count = max(options.sm_count, layer.least_sm_count(case, tactics))
        machine, start = Machine(options.seed, sm_count, arch=options.arch), time.monotonic()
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
