"""Our ops as `tune`, `audit` and `merge` see them: from a key back to its runner."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from autotune import Catalog, Device, Key, ObsoleteKeyError, Runner, Trial, Tuner, bucket
from moe_gemm import __version__
from moe_gemm.backends import registry
from moe_gemm.backends.base import GemmTactic
from moe_gemm.backends.registry import build_launcher
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS
from moe_gemm.formats.storage import PackedWeights, RowMajorWeights, Weights
from moe_gemm.jit.cache import KernelCache
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.activations import from_key_text
from moe_gemm.ops.linear import DENSE_PACKINGS, LinearProblem, dense_precisions
from moe_gemm.ops.moe import GEMMS, MAX_ROUTES, MAX_SIZE, Problem
from moe_gemm.ops.synthetic import random_experts
from moe_gemm.settings import N_TILES, Pin, TileRule, read_settings
from moe_gemm.tuning.expert_counts import Batch, ExpertCounts, holds_counts
from moe_gemm.tuning.linear import LinearRunner
from moe_gemm.tuning.moe import Context, GemmRunner, KernelRunner, LayerRunner, tiling_name
from moe_gemm.tuning.trial_inputs import SEED, LayerTrialInputs

_DTYPES = ("bfloat16", "float16")
_PACKAGES = ("nvidia-cutlass-dsl", "triton")
_REMOVED_LAYOUTS = ("t16_c2", "t16_c1_g64", "t16_c2_g64", "t16_c2_g128")
"""Tables that a release tuned have rows for these."""


def _size(key: Key, name: str, multiple_of: int = 1) -> int:
    value = key.integer(name)
    if value < 1 or value % multiple_of:
        raise ValueError(f"{name} is {value}, and must be a positive multiple of {multiple_of}")
    if value > MAX_SIZE:
        raise ValueError(f"{name} is {value}, and may be {MAX_SIZE} at most")
    return value


def _tokens(key: Key) -> int:
    most = bucket(MAX_ROUTES // (_size(key, "top_k") if "top_k" in key.fields else 1))
    if (tokens := key.integer("tokens")) > most:
        raise ValueError(f"tokens is {tokens}, and may be {most} at most")
    return tokens


def _is_set(key: Key, name: str) -> bool:
    return name in key.fields and key.flag(name)


def _only_backend(key: Key) -> str:
    return key.text("only_backend", registry.CHOICES) if "only_backend" in key.fields else "auto"


def _weight_format(key: Key, precision: str) -> WeightFormat:
    implied = PRECISIONS[precision].implied_weights
    if implied and "weights" not in key.fields:
        return FORMATS[implied]
    names = [name for name, weights in FORMATS.items() if precision in weights.precisions]
    return FORMATS[key.text("weights", names)]


def _problem(key: Key) -> Problem:
    precision = key.text("precision", PRECISIONS)
    weights = _weight_format(key, precision)
    problem = Problem(
        hidden=_size(key, "hidden", weights.size_multiple),
        intermediate=_size(key, "intermediate", weights.size_multiple),
        num_experts=_size(key, "num_experts"),
        local_experts=_size(key, "local_experts"),
        top_k=_size(key, "top_k"),
        dtype=key.text("dtype", _DTYPES),
        activation=from_key_text(key.text("activation")),
        precision=precision,
        deterministic=key.flag("deterministic"),
        biased=_is_set(key, "biased"),
        weights=weights.name,
        batch_invariant=_is_set(key, "batch_invariant"),
    )
    if problem.local_experts > problem.num_experts:
        raise ValueError(f"local_experts is {problem.local_experts}, above num_experts")
    return problem


def _linear_problem(key: Key) -> LinearProblem:
    floats = (*_DTYPES, "float32")
    weights, dtype = key.text("weights", (*DENSE_PACKINGS, *floats)), key.text("dtype", floats)
    is_packed = weights in FORMATS and FORMATS[weights].bytes_per_weight != 1
    sizes = _size(key, "n"), _size(key, "k", FORMATS[weights].size_multiple if is_packed else 1)
    precision = ""
    if "precision" in key.fields:
        precision = key.text("precision", dense_precisions(FORMATS.get(weights)))
    calls = (LinearProblem.of(*sizes, weights, x_dtype, False) for x_dtype in floats)
    outputs = [*(call.out_dtype for call in calls if call.dtype == dtype), "float32"]
    out_dtype = key.text("out_dtype", dict.fromkeys(outputs))
    return LinearProblem(*sizes, weights, dtype, out_dtype, _is_set(key, "biased"), precision)


def _rule(key: Key, op: str) -> TileRule:
    n_tile = int(key.text(f"{op}_pin", [str(n) for n in (0, *N_TILES)]))
    # A pin overrides the threshold.
    allows_n256 = op == "fc1" or n_tile > 0 or key.flag("fc2_n256_allowed")
    return TileRule(Pin(n_tile, f"{op}_pin"), allows_n256)


@lru_cache(maxsize=1)
def _weights(problem: Problem, device: torch.device, backend: str) -> tuple[Weights, Weights]:
    """The kernels' and the reference's. The next shape is most often another bucket of these."""
    matrices, biases = random_experts(problem, torch.Generator(device).manual_seed(SEED))
    # Unpacking every expert for every bucket takes longer than the reference itself. But a
    # reference for quantised inputs needs the weights as the kernels have them.
    original = RowMajorWeights(matrices, device, biases)
    del matrices
    placed = registry.place_weights(original.row_major(), biases, device, problem, backend)
    keeps_both = isinstance(placed, PackedWeights) and not problem.inputs.is_quantized
    return placed, original if keeps_both else placed


class _RandomTrialInputs:
    """Makes its weights on the current device, when the first trial needs them."""

    def __init__(
        self, context: Context, tokens: int, cache: KernelCache, recorded: Sequence[Batch]
    ) -> None:
        self._context, self._tokens, self._cache, self._recorded = context, tokens, cache, recorded

    @cached_property
    def _bench(self) -> LayerTrialInputs:
        problem, sm_count = self._context.problem, self._context.device.sm_count
        device = torch.empty(0, device="cuda" if sm_count else "cpu").device
        placed, weights = _weights(problem, device, self._context.only_backend)
        build = partial(build_launcher, problem, placed, self._cache, sm_count)
        return LayerTrialInputs(problem, weights, self._tokens, build, self._recorded)

    def trial(self, fc1: GemmTactic, fc2: GemmTactic) -> Trial:
        return self._bench.trial(fc1, fc2)


def kernels_by_arch(runners: Iterable[Runner[Any]], *, tuning: bool) -> dict[str, list[KernelSpec]]:
    """The kernels that some runners' calls launch, and with `tuning` those that it tries."""
    specs: dict[str, dict[KernelSpec, None]] = defaultdict(dict)
    for runner in runners:
        assert isinstance(runner, KernelRunner)
        specs[runner.device.arch] |= dict.fromkeys(runner.kernels(tuning=tuning))
    return {arch: list(found) for arch, found in specs.items()}


class MoECatalog(Catalog):
    """The layer, its two GEMMs, and the dense product."""

    def __init__(self) -> None:
        self._counts = ExpertCounts()

    @cached_property
    def _cache_dir(self) -> Path:
        return read_settings().cache_dir

    def _cache(self, arch: str) -> KernelCache:
        return KernelCache(self._cache_dir, arch)

    @override
    def rebuild(self, key: Key, tuner: Tuner) -> Runner[Any]:
        op, device = key.text("op", ("layer", *GEMMS, "linear")), key.device
        tokens, backend = _tokens(key), _only_backend(key)
        if op == "linear":
            cache = self._cache(device.arch)
            return LinearRunner(_linear_problem(key), device, tokens, tuner, cache, backend)
        if op == "layer":
            context = self._context(_problem(key), device, tuner, tokens, backend)
            return LayerRunner(context, {gemm: _rule(key, gemm) for gemm in GEMMS}, tokens)
        if key.fields.get("layout") in _REMOVED_LAYOUTS:
            raise ObsoleteKeyError(f"the layout {key.fields['layout']} has been removed")
        problem = _problem(key)
        verdicts = registry.verdicts(device, problem, "auto")
        every = (t for name in registry.BACKENDS for t in registry.verdicts(device, problem, name))
        tilings = {tiling_name(tiling): tiling for tiling in every}
        tiling = tilings[key.text("layout", tilings)]
        # One that does not compete was asked for by name, and may read another packing.
        competes = tiling.backend != "torch" and tiling in verdicts and not verdicts[tiling]
        backend = "auto" if competes else tiling.backend
        context = self._context(problem, device, tuner, tokens, backend)
        return GemmRunner(context, op, tiling, _rule(key, op), tokens)

    def _context(
        self, problem: Problem, device: Device, tuner: Tuner, tokens: int, backend: str
    ) -> Context:
        context = Context(problem, device, tuner, only_backend=backend)
        recorded = self._counts.usual(problem.num_experts, problem.top_k, tokens)
        bench = _RandomTrialInputs(context, tokens, self._cache(device.arch), recorded)
        return replace(context, trial_inputs=bench)

    def prepare(self, runners: Sequence[Runner[Any]]) -> None:
        """Compiles on every core."""
        for arch, specs in kernels_by_arch(runners, tuning=True).items():
            cache = self._cache(arch)
            cache.compile(cache.missing(specs))

    def replay(self, path: Path) -> bool:
        """Takes recorded expert counts."""
        if is_counts := holds_counts(path):
            self._counts.add(path)
        return is_counts

    @override
    def versions(self) -> Mapping[str, str]:
        found = {"moe-gemm": __version__}
        for package in _PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                found[package] = metadata.version(package)
        return found
