"""Stands in for a disk that is nearly full."""

import resource
from contextlib import contextmanager


@contextmanager
def file_size_limit(size):
    """Inside, no file may grow beyond this many bytes, here or in a process that starts."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
