"""The report of a command that has no ground truth: each result beside its input, in three planes."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np

from fastdiff.evaluation.drawing import make_image_panel, to_channels_last
from fastdiff.evaluation.report import MAX_PREVIEW_BYTES, MAX_PREVIEW_CASES, render_view, write_page
from fastdiff.evaluation.views import View, get_side_labels, iterate_planes
from fastdiff.evaluation.windows import choose_windows, compute_percentile_window
from fastdiff.scans import Scan, suggest_intensity, to_stack
from fastdiff.scans.geometry import get_stack_spacing
from fastdiff.scans.padding import fill_padding

RESULT = "result"


def _iterate_views(scans: Mapping[str, Scan]) -> Iterator[View]:
    """The scans up to the result share its window. Those after it are maps, each in its own window."""
    scans = {title: fill_padding(scan) for title, scan in scans.items()}
    grid, images = scans[RESULT], [*scans][: [*scans].index(RESULT) + 1]
    is_ct, planes = suggest_intensity(grid).mode == "ct", [*iterate_planes(grid)]
    for axis in planes:
        stacks = {title: to_stack(scan, axis)[0] for title, scan in scans.items()}
        count = len(stacks[RESULT])
        middle = slice(2 * count // 5, 3 * count // 5 + 1)
        change = np.subtract(stacks[RESULT][middle], stacks[images[0]][middle], dtype=np.float32)
        index = middle.start + int(abs(change).sum((1, 2, 3)).argmax())
        slices = {title: to_channels_last(stack[index]) for title, stack in stacks.items()}
        window = choose_windows(slices[RESULT], is_ct)[0]._replace(inverted=grid.inverted)
        _, row_step, column_step = get_stack_spacing(grid, axis)
        panels = [
            make_image_panel(
                title,
                values,
                window if title in images else compute_percentile_window(values),
                row_step / column_step,
            )
            for title, values in slices.items()
        ]
        caption = f"{axis.capitalize()} slice {index + 1} of {count}" if len(planes) > 1 else ""
        yield View(caption, panels, get_side_labels(grid, axis))


class ComparisonReport:
    """Collects cases as they finish, so that no volume stays in memory."""

    def __init__(self, command: str) -> None:
        self._command, self._sections, self._preview_count = command, list[str](), 0

    @property
    def has_room(self) -> bool:
        """Whether a further case would get previews."""
        return self._preview_count < MAX_PREVIEW_CASES and sum(map(len, self._sections)) < MAX_PREVIEW_BYTES

    def add_case(self, name: str, notes: Sequence[str], scans: Mapping[str, Scan]) -> None:
        """`scans` is empty, or holds by title the scans on one grid, one of which is the "result"."""
        items = "".join(f"<li>{escape(note)}" for note in notes)
        views = "\n".join(map(render_view, _iterate_views(scans))) if scans else ""
        self._sections.append(f"<h2>{escape(name)}</h2><ul>{items}</ul>{views}")
        self._preview_count += bool(scans)

    def write(self, path: Path) -> None:
        count = len(self._sections)
        introduction = (
            f"<p>{count} case{'s' * (count != 1)}, {self._preview_count} with previews. In each plane, these "
            "show the slice near the middle that changed most. For research only."
        )
        write_page(path, f"fastdiff {self._command}", [introduction, *self._sections])
