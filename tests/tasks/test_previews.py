import numpy as np
import torch

from fastdiff.config.layout import Channel, Layout
from fastdiff.config.tasks import ImageConfig, TaskOptions
from fastdiff.tasks import TASKS
from fastdiff.tasks.parts.examples import Example
from fastdiff.tasks.parts.slices import SliceBatch
from fastdiff.tasks.parts.validator import ValidationResult

INSIDE = np.pad(np.ones((1, 8, 8), bool), [(0, 0), (4, 4), (4, 4)])


def test_each_scan_has_its_own_window_and_units():
    layout = Layout(inputs=(Channel(intensity="relative"),), target=Channel(intensity="ct"))
    config = ImageConfig(layout=layout, axis="axial", target_window=(-1024, 3071))
    images = torch.from_numpy(2 * INSIDE.astype(np.float32) - 1)[None]
    batch = SliceBatch(
        torch.tensor([0, 900.0]).view(1, 1, 2, 1, 1), torch.zeros(1, 1, 1, 1), None, images[None]
    )
    ct = np.where(INSIDE, 40.0, -1000)
    result = ValidationResult(Example(batch, images, images, torch.ones_like(images)), ct + 20, ct)
    panels = TASKS["translate"].build(config, TaskOptions()).validator.make_panels(result)
    assert [panel.scale for panel in panels] == [
        "window 0 to 900",
        *["soft tissue window -160 to 240 HU"] * 2,
        "±20 HU",
    ]
    assert [panel.pixels[256, 256] for panel in panels[:3]] == [255, 140, 128]
