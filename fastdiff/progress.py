"""Notes and progress. Both follow the logger "fastdiff": above level INFO, neither is shown."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_logger = logging.getLogger("fastdiff")


class _ConsoleHandler(logging.Handler):
    """Writes notes to standard output and warnings to standard error, unless the program already does."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.getLogger().handlers]
        if sys.stdout not in streams and sys.stderr not in streams:
            stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
            print(self.format(record), file=stream, flush=True)


_handler = _ConsoleHandler()


@contextmanager
def log_to_console(is_silent: bool = False) -> Iterator[None]:
    """Show the notes of this block, unless the logger has its own handler or a higher level."""
    level, needs_handler = _logger.level, not _logger.handlers
    _logger.setLevel(max(level, logging.WARNING) if is_silent else level or logging.INFO)
    if needs_handler:
        _logger.addHandler(_handler)
    try:
        yield
    finally:
        if needs_handler:
            _logger.removeHandler(_handler)
        _logger.setLevel(level)


@contextmanager
def show_progress(description: str, total: float = 1.0) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances a progress bar. The bar is drawn on a terminal only."""
    if not (sys.stdout.isatty() and _logger.isEnabledFor(logging.INFO)):
        yield lambda amount: None
        return
    from rich.progress import Progress

    with Progress(transient=True) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)
