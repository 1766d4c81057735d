"""Runs one model on a text with its experts in each format and precision, and compares them."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy, kl_div, linear
from torch.overrides import TorchFunctionMode

from moe_gemm.checkpoint.experts import Experts
from moe_gemm.checkpoint.loading import Share
from moe_gemm.checkpoint.shares import Rank
from moe_gemm.formats.base import Matrix, WeightFormat
from moe_gemm.formats.bf16 import BF16
from moe_gemm.formats.e2m1 import MAX_CODE
from moe_gemm.formats.nvfp4 import MAX_BLOCK_SCALE
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.integrations.transformers.pretrained import Pretrained
from moe_gemm.modules.fused_moe import FusedMoE


class Windows(NamedTuple):
    """Stretches of a text, which the model reads one by one with no memory of the others.

    Attributes:
        inputs: `[windows, length]`, after any token that the tokenizer puts first.
        targets: The token that follows each of the text's own.
    """

    inputs: torch.Tensor
    targets: torch.Tensor

    @staticmethod
    def cut(tokens: Sequence[int], length: int, start: Sequence[int]) -> "Windows":
        """As many whole windows as fit, or one shorter window."""
        length = min(length, len(tokens) - 1)
        spans = torch.tensor(tokens).unfold(0, length + 1, length)
        starts = torch.tensor(start, dtype=torch.long).expand(len(spans), -1)
        return Windows(torch.cat([starts, spans[:, :-1]], 1), spans[:, 1:])


class Score(NamedTuple):
    """How a variant of the model predicts a text, beside the reference.

    Attributes:
        change: Of the perplexity, as a fraction.
        change_error: Its standard error, from the differences token by token.
        divergence: The mean Kullback-Leibler divergence from the reference's prediction, in nats.
        agreement: The share of tokens at which both find the same token the likeliest.
    """

    perplexity: float
    change: float
    change_error: float
    divergence: float
    agreement: float


class _ProductsInFloat32(TorchFunctionMode):
    """Most CPUs multiply bfloat16 several times more slowly, for the same float32 sums."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (linear, torch._grouped_mm) or not args[0].is_cpu:
            return func(*args, **kwargs or {})
        wide = (a.float() if getattr(a, "dtype", None) == torch.bfloat16 else a for a in args)
        return func(*wide, **kwargs or {}).to(args[0].dtype)


class Scorer:
    """Holds the model, whose experts are at first the reference: as stored, with 16-bit inputs.

    Args:
        folder: The checkpoint's.
        device: Holds the model.
        batch: The windows in one call. On a CPU, each call dequantises each expert once.

    Attributes:
        stored: The experts' formats in the checkpoint.
    """

    def __init__(self, folder: Path, device: torch.device, batch: int) -> None:
        self._pretrained = Pretrained(folder, torch.bfloat16)
        self._experts, self._device, self._batch = self._pretrained.experts, device, batch
        self._model = self._pretrained.load_around(self._experts, device)
        self._layers: dict[str, FusedMoE] = {}
        self._input_scales: dict[str, tuple[float, float]] = {}
        self._reference: list[torch.Tensor] = []
        formats = {
            p: experts.reader("up", 0).format or BF16 for p, experts in self._experts.items()
        }
        self.stored = list(dict.fromkeys(formats.values()))
        for prefix, weights in formats.items():
            share = self._share(prefix, weights, weights.auto_precisions[-1])
            self._install(prefix, share.build(FusedMoE, device))

    @property
    def is_calibrated(self) -> bool:
        """Whether the checkpoint has input scales of its own, which serving would use."""
        return all(experts.reader("up", 0).has_input_scale for experts in self._experts.values())

    @property
    def backends(self) -> list[str]:
        """Those of the layers that are in the model now."""
        return sorted({layer.backend for layer in self._layers.values()})

    def _share(self, prefix: str, weights: WeightFormat, precision: str) -> Share:
        options: dict[str, Any] = {"precision": precision, "deterministic": True}
        if PRECISIONS[precision].inputs.is_calibrated:
            options["input_scales"] = self._input_scales.get(prefix)
        return Share(self._experts[prefix], Rank(), weights.name, options)

    def _install(self, prefix: str, layer: FusedMoE) -> None:
        self._layers[prefix] = layer
        self._pretrained.install(self._model, prefix, layer)

    def variants(self, weights: WeightFormat, precisions: Sequence[str]) -> Iterator[str]:
        """Puts the experts into a format, and yields each precision while the model runs in it."""
        rounded: dict[str, list[Matrix | None]] = {}
        for precision in precisions:
            for prefix in self._experts:
                share = self._share(prefix, weights, precision)
                matrices = rounded.pop(prefix, None) or share.matrices(self._device)
                if precision != precisions[-1]:
                    rounded[prefix] = _moved(matrices, torch.device("cpu"))
                arguments: list[Any] = _moved(matrices, self._device)
                self._install(prefix, FusedMoE(*arguments, **share.options(self._device)))
            yield precision

    def calibrate(self, windows: Windows) -> None:
        """Sets W4A4's input scales from the largest values that reach each GEMM now."""
        peaks = {prefix: [0.0, 0.0] for prefix in self._experts}
        hooks = [
            layer.register_forward_pre_hook(partial(_note_peaks, self._experts[p], peaks[p]))
            for p, layer in self._layers.items()
        ]
        for inputs in windows.inputs.split(self._batch):
            self._predict(inputs)
        for hook in hooks:
            hook.remove()
        for prefix, (fc1, fc2) in peaks.items():
            largest = MAX_CODE * MAX_BLOCK_SCALE
            self._input_scales[prefix] = (fc1 or 1) / largest, (fc2 or 1) / largest

    def _predict(self, inputs: torch.Tensor) -> Any:
        with _ProductsInFloat32():
            return self._model(inputs.to(self._device), use_cache=False).logits

    def _logits(self, windows: Windows) -> Iterator[torch.Tensor]:
        for inputs in windows.inputs.split(self._batch):
            yield from self._predict(inputs)[:, -windows.targets.shape[1] :]

    def score(self, windows: Windows) -> Score:
        """The first call fixes the reference, and keeps its logits in host memory."""
        logits: Iterator[torch.Tensor] | list[torch.Tensor] = self._logits(windows)
        if not self._reference:
            logits = self._reference = [window.cpu() for window in logits]
        rows = zip(logits, self._reference, windows.targets, strict=True)
        per_token = [_compare(*(t.to(self._device) for t in row)) for row in rows]
        loss, excess, divergence, agreement = torch.cat(per_token, 1).cpu().double()
        ratio = math.exp(excess.mean())
        error = ratio * float(excess.std(correction=0)) / math.sqrt(len(excess))
        return Score(
            float(loss.mean().exp()),
            ratio - 1,
            error,
            float(divergence.mean()),
            float(agreement.mean()),
        )


def _moved(matrices: list[Matrix | None], device: torch.device) -> list[Matrix | None]:
    return [None if matrix is None else matrix.to(device) for matrix in matrices]


def _compare(logits: torch.Tensor, reference: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each token: the loss, its excess over the reference's, the divergence, the agreement."""
    ours, theirs = (each.float().log_softmax(1) for each in (logits, reference))
    loss, their_loss = (cross_entropy(each, targets, reduction="none") for each in (ours, theirs))
    divergence = kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
    return torch.stack([loss, loss - their_loss, divergence, ours.argmax(1) == theirs.argmax(1)])


def _note_peaks(
    experts: Experts, peaks: list[float], layer: FusedMoE, arguments: tuple[torch.Tensor, ...]
) -> None:
    """The layer never shows FC2's input, so that is worked out again from the stored weights."""
    x, ids, _ = arguments
    activation = experts.activation()
    for expert in ids.unique().tolist():
        rows, sums = x[(ids == expert).any(1)].float(), []
        for kind in experts.kinds[:-1]:
            reader = experts.reader(kind, expert)
            bias = reader.bias(reader.spans[0]).to(x.device) if experts.has_bias(kind) else None
            sums.append(linear(rows, reader.values(x.device).float(), bias))
        for gemm, values in enumerate((rows, activation(*sums))):
            peaks[gemm] = max(peaks[gemm], float(values.abs().max()))
