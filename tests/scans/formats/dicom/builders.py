"""Small DICOM files of the classes that are more than a stack of CT slices."""

import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

from fastdiff.scans import from_stack, to_stack
from fastdiff.scans.formats.dicom.identity import make_item

BUNDLED = Path(pydicom.__file__).parent / "data" / "test_files"
AXIAL = [1, 0, 0, 0, 1, 0]
MR = {"SOPClassUID": uid.MRImageStorage, "Modality": "MR", "RescaleIntercept": 0, "EchoTime": 9, "KVP": None}
PET = {"SOPClassUID": uid.PositronEmissionTomographyImageStorage, "Modality": "PT", "RescaleIntercept": 0}
DX = {
    "SOPClassUID": uid.DigitalXRayImageStorageForPresentation,
    "Modality": "DX",
    "RescaleIntercept": 0,
    **dict.fromkeys(("ImagePositionPatient", "ImageOrientationPatient")),
}


def read_datasets(path):
    return [pydicom.dcmread(file) for file in (sorted(path.iterdir()) if path.is_dir() else [path])]


def run_dciodvfy(path):
    file = min(path.iterdir()) if path.is_dir() else path
    report = subprocess.run(["dciodvfy", file], capture_output=True, text=True, errors="replace").stderr
    return {line for line in report.splitlines() if line.startswith("Error")}


def upsample_slices(scan):
    return from_stack(np.repeat(to_stack(scan, "axial"), 2, axis=1)[:, :-1], scan, "axial")


def make_mapping(slope, intercept=0.0, label="ADC"):
    unit = make_item(CodeValue="mm2/s", CodingSchemeDesignator="UCUM", CodeMeaning="mm2/s")
    result = make_item(LUTLabel=label, LUTExplanation=label, MeasurementUnitsCodeSequence=[unit])
    result.RealWorldValueSlope, result.RealWorldValueIntercept = slope, intercept
    result.add_new("RealWorldValueFirstValueMapped", "US", 0)
    result.add_new("RealWorldValueLastValueMapped", "US", 4095)
    return result


def make_rescale(slope):
    return [make_item(RescaleSlope=slope, RescaleIntercept=0, RescaleType="US")]


def save_multi_frame(path, pixels, **attributes):
    dataset = make_item(
        SOPInstanceUID=uid.generate_uid(),
        StudyInstanceUID="2.25.1",
        SeriesInstanceUID="2.25.2",
        FrameOfReferenceUID="2.25.3",
        PatientID="7",
        **attributes,
    )
    dataset.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 16)
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def save_enhanced(path, pixels, shared=None, per_frame=lambda n: {}, **attributes):
    """Enhanced MR with slices 2 mm apart. `own` gives each frame's other functional groups."""
    plane = {
        "PlaneOrientationSequence": [make_item(ImageOrientationPatient=AXIAL)],
        "PixelMeasuresSequence": [make_item(PixelSpacing=[1, 1], SliceThickness=2)],
    }
    frames = [
        make_item(**{"PlanePositionSequence": [make_item(ImagePositionPatient=[0, 0, 2 * n])]} | per_frame(n))
        for n in range(len(pixels))
    ]
    return save_multi_frame(
        path,
        pixels,
        **{"SOPClassUID": uid.EnhancedMRImageStorage, "Modality": "MR"} | attributes,
        SharedFunctionalGroupsSequence=[make_item(**plane | (shared or {}))],
        PerFrameFunctionalGroupsSequence=frames,
    )


def save_ultrasound(path, pixels, **attributes):
    """8-bit frames, with an imaging region of 0.2 × 0.3 mm pixels and a spectral Doppler region."""
    regions = [
        make_item(
            PhysicalUnitsXDirection=unit, PhysicalUnitsYDirection=3, PhysicalDeltaX=x, PhysicalDeltaY=0.02
        )
        for unit, x in ((3, 0.03), (4, 0.5))
    ]
    is_cine = len(pixels) > 1
    dataset = make_item(
        SOPClassUID=uid.UltrasoundMultiFrameImageStorage if is_cine else uid.UltrasoundImageStorage,
        Modality="US",
        StudyInstanceUID="2.25.1",
        SeriesInstanceUID="2.25.2",
        SequenceOfUltrasoundRegions=regions,
        **({"FrameTime": 40, "FrameIncrementPointer": 0x00181063} if is_cine else {}),
    )
    dataset.update(make_item(**attributes))
    dataset.set_pixel_data(
        pixels.astype(np.uint8) if is_cine else pixels[0].astype(np.uint8),
        "RGB" if pixels.ndim == 4 else "MONOCHROME2",
        8,
    )
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_translation(scan, modality, values=None):
    return replace(
        scan, data=scan.data - 1000.0 if values is None else values, modality=modality, translated=True
    )


def save_spect(path, pixels, step=4, slots=1):
    slices = len(pixels) // slots
    return save_multi_frame(
        path,
        pixels,
        SOPClassUID=uid.NuclearMedicineImageStorage,
        Modality="NM",
        ImageType=["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
        FrameIncrementPointer=[0x00540070, 0x00540080],
        TimeSlotVector=np.repeat(range(1, slots + 1), slices).tolist(),
        SliceVector=[*range(1, slices + 1)] * slots,
        NumberOfSlices=slices,
        SpacingBetweenSlices=step,
        PixelSpacing=[2, 2],
        DetectorInformationSequence=[
            make_item(ImagePositionPatient=[1, 2, 30], ImageOrientationPatient=AXIAL)
        ],
    )
