"""The compiled module `fastdiff._C`. Without it, a CPU runs on torch's ops."""

import functools
import logging
from importlib import import_module
from types import ModuleType

_logger = logging.getLogger(__name__)

MODULE: ModuleType | None
try:
    MODULE, FAILURE_REASON = import_module("fastdiff._C"), ""
except ImportError as error:
    MODULE, FAILURE_REASON = None, f"the compiled module fastdiff._C cannot be imported ({error})"


@functools.cache
def _warn_of_fallback() -> None:
    _logger.warning(
        f"Using torch's ops, which are slower: {FAILURE_REASON}. "
        "To get the CPU engine, install a binary wheel, or reinstall with GCC or Clang on the path."
    )


def can_use_cpu_engine() -> bool:
    """Logs a warning the first time that it returns False."""
    if MODULE is None:
        _warn_of_fallback()
    return MODULE is not None


def instruction_set() -> str:
    """The instruction set that the CPU engine uses by default, or "none"."""
    return MODULE.instruction_sets()[0] if MODULE else "none"


def release_memory() -> None:
    """Free the work space that the CPU engine keeps between calls."""
    if MODULE:
        MODULE.release_memory()
