"""A cached autotuner for any op: describe the op as a `Runner`, and ask a `Tuner` to choose."""

from autotune.catalog import Catalog, ObsoleteKeyError
from autotune.keys import Device, Key, bucket
from autotune.offline.commands import main
from autotune.runner import MismatchError, Runner, Tactic, Trial, check_close
from autotune.state import is_tuning, stats, tuning
from autotune.tuner import Choice, Tuner

__all__ = [
    "Catalog",
    "Choice",
    "Device",
    "Key",
    "MismatchError",
    "ObsoleteKeyError",
    "Runner",
    "Tactic",
    "Trial",
    "Tuner",
    "bucket",
    "check_close",
    "is_tuning",
    "main",
    "stats",
    "tuning",
]
