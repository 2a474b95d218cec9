"""SEG output for sources whose headers are irregular."""

import highdicom
import numpy as np
import pytest
from pydicom import uid

from fastdiff.scans import align, read, write
from fastdiff.scans.formats.dicom.identity import make_item
from tests.scans.formats.dicom.builders import AXIAL, read_datasets, save_enhanced

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IRREGULAR_HEADERS = {
    "invalid sex and dates": {"PatientSex": "U", "PatientBirthDate": "00000000", "StudyTime": "999999"},
    "placeholder dates": {"StudyDate": "ANONYMIZED", "PatientAge": "0", "PatientName": "a^b^c^d^e^f"},
    "empty UIDs": dict.fromkeys(("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")),
    "UIDs that differ by slice": dict.fromkeys(
        ("StudyInstanceUID", "FrameOfReferenceUID"), "2.25.1{}".format
    ),
    "repeated instance UID": {"SOPInstanceUID": "2.25.5"},
    "no modality or thickness": {"Modality": None, "SliceThickness": 0, "SeriesNumber": -1000},
    "private class": {"SOPClassUID": "1.3.46.670589.11.0.0.12.4"},
    "one frame per file": {"NumberOfFrames": 1},
    "rounded cosines": {"ImageOrientationPatient": [0.999, 0.052, 0, -0.05, 0.95, -0.309]},
    "cosines that differ by slice": {"ImageOrientationPatient": lambda n: [1, 0, n * 1e-5, 0, 1, 0]},
    "spacing that differs by slice": {"PixelSpacing": lambda n: [0.5 + n * 1e-6, 0.75]},
    "rounded positions": {"ImagePositionPatient": lambda n: [n % 2 * 0.01, 0, round(0.625 * n, 1)]},
}


def assert_seg_round_trips(source, path):
    scan = read(source)
    mask = scan.with_data(scan.data % 3, mask=True)
    back = read(write(mask, path))
    np.testing.assert_allclose(back.affine, scan.affine, atol=1e-6)
    np.testing.assert_array_equal(align(back, scan).data, mask.data)


@pytest.mark.parametrize("name", IRREGULAR_HEADERS)
def test_seg_of_an_irregular_series(make_series, stored, tmp_path, name):
    directory = make_series(stored, **IRREGULAR_HEADERS[name])
    assert_seg_round_trips(directory, tmp_path / "mask.dcm")
    seg, source = read_datasets(tmp_path / "mask.dcm")[0], read_datasets(directory)[0]
    assert seg.get("StudyDate") == source.get("StudyDate", "")
    assert (seg.PatientID, seg.PatientName) == (source.PatientID, source.PatientName)
    references = seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    assert (references[0].ReferencedSOPClassUID, references[0].ReferencedSOPInstanceUID) == (
        source.SOPClassUID,
        source.SOPInstanceUID,
    )


@pytest.mark.parametrize("sop_class", [uid.EnhancedMRImageStorage, uid.MRImageStorage])
def test_seg_of_per_frame_geometry(stored, tmp_path, sop_class):
    def make_groups(n):
        return {
            "PixelMeasuresSequence": [make_item(PixelSpacing=[1, 2])],
            "PlaneOrientationSequence": [make_item(ImageOrientationPatient=AXIAL)],
        }

    (dataset,) = read_datasets(
        save_enhanced(tmp_path / "a.dcm", stored, None, make_groups, SOPClassUID=sop_class)
    )
    del dataset.SharedFunctionalGroupsSequence
    dataset.save_as(tmp_path / "a.dcm")
    assert_seg_round_trips(tmp_path / "a.dcm", tmp_path / "mask.dcm")
    seg = highdicom.seg.segread(tmp_path / "mask.dcm")
    labels = seg.get_pixels_by_source_frame(dataset.SOPInstanceUID, [1, 2, 3, 4], combine_segments=True)
    np.testing.assert_array_equal(labels, stored % 3)


def test_seg_of_several_multi_frame_files(stored, tmp_path):
    for part in (0, 1):
        save_enhanced(
            tmp_path / "in" / f"{part}.dcm",
            stored,
            per_frame=lambda n, part=part: {
                "PlanePositionSequence": [make_item(ImagePositionPatient=[0, 0, 2 * n + part])]
            },
        )
    assert_seg_round_trips(tmp_path / "in", tmp_path / "mask.dcm")
