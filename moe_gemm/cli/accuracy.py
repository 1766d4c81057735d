"""The `moe-gemm accuracy` command."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from autotune.support.command_line import add_command
from autotune.support.progress import Progress, say
from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.loading import reading_modes, resolve_device
from moe_gemm.cli.flags import add_flag, positive_int
from moe_gemm.cli.text_file import TextFile
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.bf16 import BF16
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS, MAIN_FORMATS
from moe_gemm.integrations.transformers import library
from moe_gemm.integrations.transformers.scoring import Score, Scorer, Windows

_COLUMNS = ("Weights", "Precision", "Perplexity", "Change", "Divergence", "Same top token")
_CALIBRATION_SHARE = 4
"""So many tokens are scored for each that calibrates."""
_FEWEST_TOKENS = 2 * (_CALIBRATION_SHARE + 1)
Plan = dict[WeightFormat, list[str]]


def add_accuracy(subparsers: Any) -> None:
    """Adds `accuracy`."""
    command = add_command(subparsers, "accuracy", accuracy)
    command.add_argument(
        "model", metavar="MODEL", help="a checkpoint's folder, or a name on the Hub"
    )
    command.add_argument("text", type=Path, metavar="TEXT", help="a file of text to score")
    text = f"default: {', '.join(MAIN_FORMATS)}, or those that a quantised checkpoint is stored in"
    add_flag(command, "weights", nargs="+", choices=FORMATS, metavar="FORMAT", help=text)
    add_flag(command, "precision", nargs="+", choices=PRECISIONS, help="default: all")
    for name, default, text in (
        ("tokens", 8192, "the most tokens to score"),
        ("window", 512, "tokens that the model reads together"),
        ("batch", 16, "windows in one call of the model"),
    ):
        text = f"{text} (default: {default})"
        add_flag(command, name, type=positive_int, default=default, metavar="N", help=text)
    text = "other text, for W4A4's input scales (default: what follows the scored part of TEXT)"
    add_flag(command, "calibration", type=Path, metavar="FILE", help=text)
    add_flag(command, "device", type=_device, help="default: the current GPU, or else the CPU")


def _device(text: str) -> torch.device:
    try:
        return torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, got {text!r}") from None


def accuracy(args: argparse.Namespace) -> int:
    """Score a text with a model's experts in each format and precision, against the original."""
    # This many tokens leave the cut between scored and calibrating ones as in the whole text.
    wanted = 2 * (args.tokens + 1) + args.window
    device, text = resolve_device(args.device), TextFile(args.text, wanted)
    other_text = args.calibration and TextFile(args.calibration, wanted)
    if other_text and text.starts_like(other_text):
        raise ValueError("--calibration must be other text than is scored; or leave it out")
    try:
        library.import_transformers()
    except ImportError as error:
        raise ValueError(error) from None
    folder = library.local_folder(args.model)
    with library.quietly(), reading_modes(), torch.no_grad():
        scored, calibration = _cut(library.load_tokenizer(folder), text, other_text, args)
        scorer = Scorer(folder, device, args.batch)
        plan = _plan(scorer.stored, args)
        count, length = scored.targets.shape
        say(
            f"{args.model} on {device}: {count * length} tokens of {args.text}, "
            f"in windows of {length}"
        )
        rows = list(_score_all(scorer, plan, scored, calibration))
    alignment = ("left", "left", *["right"] * 4)
    print(tabulate(rows, _COLUMNS, "github", disable_numparse=True, colalign=alignment))
    return 0


def _cut(
    tokenizer: Any, text: TextFile, other_text: TextFile | None, args: argparse.Namespace
) -> tuple[Windows, Windows]:
    """Returns the windows to score, and others to calibrate on."""

    def encode(file: TextFile) -> list[int]:
        tokens = file.tokens(lambda text: tokenizer(text, add_special_tokens=False).input_ids)
        if len(tokens) < _FEWEST_TOKENS:
            raise ValueError(
                f"{file.path} has {len(tokens)} tokens, and at least {_FEWEST_TOKENS} are needed"
            )
        return tokens

    tokens, end = encode(text), args.tokens + 1
    if other_text:
        others = encode(other_text)
    else:
        end = min(end, len(tokens) - len(tokens) // (_CALIBRATION_SHARE + 1))
        others = tokens[end:]
    start = [t for t in tokenizer("text").input_ids[:1] if t == tokenizer.bos_token_id]
    others = others[: max(args.tokens // _CALIBRATION_SHARE, args.window) + 1]
    return Windows.cut(tokens[:end], args.window, start), Windows.cut(others, args.window, start)


def _plan(stored: list[WeightFormat], args: argparse.Namespace) -> Plan:
    """Returns the precisions to score in each format, less the reference itself."""
    default = MAIN_FORMATS.values() if stored == [BF16] else [w for w in stored if w != BF16]
    plan = {}
    for weights in [FORMATS[name] for name in args.weights] if args.weights else default:
        wanted = [name for name in weights.precisions if name in (args.precision or PRECISIONS)]
        plan[weights] = [
            n for n in wanted if ([weights], n) != (stored, weights.auto_precisions[-1])
        ]
    if args.precision and not any(set(args.precision) & {*each.precisions} for each in plan):
        titles = ", ".join(weights.name for weights in plan)
        raise ValueError(f"none of {titles} runs as {' or '.join(args.precision)}")
    return plan


def _score_all(
    scorer: Scorer, plan: Plan, scored: Windows, calibration: Windows
) -> Iterator[list[str]]:
    precisions = [PRECISIONS[name] for names in plan.values() for name in names]
    calibrates = not scorer.is_calibrated and any(row.inputs.is_calibrated for row in precisions)
    with Progress("scoring", 1 + calibrates + len(precisions)) as progress:

        def row(weights: str, precision: str) -> list[str]:
            cells = _cells(scorer.score(scored))
            # In full, so that a long run that is stopped has lost nothing.
            figures = (f"{name.lower()} {x}" for name, x in zip(_COLUMNS[2:], cells, strict=True))
            backends = " and ".join(scorer.backends)
            progress.advance(f"{weights} {precision} on {backends}: {', '.join(figures)}")
            return [weights, precision, *cells]

        names = (
            "+".join(each.name for each in scorer.stored),
            "+".join(each.auto_precisions[-1] for each in scorer.stored),
        )
        yield [*row(*names)[:3], "reference", "", ""]
        if calibrates:
            scorer.calibrate(calibration)
            progress.advance(f"calibrated on {calibration.targets.numel()} other tokens")
        for weights, wanted in plan.items():
            try:
                yield from (row(weights.name, name) for name in scorer.variants(weights, wanted))
            except CheckpointError as error:
                say(f"note: {weights.name} is not scored in full: {error}")


def _cells(score: Score) -> list[str]:
    return [
        f"{score.perplexity:.3f}",
        f"{score.change:+.1%} ± {score.change_error:.1%}",
        f"{score.divergence:.4f}",
        f"{score.agreement:.1%}",
    ]
