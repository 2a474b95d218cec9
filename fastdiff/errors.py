"""Errors in the user's input. The command line prints them and exits with status 2."""

import importlib
import re
from collections import Counter
from collections.abc import Sequence
from types import ModuleType

_MAX_LISTED = 20
# What differs between messages of one template: paths, quoted names and numbers.
_VARIABLE_PARTS = re.compile(r"^.*?: |'[^']*'|\S*[/\d]\S*")


class InputError(ValueError):
    """Invalid input. The message names the file or option, the expected value and the actual one."""


def raise_all(messages: Sequence[str]) -> None:
    """Raise one error that lists `messages`, unless it is empty."""
    if len(messages) == 1:
        raise InputError(messages[0])
    if messages:
        raise InputError("\n  ".join([f"{len(messages):,} problems:", *_truncate_messages(messages)]))


def _truncate_messages(messages: Sequence[str]) -> list[str]:
    """Select round-robin by template, so that thousands of a common error do not hide a rare one."""
    counts: Counter[str] = Counter()
    ranks = []
    for message in messages:
        template = _VARIABLE_PARTS.sub("", message)
        counts[template] += 1
        ranks.append(counts[template])
    listed = sorted(sorted(range(len(messages)), key=ranks.__getitem__)[:_MAX_LISTED])
    omitted_count = len(messages) - len(listed)
    return [messages[index] for index in listed] + ([f"and {omitted_count:,} more"] if omitted_count else [])


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    import torch

    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def get_first_line(error: BaseException) -> str:
    """The first line of the message. torch appends debugging advice to its messages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an InputError that names its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}. In the fastdiff checkout, run: pip install '.[{extra}]'"
        ) from error
