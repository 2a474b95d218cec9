"""Scores and facts as tables."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def print_table(titles: Sequence[str] | None, rows: Iterable[Sequence[str]], *, numbers: bool = True) -> None:
    """Cells are plain text, and are never cut or wrapped."""
    columns = [
        Column(title, justify="right" if numbers and n else "left") for n, title in enumerate(titles or ())
    ]
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(titles))
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=sys.maxsize)
    with console.capture() as text:
        console.print(table)
    print(*(line.rstrip() for line in text.get().splitlines()), sep="\n")


def print_scores(scores: Mapping[str, Any]) -> None:
    from fastdiff.evaluation.summary import (
        CHANGE_HEADING,
        FORMATS,
        format_cells,
        format_change_rows,
        list_compared_scores,
        list_label_rows,
    )

    keys = [key for key in FORMATS if key in scores["mean"]]
    rows = []
    for name, case in [*scores["cases"].items(), ("mean", scores["mean"])]:
        for title, sides in [
            (name, list_compared_scores(case)),
            *((f"  {t}", sides) for t, sides in list_label_rows(case)),
        ]:
            rows.append([title, *(cell for side in sides for cell in format_cells(side, keys))])
    prefixes = ["", "baseline "] if "change" in scores else [""]
    print_table(["case", *(prefix + key.upper() for prefix in prefixes for key in keys)], rows)
    if "change" in scores:
        print(f"\n{CHANGE_HEADING}:")
        print_table(["change", *map(str.upper, keys), "cases"], format_change_rows(scores["change"], keys))
        print()
    settings = {name: value for name, value in scores["settings"].items() if name not in ("masks", "groups")}
    settings |= {
        f"{name} is labels": members for name, members in scores["settings"].get("groups", {}).items()
    }
    print("; ".join(f"{name} {value}" for name, value in settings.items()))
    for note in scores["notes"]:
        print(note)
