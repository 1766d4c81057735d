"""Makes `load_state_dict` change nothing if it raises, where torch's own stops half-way."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from typing_extensions import override

from moe_gemm.modules import moves


class LoadsWhole(torch.nn.Module):
    """A module that checks its part of a state, and its children's, before it loads any of it."""

    def _required_keys(self, prefix: str) -> list[str]:
        """Returns the keys of this module's own tensors, without its children's."""
        return [prefix + name for name in self._plain_tensors()]

    def _optional_keys(self, given: Mapping[str, Any], prefix: str) -> list[str]:
        """Returns the further keys that this module reads if the state has them."""
        return []

    def _plain_tensors(self) -> dict[str, torch.Tensor]:
        """Returns the tensors that torch itself loads."""
        tensors = {**self._parameters, **self._buffers}
        private = self._non_persistent_buffers_set
        return {name: t for name, t in tensors.items() if t is not None and name not in private}

    def _check_state(self, given: Mapping[str, Any], prefix: str, assign: bool) -> None:
        """Raises `TypeError` or `ValueError` if this module's own tensors could not be loaded."""
        keys = *self._required_keys(prefix), *self._optional_keys(given, prefix)
        tensors = {key: given[key] for key in keys if isinstance(given.get(key), torch.Tensor)}
        for key, tensor in tensors.items():
            if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_complex():
                raise TypeError(f"{key} must be a dense tensor of real numbers")
            if tensor.is_meta and not all(other.is_meta for other in tensors.values()):
                raise ValueError(f"{key}: {moves.NO_VALUES}")
        for name, own in self._plain_tensors().items():
            key = prefix + name
            if not isinstance(tensor := given.get(key, own), torch.Tensor):
                raise TypeError(f"{key} must be a tensor, got {type(tensor).__name__}")
            if tensor.shape != own.shape:
                shapes = f"expected shape {list(own.shape)}, got {list(tensor.shape)}"
                raise ValueError(f"size mismatch for {key}: {shapes}")
            moves.check_values(key, tensor.device, own.device, assign)

    def _parts(self, prefix: str) -> list[tuple[str, "LoadsWhole"]]:
        """Returns this module and all below it, or none if other code has a say in the load."""
        parts = []
        for name, module in self.named_modules(remove_duplicate=False):
            if not isinstance(module, LoadsWhole) or module._load_state_dict_pre_hooks:
                return []
            parts.append((prefix + name + "." * bool(name), module))
        return parts

    def _refusal(self, reason: object) -> RuntimeError:
        return RuntimeError(
            f"Error(s) in loading state_dict for {type(self).__name__}:\n\t{reason}"
        )

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """Raises at once, since torch would go on to load the children after a mere message."""
        try:
            yield
        except (TypeError, ValueError) as error:
            raise self._refusal(error) from error

    def _check_parts(self, state: Mapping[str, Any], prefix: str, metadata: Any) -> None:
        with self._refusing():
            for own_prefix, part in self._parts(prefix):
                part._check_state(state, own_prefix, moves.is_assigning(metadata))

    def _check_keys(self, state: Mapping[str, Any]) -> None:
        """Raises what torch would raise under `strict`, but before the load and not after it."""
        if not (parts := self._parts("")):
            return
        required = [key for prefix, part in parts for key in part._required_keys(prefix)]
        optional = (key for prefix, part in parts for key in part._optional_keys(state, prefix))
        known = {*required, *optional}
        wrong = {
            "Missing": [f'"{key}"' for key in required if key not in state],
            "Unexpected": [f'"{key}"' for key in state if key not in known],
        }
        lines = [f"{how} key(s) in state_dict: {', '.join(k)}. " for how, k in wrong.items() if k]
        if lines:
            raise self._refusal("\n\t".join(lines))

    @contextmanager
    def _staying_put_on_error(self) -> Iterator[None]:
        """A load with `assign=True` moves each part in turn, and a later one may refuse to move."""
        before = [(module, dict(vars(module)), dict(module._buffers)) for module in self.modules()]
        try:
            yield
        except BaseException:
            for module, attributes, buffers in before:
                vars(module).update(attributes)
                module._buffers.update(buffers)
            raise

    @override
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Loads as `torch.nn.Module` does, but changes nothing if it raises."""
        if strict and isinstance(state_dict, Mapping):
            self._check_keys(state_dict)
        with self._staying_put_on_error():
            return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        self._check_parts(state_dict, prefix, others[0])
        super()._load_from_state_dict(state_dict, prefix, *others)
