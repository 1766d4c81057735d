"""Loads an NVFP4 checkpoint into its Hugging Face transformers model, around our experts."""

import os
import warnings
from types import ModuleType
from typing import Any

import torch

from moe_gemm._checks import ACTIVATION_DTYPES, check_choice
from moe_gemm.checkpoint import dense
from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.experts import Experts, find_prefix, group_by_layer, layer_number
from moe_gemm.checkpoint.files import CheckpointError, Files, some_of
from moe_gemm.checkpoint.loading import build_layer, resolve_device, stays_plain
from moe_gemm.checkpoint.shares import Rank
from moe_gemm.modules.fused_moe import FusedMoE
from moe_gemm.ops.activations import Activation

_EXPERT_TENSORS = {
    f"{leaf}{suffix}"
    for leaf in ("gate_up_proj", "up_proj", "down_proj")
    for suffix in ("", "_bias")
}


def load_pretrained(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    quantize: bool = False,
    **options: Any,
) -> Any:
    """Returns the checkpoint's transformers model, with a `FusedMoE` for each layer's experts.

    Args:
        path: A local folder with `config.json` and safetensors files.
        device: Holds the whole model. The current GPU by default, or the CPU if there is none.
        dtype: Of activations and other weights. Other quantised linears are dequantised to it.
        quantize: Round experts that are stored as floats to NVFP4.
        **options: For each `FusedMoE`, such as `precision` or `deterministic`.
    """
    transformers = _import_transformers()
    check_choice("dtype", dtype, ACTIVATION_DTYPES)
    target, files = resolve_device(device), Files(path)
    skeleton = _skeleton(transformers, files, dtype)
    stored, unquantized = _match_experts(skeleton, files, quantize, options)
    for name, experts in stored.items():
        _check_replaceable(skeleton.get_submodule(name), name, experts, options.get("activation"))
    state = _dense_state(files, unquantized, target, dtype)
    model = _load_around_experts(skeleton, state, list(stored), dtype)
    for name, experts in stored.items():
        model.set_submodule(name, build_layer(FusedMoE, experts, Rank(), target, quantize, options))
    if (files.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(files.folder)
    return model.requires_grad_(False).to(target)


def _import_transformers() -> ModuleType:
    try:
        import transformers  # noqa: PLC0415
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"load_pretrained needs transformers: install moe-gemm's `transformers` extra ({error})"
        ) from None
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ImportError(f"load_pretrained needs transformers 5, got {transformers.__version__}")
    module: ModuleType = transformers
    return module


def _skeleton(transformers: ModuleType, files: Files, dtype: torch.dtype) -> Any:
    """The unquantised model, with no storage."""
    if not (path := files.folder / "config.json").exists():
        raise CheckpointError(f"{path} is missing")
    try:
        config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:  # its checks raise many types, and few name the file
        raise CheckpointError(f"transformers cannot use {path}: {error}") from error
    # With this left in, transformers would try to load the quantised tensors by itself.
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, trust_remote_code=False
        )


def _match_experts(
    skeleton: Any, files: Files, quantize: bool, options: dict[str, Any]
) -> tuple[dict[str, Experts], list[str]]:
    """What replaces each experts module, and the prefixes of those that transformers keeps."""
    config, groups = Config(files.folder), group_by_layer(files.names)
    stored, unquantized = {}, []
    for name, module in skeleton.named_modules():
        # transformers gives this flag to the modules that take tokens, ids and weights.
        if hasattr(module, "has_gate") and (number := layer_number(name)) is not None:
            prefix = name if name in groups else find_prefix(files, groups, number)
            experts = Experts(files, config, prefix, groups[prefix])
            first = experts.matrix("up", 0).projection
            if quantize or first.is_quantized or stays_plain(first, options):
                stored[name] = experts
            else:
                unquantized.append(prefix)
    if not stored and unquantized:
        raise CheckpointError(
            f"{unquantized[0]} is not quantised; pass quantize=True to round the experts to NVFP4, "
            "or precision='bf16' for bfloat16 layers"
        )
    if not stored:
        raise ValueError(
            f"{type(skeleton).__name__} has no experts behind transformers' experts interface"
        )
    if unquantized:
        warnings.warn(
            f"{', '.join(unquantized)}: not quantised, so left on transformers' own experts. "
            "Pass quantize=True to round them to NVFP4.",
            stacklevel=3,
        )
    return stored, unquantized


def _check_replaceable(module: Any, name: str, experts: Experts, chosen: Activation | None) -> None:
    """The model's code is the authority on what its experts compute; the config only hints."""
    if extra := sorted(module.state_dict().keys() - _EXPERT_TENSORS):
        raise ValueError(f"{name}.{extra[0]} has no counterpart in FusedMoE")
    intermediate, hidden = experts.sizes(range(1))
    expected = list(module.down_proj.mT.shape if module.is_transposed else module.down_proj.shape)
    if expected != [experts.count, hidden, intermediate]:
        raise CheckpointError(
            f"{experts.prefix} has E, H and I of {[experts.count, hidden, intermediate]}, "
            f"but config.json calls for {expected}"
        )
    for kind in experts.kinds if module.has_bias else ():
        experts.matrix(kind, 0).projection.name("bias")
    if chosen is None and not _computes(module, activation := experts.activation()):
        raise ValueError(
            f"{name} does not compute {activation}, which config.json suggests. "
            "Pass activation= to use one of ours in its place"
        )


def _computes(module: Any, activation: Activation) -> bool:
    values = torch.linspace(-40, 40, 161, dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid(values, values, indexing="ij")
    if module.has_gate != activation.gated:
        return False
    if not activation.gated:
        return torch.allclose(module.act_fn(up), activation(up))
    both = torch.stack([gate, up], -2 if module.is_concatenated else -1).flatten(-2)
    return torch.allclose(module._apply_gate(both), activation(gate, up), atol=1e-4)


def _dense_state(
    files: Files, kept_prefixes: list[str], device: torch.device, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """On the CPU and under the checkpoint's names, which transformers knows how to convert."""
    groups = group_by_layer(files.names)
    skipped = {name for prefix in groups if prefix not in kept_prefixes for name in groups[prefix]}
    plain, linears = dense.sort_tensors(files, (n for n in files.names if n not in skipped))
    state = {name: files.read(name) for name in plain}
    for linear in linears:
        state[f"{linear.stem}weight"] = dense.dequantize(linear, device).to(dtype).cpu()
    return state


def _load_around_experts(
    skeleton: Any, state: dict[str, torch.Tensor], replaced: list[str], dtype: torch.dtype
) -> Any:
    """Stand-ins that take no memory keep transformers from allocating the experts in `dtype`."""
    zero = torch.zeros((), dtype=dtype, device="cpu")
    stand_ins = {
        name: zero.expand(tensor.shape)
        for module in replaced
        for name, tensor in skeleton.get_submodule(module).named_parameters(module)
    }
    with torch.device("cpu"):
        model, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=state | stand_ins,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # transformers fills what it could not load with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"the checkpoint lacks {some_of(missing)}")
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{name} must have shape {list(expected)}, got {list(found)}")
    return model
