"""The report: one HTML file with no script and no link to anything outside it."""

import base64
import io
import os
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from fastdiff.errors import InputError
from fastdiff.evaluation.drawing import Panel
from fastdiff.evaluation.summary import (
    CHANGE_HEADING,
    Scores,
    format_cells,
    format_change_rows,
    list_compared_scores,
    list_label_rows,
)
from fastdiff.evaluation.views import View
from fastdiff.files import reject_existing, require_writable, stage_output

# Previews stop at either limit, so that a report on any number of cases opens quickly and can be mailed.
MAX_PREVIEW_CASES = 24
MAX_PREVIEW_BYTES = 12_000_000

_TITLES = {"psnr": "PSNR (dB)", "ssim": "SSIM", "mae": "MAE", "dice": "Dice", "iou": "IoU", "hd95": "HD95"}
_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem; }
h2, th { overflow-wrap: anywhere; }
h2 { margin: 2.5rem 0 0.5rem; }
h3 { font-size: 1em; font-weight: normal; margin: 1rem 0 0.3rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25rem 0.9rem; text-align: right; border-bottom: 1px solid #8884; }
th:first-child { text-align: left; }
tbody th { font-weight: normal; }
thead { position: sticky; top: 0; z-index: 1; background: Canvas; font-weight: bold; }
.baseline { color: GrayText; }
.behind { background: #d55e0033; }
.plane { display: grid; grid-auto-flow: column; grid-auto-columns: minmax(0, 1fr); gap: 0.5rem; }
figure { margin: 0; text-align: center; }
img { display: block; max-width: 100%; outline: 1px solid #8884; }
.frame { position: relative; width: fit-content; margin: auto; }
.side { position: absolute; top: calc(50% - 0.75em); padding: 0 0.25em; color: #fff; background: #000a; }
.side { left: 0; } .side + .side { left: auto; right: 0; }
small { display: block; }
.key { display: inline-block; margin: 0 0.4em; }
.key i { display: inline-block; width: 0.8em; height: 0.8em; margin-right: 0.3em; outline: 1px solid #888; }
</style>
"""


def check_report_path(report: str | Path, overwrite: bool) -> Path:
    if not isinstance(report, str | os.PathLike):
        raise InputError(f"report: expected the name of an HTML file, got {report!r}")
    path = Path(report).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: expected a report name that ends in .html")
    if not overwrite:
        reject_existing(path)
    require_writable(path)
    return path


def write_report(
    path: Path, summary: dict[str, Any], keys: Sequence[str], iterate_views: Callable[[str], Iterable[View]]
) -> None:
    """The first of `keys` ranks the cases."""
    cases = summary["cases"]
    worst_first = sorted(cases, key=lambda name: cases[name][keys[0]])

    sections: list[str] = []
    for rank, name in enumerate(worst_first[:MAX_PREVIEW_CASES]):
        if sum(map(len, sections)) > MAX_PREVIEW_BYTES:
            break
        heading = f'<h2 id="case-{rank}">{escape(name)}</h2>'
        sections.append(
            heading
            + _render_label_table(cases[name], keys)
            + "\n".join(map(render_view, iterate_views(name)))
        )

    rows = [
        (
            f'<a href="#case-{rank}">{escape(name)}</a>' if rank < len(sections) else escape(name),
            list_compared_scores(cases[name]),
        )
        for rank, name in enumerate(worst_first)
    ]
    page = [
        _render_introduction(summary["settings"], len(cases), len(sections)),
        *(f"<p>{escape(note)}" for note in summary["notes"]),
        _render_change_table(summary["change"], keys) if "change" in summary else "",
        _render_label_table(summary["mean"], keys),
        _render_table("case", rows, keys, list_compared_scores(summary["mean"])),
        *sections,
    ]
    write_page(path, "fastdiff evaluation", page)


def write_page(path: Path, title: str, body: Sequence[str]) -> None:
    """`title` and `body` are HTML."""
    page = [_HEAD, f"<title>{title}</title>", f"<h1>{title}</h1>", *body]
    with stage_output(path) as staging_path:
        # A file's name need not be valid Unicode.
        staging_path.write_text("\n".join(page), encoding="utf-8", errors="backslashreplace")


def _render_introduction(settings: dict[str, Any], count: int, preview_count: int) -> str:
    if settings["masks"]:
        groups = (f" {name} is labels {members}." for name, members in settings.get("groups", {}).items())
        scoring = f"HD95 is in {settings['hd95_units']}.{''.join(groups)}"
        legend = "They are cropped to the masks."
    else:
        scoring = (
            f"Intensity: {settings['intensity']}. Slices: {settings['axis']}. MAE is in the truth's units."
        )
        legend = "In the error, red is above the truth and blue is below."
    if "region" in settings:
        scoring += f" Scored region: {settings['region']}."
    shown = "Previews show" if preview_count == count else f"Previews of the worst {preview_count} show"
    return (
        f"<p>{count} case{'s' * (count != 1)}, worst first. {escape(scoring)}"
        f"<p>{shown} the slice with the most error in each plane, away from the ends. {legend}"
    )


def _render_table(
    subject: str,
    rows: Sequence[tuple[str, list[Scores]]],
    keys: Sequence[str],
    mean: list[Scores] | None = None,
) -> str:
    """Each row is its heading, as HTML, and the scores of the result and perhaps of the baseline."""
    titles = [side + _TITLES[key] for side in ("", "input's ")[: len(rows[0][1])] for key in keys]

    def render_row(heading: str, sides: list[Scores]) -> str:
        is_worse = all(sides) and sides[0][keys[0]] < sides[-1][keys[0]]
        opening = '<tr class="behind" title="Worse than its input">' if is_worse else "<tr>"
        tagged = zip(("<td>", "<td class=baseline>"), sides, strict=False)
        cells = "".join(tag + cell for tag, side in tagged for cell in format_cells(side, keys))
        return f"{opening}<th>{heading}{cells}\n"

    head = "<tr>" + "".join(f"<th>{title}" for title in [subject, *titles])
    if mean is not None:
        head += render_row("mean", mean)
    return f"<p><table><thead>{head}<tbody>{''.join(render_row(*entry) for entry in rows)}</table>"


def _render_label_table(scores: Scores, keys: Sequence[str]) -> str:
    rows = [(escape(title), sides) for title, sides in list_label_rows(scores)]
    return _render_table("label", rows, keys) if rows else ""


def _render_change_table(change: Scores, keys: Sequence[str]) -> str:
    head = "".join(f"<th>{title}" for title in ["change", *map(_TITLES.get, keys), "cases"])
    rows = "".join("<tr><th>" + "<td>".join(map(escape, row)) for row in format_change_rows(change, keys))
    return f"<p>{CHANGE_HEADING}:<table><thead><tr>{head}<tbody>{rows}</table>"


def render_view(view: View) -> str:
    figures = "".join(_render_figure(panel, view.sides) for panel in view.panels)
    return f'<h3>{view.caption}</h3><div class="plane">{figures}</div>'


def _render_figure(panel: Panel, sides: str) -> str:
    from PIL import Image

    stream = io.BytesIO()
    Image.fromarray(panel.pixels).save(stream, "PNG", compress_level=3)
    source = "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
    marks = "".join(f'<span class="side">{side}</span>' for side in sides)
    key = "".join(
        f'<span class="key"><i style="background: rgb{colour}"></i>{name}</span>'
        for name, colour in panel.key
    )
    return (
        f'<figure><div class="frame"><img alt="{panel.title}" src="{source}">{marks}</div>'
        f"<figcaption>{panel.title}<small>{panel.scale}</small><small>{key}</small></figcaption></figure>"
    )
