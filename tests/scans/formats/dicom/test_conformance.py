"""dciodvfy, from dicom3tools, on each type of result of each type of source."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from pydicom import uid

from fastdiff.scans import read, write
from fastdiff.scans.formats.dicom.identity import make_item
from tests.scans.formats.dicom import builders

pytestmark = pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy")

GATED_MR = {
    "ImageType": ["ORIGINAL", "PRIMARY", "M", "NONE"],
    "MRAcquisitionType": "3D",
    "EchoPulseSequence": "GRADIENT",
    "CardiacSynchronizationTechnique": "PROSPECTIVE",
    "IntervalsAcquired": 3,
}
KNEE = {"FrameAnatomySequence": [make_item(FrameLaterality="L")]}
SOURCES = {
    "ultrasound": lambda path, pixels: builders.save_ultrasound(path, pixels[:1]),
    "cine": builders.save_ultrasound,
    "spect": builders.save_spect,
    "enhanced MR": lambda *arguments: builders.save_enhanced(
        *arguments, KNEE, BodyPartExamined="KNEE", **GATED_MR
    ),
    "enhanced CT": lambda *arguments: builders.save_enhanced(
        *arguments, SOPClassUID=uid.EnhancedCTImageStorage, Modality="CT"
    ),
    "dose": lambda *_: builders.BUNDLED / "rtdose.dcm",
}


@pytest.mark.parametrize("name", SOURCES)
def test_results_add_no_errors(rng, tmp_path, name):
    scan = read(SOURCES[name](tmp_path / "source.dcm", rng.integers(0, 256, (3, 8, 8))))
    results = {modality: replace(scan, modality=modality, translated=True) for modality in ("CT", "MR", "OT")}
    results["overshoot"] = scan.with_data(scan.data * 1.02)
    results["fractions"] = scan.with_data(scan.data / scan.data.max())
    results["mask"] = scan.with_data(scan.data > np.median(scan.data), mask=True)
    if scan.source.has_geometry:
        results["upsampled"] = builders.upsample_slices(scan)
    source_errors = builders.run_dciodvfy(scan.path)
    for result_name, result in results.items():
        assert builders.run_dciodvfy(write(result, tmp_path / f"{result_name}.dcm")) <= source_errors, (
            result_name
        )
