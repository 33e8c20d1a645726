"""Structured logs on standard error: JSON, or coloured text on a terminal."""

import asyncio
import atexit
import logging
import os
import select
import sys
from contextlib import suppress

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from controller.model.fields import printable
from controller.runtime.settings import DEBUG_VERBOSITY

_MOST_UNWRITTEN_BYTES = 2**16
_RETRY_SECONDS = 0.1


class _Stderr:
    """A logger that never waits for its reader. A line that finds no room is dropped."""

    def __init__(self) -> None:
        self.dropped = 0
        self._unwritten = bytearray()
        self._retry: asyncio.TimerHandle | None = None

    def msg(self, line: str) -> None:
        if len(self._unwritten) < _MOST_UNWRITTEN_BYTES:
            self._unwritten += f"{line}\n".encode(errors="backslashreplace")
        else:
            self.dropped += 1
        self.flush()

    def flush(self, patience: float = 0.0) -> None:
        """Writes what the reader has room for, and tries again soon if lines are left."""
        if self._retry:
            self._retry.cancel()
        try:
            # A pipe that is reported writable takes this much without blocking.
            while self._unwritten and select.select((), (2,), (), patience)[1]:
                del self._unwritten[: os.write(2, self._unwritten[: select.PIPE_BUF])]
        except OSError:
            self.dropped += self._unwritten.count(b"\n")
            self._unwritten.clear()
        if self._unwritten:
            with suppress(RuntimeError):  # No event loop runs.
                self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.flush)

    debug = info = warning = error = critical = exception = msg


_STDERR = _Stderr()


def dropped_lines() -> int:
    return _STDERR.dropped


def configure_logs(log_format: str, verbosity: int) -> None:
    on_terminal = sys.stderr.isatty()
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso", utc=True),
    ]
    if log_format == "text" or (log_format == "auto" and on_terminal):
        # The default formatter prints local variables, and one of them may be a token.
        plain = structlog.dev.plain_traceback
        processors += [
            _escaped,
            structlog.dev.ConsoleRenderer(colors=on_terminal, exception_formatter=plain),
        ]
    else:
        processors += [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    level = logging.DEBUG if verbosity >= DEBUG_VERBOSITY else logging.INFO
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _STDERR,
        cache_logger_on_first_use=True,
    )
    atexit.register(_STDERR.flush, _RETRY_SECONDS)
    logging.basicConfig(level=logging.WARNING, handlers=[_Forward()], force=True)


def silence_logs() -> None:
    """For commands that report faults in their own output."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    logging.disable()


class _Forward(logging.Handler):
    """Keeps what libraries log in the same format."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning(
            record.getMessage(), logger=record.name, exc_info=record.exc_info
        )


def _escaped(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    return {k: printable(value) if isinstance(value, str) else value for k, value in event.items()}
