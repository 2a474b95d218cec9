import nibabel
import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def save(tmp_path):
    """Write an array under tmp_path, as PNG or NIfTI, without the code under test."""

    def write_file(name, data, spacing=(1, 1, 1), affine=None):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".png":
            Image.fromarray(np.asarray(data, np.uint8)).save(path)
        else:
            affine = np.diag([*spacing, 1.0]) if affine is None else affine
            nibabel.save(nibabel.Nifti1Image(np.asarray(data, np.float32), affine), path)
        return path

    return write_file


@pytest.fixture
def ct():
    """Air, and a block of textured tissue off the centre."""
    volume = np.full((24, 20, 6), -1000.0)
    volume[4:16, 5:18] = np.random.default_rng(0).integers(0, 200, (12, 13, 6))
    return volume
