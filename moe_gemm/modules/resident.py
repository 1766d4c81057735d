"""Where a layer's weights live, and how they follow moves, copies and loads as a module's do."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from typing_extensions import override

from autotune import Device
from moe_gemm.backends import registry
from moe_gemm.formats.base import Matrices, zeros_without_memory
from moe_gemm.formats.nvfp4 import InputScales
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import common_format
from moe_gemm.formats.storage import RowMajorWeights, Weights
from moe_gemm.modules import arguments, expert_major, handles, moves, state
from moe_gemm.modules.executor import Executor, ProblemMaker
from moe_gemm.modules.whole_loads import LoadsWhole
from moe_gemm.ops.moe import Problem, dtype_name
from moe_gemm.settings import Settings


def _make_problem(top_k: int, dtype: torch.dtype, **options: Any) -> Problem:
    return Problem(top_k=top_k, dtype=dtype_name(dtype), **options)


class ResidentExperts(LoadsWhole):
    """The part of `FusedMoE` that holds the weights, packed for their device, and their executor.

    Args:
        contents: Checked already.
        problem: The fields of a `Problem` that neither the contents nor a call give.
        precision: As the caller gave it. The first device with storage settles `auto`.
        backend: As the caller gave it.
        settings: As the layer read them.
    """

    def __init__(
        self,
        contents: state.Contents,
        problem: dict[str, Any],
        precision: str,
        backend: str,
        settings: Settings,
    ) -> None:
        super().__init__()
        up = contents.matrices["up"]
        self._format, self._problem_fields = common_format(contents.matrices), problem
        self._wanted_precision, self._wanted_backend, self._settings = precision, backend, settings
        self._input_scales = contents.input_scales
        self._place(contents, up.device)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self._executor.weights.device

    def _problem(self, shape: torch.Size, is_biased: bool, precision: str) -> ProblemMaker:
        return partial(
            _make_problem,
            local_experts=shape[0],
            intermediate=shape[1],
            hidden=shape[2],
            precision=precision,
            biased=is_biased,
            weights=self._format.name,
            **self._problem_fields,
        )

    def _check_precision(self, matrices: Matrices, precision: str) -> None:
        for name, matrix in matrices.items():
            if matrix.device.type != "meta":
                self._format.check_precision(name, matrix, precision)

    def _place(self, contents: state.Contents, device: torch.device) -> None:
        """Takes new storage. If that fails, the layer stays as it was."""
        matrices, biases, pair = contents
        pair = pair or self._input_scales
        wanted = self._wanted_precision
        precision = arguments.check_precision(wanted, self._format, device, bool(pair))
        self._check_precision(matrices, precision)
        backend = moves.backend_on(device, self._wanted_backend)
        problem = self._problem(matrices["up"].shape, bool(biases), precision)
        sample = problem(1, torch.bfloat16)
        weights = registry.place_weights(matrices, biases, device, sample, backend)
        is_calibrated = PRECISIONS[precision].inputs.is_calibrated
        scales = InputScales.on(device, pair) if pair and is_calibrated else None
        self._adopt(weights, scales, precision).announce_fallback()
        self._input_scales, self._placed_on = pair, (device, Device.of(device))
        self._wanted_precision = wanted if device.type == "meta" else precision

    def _adopt(self, weights: Weights, scales: InputScales | None, precision: str) -> Executor:
        problem = self._problem(weights.shape("up"), bool(weights.biases), precision)
        backend = moves.backend_on(weights.device, self._wanted_backend)
        executor = padded = Executor(weights, problem, self._settings, scales, backend)
        if self._settings.fc2_n256_min_tokens:
            settings = expert_major.without_token_count(self._settings)
            padded = Executor(weights, problem, settings, scales, backend)
        self._executor: Executor = executor
        self._expert_major_executor, self._precision = padded, precision
        self._handle = handles.new_handle(self, weights.device)
        return executor

    def _twin(self, settings: Settings) -> Self:
        """Returns another layer on the same storage."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _settings=settings)
        twin._adopt(self._executor.weights, self._executor.scales, self._precision)
        return twin

    def _move(self, weights: Weights, device: torch.device) -> None:
        """The meta device has no values to take or to give, so then zeros stand in."""
        if "meta" in (device.type, weights.device.type):
            zeros = partial(zeros_without_memory, device=device)
            matrices = {n: self._format.blank(weights.shape(n), zeros) for n in weights.names}
            biases = {n: zeros(bias.shape, bias.dtype) for n, bias in weights.biases.items()}
            self._place(state.Contents(matrices, biases, None), device)
        else:
            self._place(state.Contents(weights.row_major(), weights.biases, None), device)

    def _overwrite(self, contents: state.Contents) -> None:
        """Loads in place, so that captured graphs see the new values."""
        if contents.matrices["up"].device.type == "meta" != self.device.type:
            raise ValueError(moves.NO_VALUES)
        self._check_precision(contents.matrices, self._precision)
        state.load(self._executor.weights, self._executor.scales, contents)
        self._input_scales = contents.input_scales or self._input_scales

    def _check_stored(self) -> None:
        """Checks weights that were written straight into a CPU layer's storage."""
        if isinstance(weights := self._executor.weights, RowMajorWeights):
            self._check_precision(weights.row_major(), self._precision)

    def __getstate__(self) -> dict[str, Any]:
        # An executor holds addresses, loaded code and the choices that its settings led to.
        attributes = super().__getstate__()  # type: ignore[no-untyped-call]
        for name in ("_executor", "_expert_major_executor", "_handle"):
            del attributes[name]
        return {**attributes, "_stored": (self._executor.weights, self._executor.scales)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        weights, scales = vars(self).pop("_stored")
        # `map_location`, or another machine, may put the weights where another packing is read.
        if self._placed_on == (weights.device, Device.of(weights.device)):
            self._adopt(weights, scales, self._precision)
        else:
            self._move(weights, weights.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if (device := moves.destination(fn, self.device)) != self.device:
            self._move(self._executor.weights, device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key, tensor in state.to_state(self._executor.weights, self._executor.scales).items():
            destination[prefix + key] = tensor

    @override
    def _required_keys(self, prefix: str) -> list[str]:
        return [prefix + key for key in state.required_keys(self._executor.weights)]

    @override
    def _optional_keys(self, given: Mapping[str, Any], prefix: str) -> list[str]:
        names = self._executor.weights.names
        parts = (key for n in names for key in self._format.keys_in(given, f"{prefix}{n}."))
        return [*parts, prefix + state.INPUT_SCALES]

    @override
    def _check_state(self, given: Mapping[str, Any], prefix: str, assign: bool) -> None:
        if contents := self._read_state(given, prefix, assign):
            self._check_precision(contents.matrices, self._precision)
            if contents.matrices["up"].device.type != "meta" and not assign:
                self._executor.weights.check(contents.matrices)

    def _read_state(
        self, given: Mapping[str, Any], prefix: str, assign: bool
    ) -> state.Contents | None:
        """Returns the layer's part of a state, or None if the state has nothing of it."""
        own = self._required_keys(prefix)
        if absent := [key for key in own if key not in given]:
            if len(absent) == len(own):
                return None
            raise ValueError(f"FusedMoE loads all its tensors or none; {absent[0]} is missing")
        super()._check_state(given, prefix, assign)
        contents = state.from_state(self._executor.weights, given, prefix)
        moves.check_values(own[0], contents.matrices["up"].device, self.device, assign)
        return contents

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        metadata, _, missing_keys, unexpected_keys, _ = others
        own = self._required_keys(prefix)
        known = {*own, *self._optional_keys(state_dict, prefix)}
        unexpected_keys += [k for k in state_dict if k.startswith(prefix) and k not in known]
        missing_keys += [key for key in own if key not in state_dict]
        with self._refusing():
            if contents := self._read_state(state_dict, prefix, moves.is_assigning(metadata)):
                source = contents.matrices["up"].device
                device = moves.after_loading(own[0], source, self.device, metadata)
                if device == self.device:
                    self._overwrite(contents)
                else:
                    self._place(contents, device)
