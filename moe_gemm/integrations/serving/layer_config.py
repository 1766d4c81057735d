"""From an engine's module of expert parameters to a `FusedMoE`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from moe_gemm import FusedMoE
from moe_gemm._checks import ACTIVATION_DTYPES
from moe_gemm.formats.base import Matrices, Matrix, WeightFormat, values_of
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS
from moe_gemm.integrations.serving.fine_blocks import FineBlocks
from moe_gemm.integrations.serving.kernels import missing_kernels
from moe_gemm.integrations.serving.options import plugin_settings
from moe_gemm.integrations.serving.parameters import Rows, expert_parameters, values_by_expert
from moe_gemm.integrations.serving.schemes import Scheme
from moe_gemm.modules.arguments import calibrated_precisions, check_matrix, check_precision
from moe_gemm.ops.activations import Activation
from moe_gemm.ops.moe import Problem

_CHANNEL_AXES = {"gate": 1, "up": 1, "down": 2}


def rounding_for(scheme: Scheme) -> str | None:
    """The format to which `MOE_GEMM_QUANTIZE` has a scheme's weights rounded, or None."""
    wanted = plugin_settings().quantize
    return None if scheme.is_quantized or wanted == scheme.weights else wanted


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """All that is known of one rank's experts before their weights are loaded.

    Attributes:
        name: The engine's name for the layer, for messages.
        is_calibrated: Whether the checkpoint fills the scheme's input scales.
        has_biases: Whether the model has any. An engine may make the parameters regardless.
        rounded_to: The format to which unquantised weights are rounded as they load, or None.
        fine_blocks: Set if the engine has cut the blocks of scales finer, to fit this shard.
        batch_invariant: Whether the engine wants a token's bits not to depend on its batch.
    """

    name: str
    scheme: Scheme
    rows: Rows
    activation: Activation
    hidden_size: int
    intermediate_size: int
    local_experts: int
    num_experts: int
    dtype: torch.dtype
    device: torch.device
    is_calibrated: bool
    has_biases: bool
    rounded_to: str | None = None
    fine_blocks: FineBlocks | None = None
    batch_invariant: bool = False

    @property
    def bulky_names(self) -> list[str]:
        """The parameters that take nearly all the memory, which `unload` can bring back."""
        return [f"{prefix}_{part}" for prefix in ("w13", "w2") for part in self.scheme.bulky_parts]

    @property
    def format(self) -> WeightFormat:
        """The format in which our layer holds the weights."""
        return FORMATS[self.rounded_to or self.scheme.weights]

    @property
    def precision(self) -> str:
        """`MOE_GEMM_PRECISION` if this format has it, since a checkpoint may mix formats."""
        if (wanted := plugin_settings().precision) in self.format.precisions:
            return wanted
        return self.format.auto_precisions[-1] if self.scheme.is_weight_only else "auto"

    def problem(self) -> Problem:
        """What the layer will compute with one route for each token, in its final precision."""
        return Problem(
            hidden=self.hidden_size,
            intermediate=self.intermediate_size,
            num_experts=self.num_experts,
            local_experts=self.local_experts,
            top_k=1,
            dtype="bfloat16",
            activation=self.activation,
            precision=check_precision(self.precision, self.format, self.device, self.is_calibrated),
            biased=self.has_biases,
            weights=self.format.name,
            batch_invariant=self.batch_invariant,
        )

    def unsupported(self) -> str | None:
        """Why the layer should stay on the engine's own kernel, or None."""
        block, precision = self.scheme.scale_rows, self.precision
        if self.dtype not in ACTIVATION_DTYPES:
            return f"the model's dtype is {self.dtype}, and not bfloat16 or float16"
        if not (self.scheme.is_quantized or self.rounded_to) and self.dtype != torch.bfloat16:
            return f"unquantised experts must be bfloat16, and these are {self.dtype}"
        if (block > 1 or self.scheme.packs_rows) and self.rows is Rows.ALTERNATING:
            return "gate and up rows alternate within one block of scales, or one packed word"
        if self.intermediate_size % block and not self.fine_blocks:
            return f"its {self.intermediate_size} channels end inside a block of scales"
        if precision in calibrated_precisions(self.format) and not self.is_calibrated:
            return f"MOE_GEMM_PRECISION={precision} needs input scales, and the checkpoint has none"
        return FusedMoE.unsupported(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            local_experts=self.local_experts,
            weights=self.format.name,
            activation=self.activation,
            precision=precision,
            device=self.device,
        ) or missing_kernels(self.problem(), self.device, plugin_settings().allows_triton)

    def build(self, module: torch.nn.Module, given: Matrices | None = None) -> FusedMoE:
        """A layer with its own copy of the module's weights, or of matrices in their place."""
        with self._naming_errors():
            return FusedMoE(
                *self._matrices(module, given),
                num_experts=self.num_experts,
                activation=self.activation,
                precision=self.precision,
                biases=self._biases(module),
                input_scales=self.input_scales(module, self.problem().precision),
                batch_invariant=self.batch_invariant,
            )

    def reload(
        self, layer: FusedMoE, module: torch.nn.Module, given: Matrices | None = None
    ) -> None:
        """Overwrites a built layer's weights in place, so captured graphs see the new ones."""
        with self._naming_errors():
            scales = self.input_scales(module, layer.precision)
            layer.load_weights(*self._matrices(module, given), self._biases(module), scales)

    def converted(self, name: str, values: torch.Tensor) -> Matrix:
        """The unquantised values of `gate`, `up` or `down`, in the layer's format."""
        with self._naming_errors():
            return check_matrix(name, self._matrix(name, [values]), self.format)

    def overwrite(self, layer: FusedMoE, name: str, slot: int, values: torch.Tensor) -> None:
        """Overwrites `gate`, `up` or `down` of one local expert, from unquantised values."""
        layer._executor.weights.overwrite(name, slot, self.converted(name, values))

    def unload(self, layer: FusedMoE, places: Mapping[str, torch.Tensor]) -> None:
        """Fills a tensor for each of `bulky_names` with the layer's weights, in their layout."""
        state = layer.state_dict()
        for name in ("up", "down") if self.rows is Rows.UP_ONLY else _CHANNEL_AXES:
            targets = self._shares(places.__getitem__, self.scheme.bulky_parts, name)
            stored = [
                state[f"{name}.{part}"].to(targets[0].device) for part in self.format.part_names
            ]
            if self.rounded_to:
                stored = [values_of(self.format.from_parts(stored)).to(targets[0].dtype)]
            if self.fine_blocks:
                stored[0] = self.fine_blocks.restore(stored[0], _CHANNEL_AXES[name])
            stored[0] = self.scheme.restore_codes(stored[0])
            for target, values in zip(targets, stored, strict=False):
                # DeepSeek-V4's scales are loaded as float32, and we keep their exponents.
                is_wider = target.is_floating_point() and target.itemsize > values.itemsize
                target.copy_(values.view(torch.float8_e8m0fnu if is_wider else target.dtype))

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise ValueError(f"moe-gemm cannot load {self.name}: {error}") from error

    def _shares(
        self, parameter: Callable[[str], torch.Tensor], parts: Iterable[str], name: str
    ) -> list[Any]:
        """Views of what belongs to `gate`, `up` or `down` in the parameters of some parts."""
        wholes = [parameter(f"{'w2' if name == 'down' else 'w13'}_{part}") for part in parts]
        if self.scheme.is_transposed:
            wholes = [whole.mT for whole in wholes]
        return wholes if name == "down" else [self.rows.split(w)[name == "up"] for w in wholes]

    def _matrices(self, module: torch.nn.Module, given: Matrices | None) -> tuple[Any, Any, Any]:
        def read(name: str) -> Any:
            if given:
                return given[name]
            parameter = partial(values_by_expert, module)
            return self._matrix(name, self._shares(parameter, self.scheme.parts, name))

        return None if self.rows is Rows.UP_ONLY else read("gate"), read("up"), read("down")

    def _matrix(self, name: str, parts: Sequence[torch.Tensor]) -> Any:
        if self.fine_blocks:
            parts = self.fine_blocks.join(parts[0], parts[1], _CHANNEL_AXES[name])
        stored = self.scheme.matrix(*parts)
        return self.format.quantize(stored) if self.rounded_to else stored

    def _biases(self, module: torch.nn.Module) -> tuple[Any, Any, Any] | None:
        found = expert_parameters(module) if self.has_biases else {}
        inward, down = (
            found.get(f"{prefix}_bias", found.get(f"{prefix}_weight_bias"))
            for prefix in ("w13", "w2")
        )
        if inward is None:
            return None if down is None else (None, None, down)
        return *self.rows.split(inward), down

    def input_scales(self, module: torch.nn.Module, precision: str) -> tuple[float, float] | None:
        """Each GEMM's largest input scale. An expert that calibration never reached has none."""
        if not PRECISIONS[precision].inputs.is_calibrated:
            return None
        stored = (values_by_expert(module, f"{w}_{self.scheme.input_scale}") for w in ("w13", "w2"))
        scales = (1 / scale if self.scheme.inverts_input_scale else scale for scale in stored)
        fc1, fc2 = (float(scale.nan_to_num(0, 0, 0).max()) for scale in scales)
        return (fc1, fc2) if min(fc1, fc2) > 0 else None
