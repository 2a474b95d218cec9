from dataclasses import replace

import numpy as np
import pytest
import torch

from fastdiff.config.layout import Channel, Layout, SliceContext
from fastdiff.config.tasks import ImageConfig
from fastdiff.tasks import TASKS
from fastdiff.training.data.batches import generate_noise
from fastdiff.training.data.cache import VolumeCache
from fastdiff.training.data.crops import CropLocation, Cropper


def test_noise_is_standard_white_and_a_function_of_its_key():
    noise = generate_noise(torch.tensor([0, 1, 2**32 - 1, 1]), torch.empty(4, 1, 300, 300))
    assert torch.equal(noise[1], noise[3])
    assert abs(noise.mean()) < 0.01 and noise.std() == pytest.approx(1, abs=0.01)
    assert noise.pow(4).mean() == pytest.approx(3, abs=0.1)
    for other in (noise.roll(1, 0), noise.roll(1, 2), noise.roll(1, 3)):
        assert abs((noise * other).mean()) < 0.01


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("task", ["denoise", "superres"])
def test_a_crop_holds_the_voxels_that_slicing_gives(task, seed):
    rng, definition, channel = np.random.default_rng(seed), TASKS[task], Channel(intensity="-1:1")
    context, has_target, has_valid_mask = (
        SliceContext(neighbour_distances=(1,)),
        task == "denoise",
        bool(seed % 2),
    )
    layout = Layout(
        inputs=(channel,), target=channel, core_slice_count=definition.core_slice_count, context=context
    )
    examples = definition.build(ImageConfig(layout=layout, axis="axial"), definition.options_type()).examples
    count, height, width = rng.integers(3, 12, 3).tolist()
    values = rng.uniform(-1, 1, (count, 1 + has_target + has_valid_mask, height, width)).astype(np.float32)
    if has_valid_mask:
        values[:, -1] = values[:, -1] > 0
    cache, cropper = VolumeCache(None), Cropper(examples, int(has_target), False)
    cache.add(np.zeros((2, 1, 3, 5)))
    volume = replace(cache.add(values), has_valid_mask=has_valid_mask, windows=((-1, 1),) * (1 + has_target))
    index = int(rng.choice(examples.list_target_indices(count)))
    _, _, top, left = location = cropper.locate(volume, index, *rng.integers(12, size=2).tolist(), (8, 8))
    example = examples.make_example(cropper.read_crop(cache.voxels, CropLocation(*location), (8, 8)), rng)
    cache.close()

    inside = values[..., top : top + 8, left : left + 8]
    padding = [(0, 0), *((0, 8 - side) for side in inside.shape[2:])]
    others = np.arange(count) if has_target else np.arange((index - 1) % 2, count, 2)
    slices = others[
        (np.searchsorted(others, index - (not has_target)) + layout.offsets).clip(0, len(others) - 1)
    ]
    np.testing.assert_allclose(
        example.condition[0], np.pad(inside[slices, 0], padding, "symmetric"), atol=1e-6
    )
    np.testing.assert_allclose(
        example.target[0], np.pad(inside[[index], int(has_target)], padding, "symmetric"), atol=1e-6
    )
    valid = inside[[index], -1] if has_valid_mask else np.ones_like(inside[[index], 0])
    np.testing.assert_array_equal(example.loss_weight[0], np.pad(valid, padding))
