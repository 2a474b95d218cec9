import numpy as np
import pytest

from fastdiff.training.data.cache import CachedVolume
from fastdiff.training.data.split import CachedCase, split_cases


def create_volume(index, slices, filled):
    anchors = np.array([(i, 0, 0) for i in filled], int).reshape(-1, 3)
    return CachedVolume(1000 * index, slices, 1, 1, 1, anchors=anchors)


def create_cases(volumes):
    return [CachedCase(str(index), [one]) for index, one in enumerate(volumes)]


def list_slice_offsets(volumes, only_filled=False):
    return [
        part.offset + i
        for part in volumes
        for i in (part.anchors[:, 0] if only_filled else range(part.slice_count))
    ]


@pytest.mark.parametrize("seed", range(40))
def test_both_sides_have_foreground_and_every_slice_is_on_one(seed):
    rng, volumes = np.random.default_rng(seed), []
    for index in range(rng.integers(1, 12)):
        slices = int(rng.integers(8, 40))
        first = rng.integers(slices - 2)
        has_lesion = index == 0 or rng.random() < 0.4
        volumes.append(
            create_volume(index, slices, range(first, rng.integers(first + 2, slices + 1) * has_lesion))
        )
    training, validation, _ = split_cases(create_cases(volumes), 1)
    assert list_slice_offsets(training, True) and list_slice_offsets(validation, True)
    for only_filled in (False, True):
        assert sorted(list_slice_offsets(training + validation, only_filled)) == list_slice_offsets(
            volumes, only_filled
        )


def test_the_only_image_with_foreground_is_trained_on():
    training, _, description = split_cases(
        create_cases(create_volume(i, 1, [0] * (i == 2)) for i in range(5)), 1
    )
    assert list_slice_offsets(training, True) and "latest weights" in description


def test_the_slices_that_are_held_out_are_not_the_top_of_a_head():
    areas = (100 * (1 - np.linspace(-0.5, 1, 40) ** 2)).astype(int)
    head = create_volume(0, 60, np.repeat(np.arange(40), areas))
    (held_out,) = split_cases(create_cases([head]), 1).validation
    assert np.bincount(held_out.anchors[:, 0]).min() >= np.median(areas) / 2
