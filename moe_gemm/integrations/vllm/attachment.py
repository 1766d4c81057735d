"""Attaches to vLLM, or says why that cannot be done."""

import logging
from functools import cache, partial
from importlib import metadata
from typing import Any

from moe_gemm.integrations.serving.startup_report import StartupReport, UnsupportedError

TESTED_VERSIONS = "0.33, 0.35 and 0.36"
# vLLM prints only the loggers below its own.
startup_report = StartupReport("vLLM", logging.getLogger("vllm.moe_gemm"))


def _hooks_moved(cause: object) -> None:
    startup_report.hooks_moved(metadata.version("vllm"), TESTED_VERSIONS, cause)


@cache
def attach() -> None:
    """From now on, each MoE layer that vLLM builds is offered to us."""
    try:
        from moe_gemm.integrations.vllm import experts, internals, method  # noqa: PLC0415

        for kind in (experts.RoutedRows, experts.BatchedRows):
            internals.check_overrides(kind, internals.ModularExperts)
        internals.check_overrides(method.TakenMethod, internals.MethodBase)
        internals.intercept_methods(partial(_offer, method.take))
    except (ImportError, AttributeError) as error:
        _hooks_moved(error)


def _offer(take: Any, module: Any, stock: Any) -> Any:
    try:
        return take(module, stock, startup_report)
    except UnsupportedError as reason:
        startup_report.decline(module.layer_name, reason)
    except AttributeError as error:
        _hooks_moved(error)
    return stock
