"""Times a tuned `Linear` beside `torch.nn.functional.linear` on the same weights in bfloat16."""

import argparse
from collections.abc import Sequence
from functools import partial
from statistics import median

import torch

import autotune
from autotune.runner import Timed
from autotune.timing import time_on_gpu
from moe_gemm import Linear, quantize_nvfp4
from moe_gemm.cli.flags import add_flag, positive_int
from moe_gemm.formats.base import Matrix, values_of
from moe_gemm.tuning.accuracy import check_output

SHAPES = ((64, 7168), (256, 7168), (1024, 7168), (2048, 7168), (7168, 2048))
TOKENS = (1, 16, 64, 256, 4096)
ARMS = ("torch", "bf16", "cutedsl only", "nvfp4")


def _shape(text: str) -> tuple[int, int]:
    n, _, k = text.partition("x")
    return positive_int(n), positive_int(k)


def _tuned_trial(module: Linear, weight: Matrix, x: torch.Tensor) -> autotune.Trial:
    def check() -> float:
        return check_output(module(x), x.double() @ values_of(weight).double().T)

    with autotune.tuning():
        check()
    return autotune.Trial(run=partial(module, x), check=check)


def measure(n: int, k: int, token_counts: Sequence[int], rounds: int) -> None:
    """Prints a table row for each token count."""
    generator = torch.Generator("cuda").manual_seed(0)
    normal = partial(torch.randn, generator=generator, device="cuda", dtype=torch.bfloat16)
    weight = normal(n, k)
    quantized = quantize_nvfp4(weight)
    arms: list[tuple[Linear, Matrix]] = [
        (Linear(weight), weight),
        (Linear(weight, backend="cutedsl"), weight),
        (Linear(quantized), quantized),
    ]
    with autotune.tuning():
        for module, _ in arms:
            module.warmup(max(token_counts))
    for tokens in token_counts:
        x = normal(tokens, k)
        plain = Timed(run=partial(torch.nn.functional.linear, x, weight))
        trials = [plain, *(_tuned_trial(module, matrix, x) for module, matrix in arms)]
        winners = ["", *(f" {module.explain(tokens)['choice']['backend']}" for module, _ in arms)]
        times = map(median, time_on_gpu(trials, rounds))
        cells = [f"{us:.1f}{winner}" for us, winner in zip(times, winners, strict=True)]
        print(f"| {n} x {k} | {tokens} | {' | '.join(cells)} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the benchmark, and prints its table."""
    parser = argparse.ArgumentParser(prog="python -m bench_moe.linear", description=__doc__)
    add_flag(parser, "shapes", nargs="+", type=_shape, default=SHAPES, metavar="NxK")
    add_flag(parser, "num_tokens", nargs="+", type=positive_int, default=TOKENS, metavar="T")
    add_flag(parser, "iters", type=positive_int, default=31, metavar="N", help="default: 31")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    print(f"Microseconds on {torch.cuda.get_device_name()}, by graph replay from a cold L2")
    print(f"| N x K | Tokens | {' | '.join(ARMS)} |")
    for n, k in args.shapes:
        try:
            measure(n, k, args.num_tokens, args.iters)
        except ValueError as error:
            parser.error(f"{n}x{k}: {error}")


if __name__ == "__main__":
    main()
