"""What SGLang runs in each of its processes, with or without our flag, so it imports little.

To SGLang the flag is an alias of `auto`. What we do not take is thus left as without us, and
SGLang's checks of its arguments never meet a backend that they do not know.
"""

import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from moe_gemm.integrations.sglang import internals

_BACKEND = "moe_gemm"


def register() -> None:
    """Adds our backend. If this fails, SGLang does not know the backend and refuses the flag."""
    try:
        resolve_name(internals.PUBLISH)
        internals.HookRegistry.register(internals.PUBLISH, _after_publish, internals.HookType.AFTER)
        internals.register_resolution_hook(internals.ALIAS_STEP)(_resolve_as_auto)
        internals.add_moe_runner_backend_choices([_BACKEND])
    except (*internals.MOVED, TypeError, ValueError) as cause:
        is_wanted = any(argument.split("=")[-1] == _BACKEND for argument in sys.argv)
        logging.getLogger(__name__).log(
            logging.ERROR if is_wanted else logging.INFO,
            "moe-gemm cannot add its backend to SGLang %s, whose hooks have moved (%s). "
            "It is tested with %s.",
            version("sglang"),
            cause,
            internals.TESTED_VERSION,
        )


def _our_models(server_args: Any) -> set[str]:
    """Which of `target` and `draft` the operator has given us. A draft follows its target."""
    fields = internals.BACKEND_FIELDS.items()
    given = {model: getattr(server_args, backend, None) for model, (backend, _) in fields}
    return {model for model in given if (given[model] or given["target"]) == _BACKEND}


def _resolve_as_auto(server_args: Any, step: Callable[[Any], None]) -> None:
    if _our_models(server_args) and server_args.use_ray:
        raise ValueError(
            f"the {_BACKEND} MoE backend does not work with --use-ray, since SGLang's Ray actors "
            "load no plug-ins. Leave out one of the two."
        )
    for backend, is_explicit in internals.BACKEND_FIELDS.values():
        if getattr(server_args, backend, None) == _BACKEND:
            fields = {backend: "auto", is_explicit: False}
            internals.declare_resolution(server_args, _BACKEND, **fields)
    step(server_args)


def _after_publish(context: Any, server_args: Any, *, role: str = "", **_: Any) -> None:
    """A scheduler publishes its arguments just before it builds its models."""
    if role == "scheduler" and (models := _our_models(server_args)):
        from moe_gemm.integrations.sglang.takeover import take_over  # noqa: PLC0415

        take_over(models)
