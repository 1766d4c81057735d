"""What all commands share: how one is declared, and how it ends on bad input or a signal."""

import argparse
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from autotune.support.escaping import escaping_output
from autotune.support.files import describe_error
from autotune.support.memory import memory_shortage
from autotune.support.progress import showing_progress
from autotune.support.supervisor import WorkerError

Command = Callable[[argparse.Namespace], int]
"""Takes the parsed arguments, and returns the exit status."""
BAD_INPUT = 2


def add_command(
    subparsers: Any, name: str, run: Command, summary: str | None = None
) -> argparse.ArgumentParser:
    """Returns the new command's parser. Its help is `summary`, or else `run`'s docstring."""
    summary = summary or run.__doc__
    parser: argparse.ArgumentParser = subparsers.add_parser(
        name, help=summary, description=summary, allow_abbrev=False
    )
    parser.set_defaults(run=run, program=parser.prog.split()[0])
    return parser


class _Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, _: object) -> None:
    raise _Signalled(number)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP act as Ctrl-C does, so that workers and locks are cleaned up."""
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    handlers.callback(signal.signal, number, signal.signal(number, _interrupt))
        yield


def run_command(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    """Calls the chosen command. Bad input and signals get a message in place of a traceback."""
    args = parser.parse_args(argv)
    with escaping_output():
        return _run(parser.prog, args)


def _run(program: str, args: argparse.Namespace) -> int:
    try:
        with _unwinding_on_signals(), showing_progress():
            status: int = args.run(args)
    except (ValueError, OSError, WorkerError) as error:
        print(f"{program}: error: {describe_error(error)}", file=sys.stderr)
        return BAD_INPUT
    except (RuntimeError, MemoryError) as error:
        if not (shortage := memory_shortage(error)):
            raise
        print(f"{program}: error: {shortage}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt as interrupt:
        print(f"{program}: interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        return 128 + getattr(interrupt, "number", signal.SIGINT)
    return status
