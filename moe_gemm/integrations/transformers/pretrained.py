"""Matches a checkpoint's experts with a transformers model's, and loads the rest around them."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

import torch

from moe_gemm._checks import ACTIVATION_DTYPES, check_choice
from moe_gemm.checkpoint import dense
from moe_gemm.checkpoint.conversion import UnaskedRoundingError
from moe_gemm.checkpoint.experts import Experts
from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.loading import Share, reading_modes, resolve_device
from moe_gemm.checkpoint.namings import layer_number
from moe_gemm.checkpoint.readers.base import Reader
from moe_gemm.checkpoint.readers.registry import reader_for
from moe_gemm.checkpoint.shares import Rank
from moe_gemm.checkpoint.source import Checkpoint
from moe_gemm.formats.base import zeros_without_memory
from moe_gemm.integrations.transformers import library
from moe_gemm.integrations.transformers.sites import find_sites
from moe_gemm.modules.fused_moe import FusedMoE
from moe_gemm.ops.activations import Activation


def load_pretrained(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    quantize: bool | str = False,
    **options: Any,
) -> Any:
    """Returns the checkpoint's transformers model, with a `FusedMoE` for each layer's experts.

    Args:
        path: A folder with `config.json` and safetensors files, or a model's name on the Hub.
        device: Holds the whole model. The current GPU by default, or the CPU if there is none.
        dtype: Of activations and other weights. Other quantised linears are dequantised to it.
        quantize: The name of a format to round the experts to.
        **options: For each `FusedMoE`, such as `precision` or `deterministic`.
    """
    check_choice("dtype", dtype, ACTIVATION_DTYPES)
    target = resolve_device(device)
    with reading_modes():
        pretrained = Pretrained(path, dtype, options.get("activation"))
        shares = _shares(pretrained.experts.values(), quantize, options)
        model = pretrained.load_around(shares, target)
        for prefix, share in shares.items():
            pretrained.install(model, prefix, share.build(FusedMoE, target))
        return model


def _refuse_saving(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "a model from load_pretrained cannot be saved with save_pretrained: transformers does not "
        "know FusedMoE's tensors, and would load the result with new, random experts. Keep the "
        "original checkpoint, or save this model's state_dict()"
    )


def _shares(
    layers: Iterable[Experts], quantize: bool | str, options: dict[str, Any]
) -> dict[str, Share]:
    """Plans each prefix's layer. Float layers among quantised ones stay transformers' own."""
    shares, refusals = {}, {}
    for experts in layers:
        try:
            shares[experts.prefix] = Share(experts, Rank(), quantize, options)
        except UnaskedRoundingError as error:
            refusals[experts.prefix] = error
    if not shares:
        raise next(iter(refusals.values()))
    if refusals:
        warnings.warn(
            f"{', '.join(refusals)}: not quantised, so left on transformers' own experts. "
            "Pass a format's name, such as quantize='nvfp4', to round them.",
            stacklevel=3,
        )
    return shares


class Pretrained:
    """A checkpoint and its model's skeleton, known to agree on the experts.

    Attributes:
        experts: By prefix, those that the model has a place for.
    """

    def __init__(
        self, path: str | os.PathLike[str], dtype: torch.dtype, activation: Activation | None = None
    ) -> None:
        library.import_transformers()
        self.checkpoint, self._dtype = Checkpoint(library.local_folder(path)), dtype
        self._refuse_wrong_counts()
        self._skeleton = library.build_skeleton(self.checkpoint.config, dtype)
        self.checkpoint.config.defaults = vars(self._skeleton.config.get_text_config())
        self._generation_config = library.read_generation_config(self.checkpoint.files.folder)
        self._rename, self._sites = library.renamer(self._skeleton), find_sites(self._skeleton)
        if not self._sites:
            raise library.UnsupportedModelError(
                f"{type(self._skeleton).__name__} has no experts that a FusedMoE can replace: "
                "none of its modules has transformers' experts interface"
            )
        self._prefixes = self._match_sites()
        self.experts = {
            prefix: self.checkpoint.experts(prefix) for prefix in self._prefixes.values()
        }
        for name, prefix in self._prefixes.items():
            self._check_agreement(name, self.experts[prefix], activation)

    def _refuse_wrong_counts(self) -> None:
        """Before transformers sets out to build as many layers and experts as the config says."""
        checkpoint, layers = self.checkpoint, self.checkpoint.config.layer_count
        if layers and layers > len(checkpoint.files.names):
            raise CheckpointError(
                f"{checkpoint.config.path} calls for {layers} layers, but the checkpoint has only "
                f"{len(checkpoint.files.names)} tensors"
            )
        for prefix in checkpoint.layers:
            if not checkpoint.is_spare(prefix):
                checkpoint.experts(prefix)

    def _match_sites(self) -> dict[str, str]:
        """Each site's prefix: by transformers' renamings, or else by the layer's number."""
        owners = {
            f"{name}.{own}": name for name, site in self._sites.items() for own in site.tensors
        }
        found = {}
        for prefix, names in self.checkpoint.layers.items():
            stem = names.stem.format(expert=0, leaf=names.naming.down)
            for tensor in (f"{stem}weight", stem[:-1]):
                # Of several banks, the renaming gives only the first.
                if (name := owners.get(self._rename(tensor) or "")) and not names.naming.banks:
                    found[name] = prefix
        return {name: found.get(name) or self._prefix_by_number(name) for name in self._sites}

    def _prefix_by_number(self, name: str) -> str:
        number, block = layer_number(name), name.split(".")[-2]
        prefixes = [] if number is None else self.checkpoint.prefixes_of(number)
        if len(prefixes) > 1:
            prefixes = [prefix for prefix in prefixes if block in prefix.split(".")]
        if len(prefixes) != 1:
            self.checkpoint.require_experts()
            raise CheckpointError(
                f"layer {number} has no experts in {self.checkpoint.files.path}, though "
                f"config.json calls for {name}{self.checkpoint.unindexed_hint}"
            )
        return prefixes[0]

    def _check_agreement(self, name: str, experts: Experts, chosen: Activation | None) -> None:
        """The model's code is the authority on what its experts compute; the config only hints."""
        site, (intermediate, hidden) = self._sites[name], experts.sizes(range(1))
        if tuple(site.sizes) != (experts.count, hidden, intermediate):
            raise CheckpointError(
                f"{experts.prefix} has E, H and I of {[experts.count, hidden, intermediate]}, "
                f"but config.json calls for {list(site.sizes)}"
            )
        for kind in experts.kinds if site.has_bias else ():
            experts.projection(kind, 0).name("bias")
        if chosen is None and not site.computes(activation := experts.activation()):
            raise CheckpointError(
                f"{name} does not compute {activation}, which config.json suggests. "
                "Pass activation= to use one of ours in its place"
            )

    def load_around(self, replaced: Collection[str], device: torch.device) -> Any:
        """The model, in which `install` must still put a layer for each replaced prefix."""
        files = self.checkpoint.files
        model = self._load(
            replaced, files.read, lambda reader: reader.values(device).to(self._dtype).cpu()
        )
        for name, site in self._sites.items():
            if self._prefixes[name] in replaced:
                module = model.get_submodule(name)
                for owner, _, own in (tensor.rpartition(".") for tensor in site.tensors):
                    setattr(module.get_submodule(owner), own, None)
                if site.adapter:
                    model.set_submodule(name, site.adapter(module))
        for module in model.modules():
            if hasattr(module, "save_pretrained"):
                module.save_pretrained = _refuse_saving
        if self._generation_config is not None:
            model.generation_config = self._generation_config
        return model.requires_grad_(False).to(device)

    def has_place_for(self, name: str) -> bool:
        """Whether the model uses a tensor of the checkpoint."""
        return self._rename(name) is not None

    def rehearse(self) -> None:
        """Raises if a tensor outside the experts is missing or misshapen, and reads none."""
        header = self.checkpoint.files.header
        self._load(
            self.experts,
            lambda name: self._stand_in(header(name).shape),
            lambda reader: self._stand_in(reader.shape),
        )

    def install(self, model: Any, prefix: str, layer: torch.nn.Module) -> None:
        """Puts a layer wherever the model uses a prefix's experts, in place of any before it."""
        for name, site in self._sites.items():
            if self._prefixes[name] == prefix:
                model.set_submodule(f"{name}.experts" if site.adapter else name, layer.eval())

    def _stand_in(self, shape: Iterable[int]) -> torch.Tensor:
        return zeros_without_memory(tuple(shape), self._dtype)

    def _load(
        self,
        replaced: Collection[str],
        read: Callable[[str], torch.Tensor],
        dequantize: Callable[[Reader], torch.Tensor],
    ) -> Any:
        """Stand-ins that take no memory keep transformers from allocating the replaced experts."""
        checkpoint = self.checkpoint
        names = [n for n in checkpoint.other_names if not checkpoint.is_spare(n) or self._rename(n)]
        names += [n for p in self.experts if p not in replaced for n in checkpoint.layers[p].names]
        plain, linears = dense.sort_tensors(checkpoint.files, checkpoint.config, names)
        state = {name: read(name) for name in plain}
        for linear in linears:
            try:
                state[f"{linear.stem}weight"] = dequantize(reader_for(linear))
            except CheckpointError:
                if self.has_place_for(f"{linear.stem}weight"):
                    raise
        for name, site in self._sites.items():
            for own in site.tensors if self._prefixes[name] in replaced else ():
                shape = self._skeleton.get_parameter(f"{name}.{own}").shape
                state[f"{name}.{own}"] = self._stand_in(shape)
        return library.load_state(self._skeleton, state, self._dtype)
