"""All that we ask of transformers and of the Hub: a folder, a model's class and its renamings."""

import importlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version

from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.files import CheckpointError, some_of

_OLDEST = Version("5.17")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MODEL_FILES = ("*.json", "*.safetensors", "*.txt", "*.model", "*.jinja")
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")


class UnsupportedModelError(ValueError):
    """The checkpoint may be sound, but transformers has no model around it that we can fill."""


def import_transformers() -> Any:
    """Imports transformers, which is an extra."""
    try:
        transformers = importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"a whole model needs transformers: install moe-gemm's `transformers` extra ({error})"
        ) from None
    if Version(found := version("transformers")) < _OLDEST:
        raise ImportError(f"a whole model needs transformers {_OLDEST} or later, got {found}")
    return transformers


@contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' progress bars and reports, where a command prints its own."""
    logging = import_transformers().logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def local_folder(path: str | os.PathLike[str], patterns: Sequence[str] = _MODEL_FILES) -> Path:
    """A path as it is, or the download of a string like `owner/name` that is no local path."""
    if not isinstance(path, str) or Path(path).exists() or not _HUB_NAME.fullmatch(path):
        return Path(path)
    try:
        hub = importlib.import_module("huggingface_hub")
        # Subfolders and `consolidated` files repeat the weights for other runtimes.
        folder = hub.snapshot_download(
            path,
            allow_patterns=list(patterns),
            ignore_patterns=["*/*", "consolidated*"],
        )
    except (ImportError, OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{path} is not a local folder, and could not be had from the Hub: {reason}"
        ) from error
    return Path(folder)


def build_skeleton(config: Config, dtype: torch.dtype) -> Any:
    """The unquantised model, with no storage."""
    transformers = import_transformers()
    settings = _read_config(transformers, config)
    # With this left in, transformers would try to load the quantised tensors by itself.
    for section in (settings, settings.get_text_config()):
        vars(section).pop("quantization_config", None)
    build = _constructor(transformers, settings)
    try:
        with torch.device("meta"):
            return build(settings, dtype=dtype)
    except Exception as error:  # a model's code raises many types, and none names the file
        raise CheckpointError(f"transformers cannot use {config.path}: {error!r}") from error


def _read_config(transformers: Any, config: Config) -> Any:
    if not config.path.exists():
        raise UnsupportedModelError(f"{config.path} is missing")
    try:
        return transformers.AutoConfig.from_pretrained(config.path.parent, trust_remote_code=False)
    except Exception as error:  # its checks raise many types, and few name the file
        for name in config.model_types or (None,):
            if name not in transformers.CONFIG_MAPPING:
                raise UnsupportedModelError(
                    f"{config.path}: transformers {transformers.__version__} has no model_type "
                    f"{name!r}, and code in a checkpoint's folder is never run"
                ) from None
        raise CheckpointError(f"transformers cannot use {config.path}: {error}") from error


def read_generation_config(folder: Path) -> Any:
    """The checkpoint's defaults for `generate`, or None if it has none."""
    if not (path := folder / "generation_config.json").exists():
        return None
    try:
        return import_transformers().GenerationConfig.from_pretrained(folder)
    except Exception as error:  # its checks raise many types, and few name the file
        raise CheckpointError(f"transformers cannot use {path}: {error}") from error


def _constructor(transformers: Any, settings: Any) -> Callable[..., Any]:
    """Builds a model that generates text, unless the checkpoint was saved for another task."""
    named = getattr(transformers, (settings.architectures or ["_"])[0], None)
    is_other_task = named and "For" in named.__name__ and not named.can_generate()
    for auto in () if is_other_task else (getattr(transformers, name) for name in _AUTO_CLASSES):
        if type(settings) in auto._model_mapping:
            return partial(auto.from_config, trust_remote_code=False)
    if named is None:
        raise UnsupportedModelError(
            f"transformers has no language model for model_type {settings.model_type!r}"
        )
    return partial(named._from_config)


def renamer(skeleton: Any) -> Callable[[str], str | None]:
    """From a float tensor's name in a checkpoint to the model's for it, or None if it has none."""
    loading = importlib.import_module("transformers.core_model_loading")
    mapping = importlib.import_module("transformers.conversion_mapping")
    steps, state = mapping.get_model_conversion_mapping(skeleton), skeleton.state_dict()
    by_kind = [
        [step for step in steps if isinstance(step, kind)]
        for kind in (loading.WeightRenaming, loading.WeightConverter)
    ]

    def rename(name: str) -> str | None:
        renamed, _ = loading.rename_source_key(name, *by_kind, skeleton.base_model_prefix, state)
        return next((each for each in (renamed, name) if each in state), None)

    return rename


def load_state(skeleton: Any, state: dict[str, torch.Tensor], dtype: torch.dtype) -> Any:
    """A model like the skeleton with these tensors, whose names transformers converts."""
    model, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=state,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    # transformers fills what it could not load with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"the checkpoint lacks {some_of(missing)}")
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise CheckpointError(
            f"{name} must have shape {list(expected)} by config.json, got {list(found)}"
        )
    return model


def load_tokenizer(folder: Path) -> Any:
    """Loads the tokenizer that is saved in a folder."""
    try:
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False
        )
    except Exception as error:  # a missing file shows as any of several types
        raise ValueError(f"{folder} has no tokenizer that transformers can load") from error
    # With no files, transformers makes an empty tokenizer of the model's kind.
    if not tokenizer("text", add_special_tokens=False).input_ids:
        raise ValueError(f"{folder} has no tokenizer files")
    return tokenizer
