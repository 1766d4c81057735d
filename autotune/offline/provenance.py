"""Says how a row was made. The card is already in its key."""

import shlex
import subprocess
import sys
import textwrap
from collections.abc import Mapping

import torch

_COMMAND_WIDTH = 300
"""Every row repeats the command, which may list thousands of files."""


def driver_version() -> str | None:
    """Returns the GPU driver's version from `nvidia-smi`, or None."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(answer.stdout.split()), None)


def _driver() -> dict[str, str]:
    if not torch.cuda.is_available():
        return {}
    return {"driver": driver_version() or "unknown", "cuda": str(torch.version.cuda)}


def provenance(program: str, versions: Mapping[str, str]) -> str:
    """Returns the driver, the versions and this process's command line."""
    known = {**_driver(), "torch": torch.__version__, **versions}
    command = " ".join([program, *map(shlex.quote, sys.argv[1:])])
    command = textwrap.shorten(command, _COMMAND_WIDTH, placeholder=" ...")
    return " | ".join([*(f"{name} {version}" for name, version in known.items()), command])
