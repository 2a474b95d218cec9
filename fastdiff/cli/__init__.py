"""The command line: arguments, progress and messages. Commands import what they need when they run."""

import io
import sys

from fastdiff.cli.commands import app
from fastdiff.errors import InputError
from fastdiff.progress import log_to_console


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not be valid Unicode
    try:
        with log_to_console():
            app(prog_name="fastdiff")
    except (InputError, OSError) as error:
        print(f"fastdiff: {error}", file=sys.stderr)
        sys.exit(2)
