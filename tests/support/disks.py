"""Stands in for a disk that is nearly full."""

import os
import resource
import sys
from contextlib import contextmanager
from unittest import mock


@contextmanager
def file_size_limit(size):
    """Inside, no file may grow beyond this many bytes, here or in a process that starts."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        # Python would cache a module's bytecode cut short, and every later import would fail.
        with (
            mock.patch.dict(os.environ, PYTHONDONTWRITEBYTECODE="1"),
            mock.patch.object(sys, "dont_write_bytecode", True),
        ):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
