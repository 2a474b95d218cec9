import numpy as np
import pytest
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid
from scipy.spatial.transform import Rotation

from fastdiff.scans import Scan


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def formats(shared):
    return shared / "data" / "formats"


@pytest.fixture
def volume(rng):
    """Oblique, with a different length and spacing on every axis, so that no swap or flip goes unseen."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", [12, -7, 20], degrees=True).as_matrix() * [0.8, 1.1, 2.5]
    affine[:3, 3] = -31, 17, 5
    return Scan(rng.uniform(-1000, 2000, (6, 5, 4)), affine)


@pytest.fixture
def stored(rng):
    """DICOM pixels: (slices, rows, columns)."""
    return rng.integers(0, 2000, (4, 5, 6)).astype(np.int16)


@pytest.fixture
def make_series(tmp_path):
    """Write an axial CT series. Keywords set attributes; a function gives one value for each slice."""

    def write_series(pixels, directory="series", names=None, **attributes):
        directory = tmp_path / directory
        directory.mkdir(parents=True, exist_ok=True)
        defaults = _ct_attributes(pixels)
        for number, plane in enumerate(pixels):
            dataset = Dataset()
            for keyword, value in (defaults | attributes).items():
                setattr(dataset, keyword, value(number) if callable(value) else value)
            dataset.PixelData = plane.tobytes()
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            dataset.save_as(
                directory / (names[number] if names else f"{number}.dcm"), enforce_file_format=True
            )
        return directory

    return write_series


def _ct_attributes(pixels):
    return {
        "SOPClassUID": CTImageStorage,
        "SOPInstanceUID": lambda _: generate_uid(),
        "StudyInstanceUID": generate_uid(),
        "SeriesInstanceUID": generate_uid(),
        "FrameOfReferenceUID": generate_uid(),
        "PatientName": "Secretname",
        "PatientID": "SECRET-7",
        "PatientPosition": "HFS",
        "BodyPartExamined": "CHEST",
        "Modality": "CT",
        "Manufacturer": "Maker",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "SeriesNumber": 2,
        "AcquisitionNumber": 1,
        "KVP": 120,
        "InstanceNumber": lambda number: number + 1,
        "ImagePositionPatient": lambda number: [10, 20, 30 + 2 * number],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.5, 0.75],
        "SliceThickness": 5,
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
        "Rows": pixels.shape[1],
        "Columns": pixels.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
    }
