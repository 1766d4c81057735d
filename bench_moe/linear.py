"""Times a tuned `Linear` beside `torch.nn.functional.linear` on the same weights in bfloat16."""

import argparse
from collections.abc import Sequence
from functools import partial
from statistics import median

import torch

import autotune
from autotune.runner import Timed
from autotune.support.command_line import run_command
from autotune.timing import time_on_gpu
from bench_moe.failures import Failures
from bench_moe.flags import iteration_count
from moe_gemm import Linear, quantize_nvfp4
from moe_gemm.cli.flags import add_flag, positive_int
from moe_gemm.formats.base import Matrix, values_of
from moe_gemm.tuning.accuracy import check_output

SHAPES = ((64, 7168), (256, 7168), (1024, 7168), (2048, 7168), (7168, 2048))
TOKENS = (1, 16, 64, 256, 4096)
ARMS = ("torch", "bf16", "cutedsl only", "nvfp4")
Arms = dict[str, tuple[Linear, Matrix]]


def _shape(text: str) -> tuple[int, int]:
    n, _, k = text.partition("x")
    return positive_int(n), positive_int(k)


def _tuned_trial(module: Linear, weight: Matrix, x: torch.Tensor) -> autotune.Trial:
    def check() -> float:
        return check_output(module(x), x.double() @ values_of(weight).double().T)

    with autotune.tuning():
        check()
    return autotune.Trial(run=partial(module, x), check=check)


def _cells(arms: Arms, x: torch.Tensor, weight: torch.Tensor, rounds: int) -> tuple[str, Failures]:
    """Returns a row's times, and the failure of each arm that has none."""
    failures = Failures()
    trials = {
        ARMS[0]: Timed(run=partial(torch.nn.functional.linear, x, weight)),
        **failures.attempt(arms, lambda _, arm: _tuned_trial(*arm, x)),
    }
    cells = dict.fromkeys(ARMS, "-")
    for name, times in zip(trials, time_on_gpu([*trials.values()], rounds), strict=True):
        winner = arms[name][0].explain(len(x))["choice"]["backend"] if name in arms else ""
        cells[name] = f"{median(times):.1f} {winner}".strip()
    return " | ".join(cells.values()), failures


def measure(
    shape: tuple[int, int],
    token_counts: Sequence[int],
    rounds: int,
    device: torch.device,
    failures: Failures,
) -> None:
    """Prints a table row for each token count."""
    (n, k), generator = shape, torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    weight = normal(n, k)
    quantized = quantize_nvfp4(weight)
    arms: Arms = {}
    options: list[tuple[Matrix, str]] = [(weight, "auto"), (weight, "cutedsl"), (quantized, "auto")]
    for name, (matrix, backend) in zip(ARMS[1:], options, strict=True):
        with failures.of(f"{name} at {n} x {k}"), autotune.tuning():
            arms[name] = Linear(matrix, backend=backend), matrix
            arms[name][0].warmup(max(token_counts))
    for tokens in token_counts:
        with failures.of(row := f"{n} x {k}, {tokens} tokens"):
            cells, failed = _cells(arms, normal(tokens, k), weight, rounds)
            print(f"| {n} x {k} | {tokens} | {cells} |", flush=True)
            failures |= {f"{name} at {row}": failure for name, failure in failed.items()}


def _benchmark(args: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        raise ValueError("torch sees no GPU")
    print(f"Microseconds on {torch.cuda.get_device_name()}, by graph replay from a cold L2")
    print(f"| N x K | Tokens | {' | '.join(ARMS)} |")
    failures = Failures()
    for n, k in args.shapes:
        with failures.of(f"{n} x {k}"):
            measure((n, k), args.num_tokens, args.iters, torch.device("cuda"), failures)
    return failures.report()


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the benchmark, prints its table, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="python -m bench_moe.linear", description=__doc__)
    parser.set_defaults(run=_benchmark)
    add_flag(parser, "shapes", nargs="+", type=_shape, default=SHAPES, metavar="NxK")
    add_flag(parser, "num_tokens", nargs="+", type=positive_int, default=TOKENS, metavar="T")
    add_flag(parser, "iters", type=iteration_count, default=31, metavar="N", help="default: 31")
    return run_command(parser, argv)


if __name__ == "__main__":
    raise SystemExit(main())
