"""A DICOM series of any size, for timing."""

from pathlib import Path

import numpy as np
import pydicom
from pydicom.data import get_testdata_file


def write_series(directory: Path, side: int, slices: int) -> Path:
    """Slices with a real scanner's header, private tags and all, in files named out of order."""
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    dataset = pydicom.dcmread(get_testdata_file("CT_small.dcm"))
    dataset.Rows = dataset.Columns = side
    pixels = rng.integers(0, 3000, (side, side), np.int16)
    for number, name in enumerate(rng.permutation(slices)):
        dataset.SOPInstanceUID = pydicom.uid.generate_uid()
        dataset.InstanceNumber = number + 1
        dataset.ImagePositionPatient = [-158, -179, number * 0.625]
        dataset.PixelData = (pixels + number).tobytes()
        dataset.save_as(directory / f"{name}.dcm")
    return directory
