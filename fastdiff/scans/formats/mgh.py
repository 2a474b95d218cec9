"""FreeSurfer's MGH and MGZ, through nibabel."""

import math
from pathlib import Path

import numpy as np
from nibabel.freesurfer.mghformat import MGHHeader, MGHImage

from fastdiff.errors import InputError
from fastdiff.scans.formats.checksums import wrap_decompression_errors
from fastdiff.scans.formats.detection import Format, get_scan_suffix
from fastdiff.scans.formats.streams import check_file_length, open_for_reading, open_for_writing
from fastdiff.scans.scan import Scan, Source, check_size
from fastdiff.scans.values import choose_integer_dtype, compute_value_range

# A result takes only these from its source, and none of the trailing text tags.
_ACQUISITION_FIELDS = ("tr", "te", "ti", "flip_angle", "fov")


def read_scan(path: Path) -> Scan:
    with wrap_decompression_errors(path), open_for_reading(path) as stream:
        image = MGHImage.from_file_map(MGHImage.make_file_map({"image": stream}), mmap=False)
        check_size(path, image.shape)
        check_file_length(path, math.prod(map(int, image.shape)) * image.get_data_dtype().itemsize)
        data = np.asarray(image.dataobj)
    return Scan(
        data, image.affine, path=path, source=Source(Format.MGH, get_scan_suffix(path), header=image.header)
    )


def write_scan(scan: Scan, path: Path) -> None:
    if scan.colour:
        raise InputError("MGH cannot hold colour; use .nii.gz")
    data = scan.voxels[..., 0] if len(scan.shape) == 4 else scan.voxels[..., 0, 0]
    if data.dtype.kind != "f":
        # FreeSurfer's integer types are uint8, int16 and int32.
        dtype = choose_integer_dtype(*compute_value_range(data))
        if dtype is np.int64:
            raise InputError("MGH cannot hold integers of more than 32 bits; use .nii.gz")
        data = data.astype(np.int32 if dtype is np.uint16 else dtype)
    image = MGHImage(data, scan.affine)
    if isinstance(scan.source.header, MGHHeader):
        for name in _ACQUISITION_FIELDS:
            image.header[name] = scan.source.header[name]
    with open_for_writing(path) as stream:
        image.to_file_map(MGHImage.make_file_map({"image": stream}))
