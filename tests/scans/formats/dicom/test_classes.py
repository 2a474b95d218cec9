"""The SOP class of a result, and sources other than CT slices."""

import shutil

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom import uid

from fastdiff.errors import InputError
from fastdiff.scans import align, choose_result_suffix, find, read, write
from fastdiff.scans.formats.dicom.identity import make_item
from tests.scans.formats.dicom.builders import (
    BUNDLED,
    DX,
    MR,
    PET,
    make_rescale,
    make_translation,
    read_datasets,
    save_enhanced,
    save_spect,
    upsample_slices,
)

WINDOW = {"WindowCenter": 600, "WindowWidth": 1200}


def assert_same_voxels(path, result, atol=0.5):
    np.testing.assert_allclose(align(read(path), result).data, result.data, rtol=0, atol=atol)


@pytest.mark.parametrize("source_type", ["MR", "PET", "enhanced", "NIfTI"])
def test_a_synthetic_ct_is_a_ct(make_series, stored, volume, tmp_path, source_type):
    source = {
        "MR": lambda: make_series(stored, **MR, **WINDOW, MagneticFieldStrength=3),
        "PET": lambda: make_series(stored, **PET, **WINDOW, Units="BQML", RescaleSlope=lambda n: n + 0.5),
        "enhanced": lambda: save_enhanced(tmp_path / "a.dcm", stored, MagneticFieldStrength=3),
        "NIfTI": lambda: write(volume, tmp_path / "a.nii"),
    }[source_type]()
    result = make_translation(read(source), "CT")
    directory = write(result, tmp_path / "out")
    assert_same_voxels(directory, result)
    assert source_type == "NIfTI" or choose_result_suffix(result) == ""
    for new in read_datasets(directory):
        assert (new.SOPClassUID, new.Modality, new.RescaleType) == (uid.CTImageStorage, "CT", "HU")
        assert (new.WindowCenter, new.WindowWidth, new.RescaleSlope) == (40, 400, 1)
        assert not {"EchoTime", "MagneticFieldStrength", "Units", "NumberOfFrames"} & set(new.dir())
        if source_type != "NIfTI":
            for kept in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
                assert new[kept] == read_datasets(source)[0][kept]


@pytest.mark.parametrize("modality", ["CT", "OT"])
def test_translation_of_a_multi_frame_file_can_be_one_file(stored, tmp_path, modality):
    result = make_translation(read(save_enhanced(tmp_path / "a.dcm", stored)), modality)
    (new,) = read_datasets(write(result, tmp_path / "out.dcm"))
    assert new.Modality == modality
    assert ("CT Image" if modality == "CT" else "Secondary Capture") in new.SOPClassUID.name
    assert_same_voxels(tmp_path / "out.dcm", result)


@pytest.mark.parametrize(
    ("modality", "sop_class"),
    [
        ("MR", uid.MRImageStorage),
        *[(other, uid.SecondaryCaptureImageStorage) for other in ("PT", "OT", None)],
    ],
)
def test_ct_in_another_modality_keeps_neither_class_nor_units(
    make_series, stored, tmp_path, modality, sop_class
):
    scan = read(make_series(stored, **WINDOW, RescaleType="HU"))
    result = make_translation(scan, modality, stored.T / 9)
    new = read_datasets(write(result, tmp_path / "out"))[0]
    assert (new.SOPClassUID, new.Modality, new.RescaleType) == (sop_class, modality or "OT", "US")
    assert "KVP" not in new
    assert new.WindowCenter == pytest.approx(111, abs=5)
    assert_same_voxels(tmp_path / "out", result, atol=0.002)


def test_another_contrast_keeps_its_class_but_not_its_window(make_series, stored, tmp_path):
    result = make_translation(read(make_series(stored, **MR, **WINDOW)), "MR", stored.T * 4.0)
    new = read_datasets(write(result, tmp_path / "out"))[0]
    assert new.SOPClassUID == uid.MRImageStorage
    assert (new.WindowCenter, new.WindowWidth) == pytest.approx((4000, 8000), rel=0.05)


@pytest.mark.parametrize("numbers", [[9, 8, 7, 6], [1, 3, 2, 4], [1, 2, 3, 4]])
def test_instance_numbers_run_as_the_sources_do(make_series, stored, tmp_path, numbers):
    scan = read(make_series(stored, **MR, InstanceNumber=lambda n: numbers[n]))

    def list_numbers_by_height(result, name):
        files = read_datasets(write(result, tmp_path / name))
        return [each.InstanceNumber for each in sorted(files, key=lambda each: each.ImagePositionPatient[2])]

    assert (
        list_numbers_by_height(scan, "same")
        == list_numbers_by_height(make_translation(scan, "CT"), "ct")
        == numbers
    )
    finer = list_numbers_by_height(upsample_slices(scan), "finer")
    assert sorted(finer) == [*range(1, 8)]
    assert np.argsort(finer[::2]).tolist() == np.argsort(numbers).tolist()
    assert numbers[0] != 9 or finer == [*range(7, 0, -1)]


@pytest.mark.parametrize("step", [1, -1])
def test_pet_counts_its_new_slices(make_series, stored, tmp_path, step):
    indices = [1, 2, 3, 4][::step]
    directory = make_series(stored, **PET, NumberOfSlices=4, ImageIndex=lambda n: indices[n])
    files = read_datasets(write(upsample_slices(read(directory)), tmp_path / "out"))
    assert [(each.ImageIndex, each.NumberOfSlices) for each in files] == [(n, 7) for n in range(1, 8)][::step]


@pytest.mark.parametrize("name", ["out", "out.dcm"])
def test_each_enhanced_file_has_its_own_shared_groups(stored, tmp_path, name):
    for time, slope in ((1, 1), (2, 4)):
        content = {"FrameContentSequence": [make_item(TemporalPositionIndex=time)]}
        shared = {
            "PixelValueTransformationSequence": make_rescale(slope),
            "MREchoSequence": [make_item(EffectiveEchoTime=slope)],
        }
        save_enhanced(tmp_path / "in" / f"{time}.dcm", stored, shared, lambda n, content=content: content)
    scan = read(tmp_path / "in")
    np.testing.assert_array_equal(scan.data.T, [stored, 4 * stored])
    back = read(write(scan, tmp_path / name))
    np.testing.assert_array_equal(back.data, scan.data)
    assert [frame.get("EffectiveEchoTime") for frame in back.source.header.slices[0]] == [1, 4]


@pytest.mark.parametrize(
    "attributes",
    [
        {"DiffusionBValue": lambda n: n // 2 * 500, "InstanceNumber": None},
        {"DiffusionBValue": 800, "DiffusionGradientOrientation": lambda n: np.eye(3)[n // 2].tolist()},
        {"DiffusionBValue": lambda n: [0, 800, 0][n // 2]},
        {"ScanningSequence": ["EP", "SE"]},
    ],
)
def test_diffusion_volumes_come_in_the_order_of_acquisition(make_series, rng, tmp_path, attributes):
    pixels = rng.integers(0, 900, (6, 5, 4)).astype(np.int16)
    directory = make_series(pixels, **MR, ImagePositionPatient=lambda n: [0, 0, n % 2], **attributes)
    scan = read(directory)
    np.testing.assert_array_equal(scan.data.T, pixels.reshape(3, 2, 5, 4))
    for name, result in {"same": scan, "finer": upsample_slices(scan)}.items():
        assert_same_voxels(write(result, tmp_path / name), result, atol=0)
    for number in (0, 1):
        shutil.copy(directory / f"{number}.dcm", directory / f"copy{number}.dcm")
    with pytest.raises(InputError, match="repeated"):
        read(directory)


def test_enhanced_diffusion(stored, tmp_path):
    def make_groups(n):
        position = [make_item(ImagePositionPatient=[0, 0, n // 2])]
        return {
            "PlanePositionSequence": position,
            "MRDiffusionSequence": [make_item(DiffusionBValue=n % 2 * 800.0)],
        }

    scan = read(save_enhanced(tmp_path / "a.dcm", stored, per_frame=make_groups))
    np.testing.assert_array_equal(scan.data.T, [stored[::2], stored[1::2]])


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("step", [4, -4])
def test_spect_is_stacked_by_the_sign_of_its_spacing(stored, tmp_path, step, slots):
    scan = read(save_spect(tmp_path / "a.dcm", stored, step, slots))
    slices = 4 // slots
    np.testing.assert_array_equal(scan.voxels[..., 0].T, stored.reshape(slots, -1, 5, 6)[:, :: step // 4])
    assert scan.affine[2, 2:].tolist() == [4, min(30, 30 + step * (slices - 1))]
    for name, result in {"same.dcm": scan, "finer.dcm": upsample_slices(scan)}.items():
        (new,) = read_datasets(write(result, tmp_path / name))
        assert (new.SOPClassUID, new.NumberOfSlices) == (uid.NuclearMedicineImageStorage, result.shape[2])
        assert_same_voxels(tmp_path / name, result, atol=0)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_dose_is_in_its_units_on_its_grid(tmp_path):
    (source,), scan = read_datasets(BUNDLED / "rtdose.dcm"), read(BUNDLED / "rtdose.dcm")
    np.testing.assert_allclose(scan.data.T, source.pixel_array * 1e-6, rtol=1e-7)
    assert scan.spacing == (10, 10, 5)
    ringing = scan.with_data(np.where(scan.data == scan.data.min(), -0.01, scan.data * 5000))
    for name, result in {"same.dcm": scan, "finer.dcm": upsample_slices(scan), "high.dcm": ringing}.items():
        (new,) = read_datasets(write(result, tmp_path / name))
        assert (new.SOPClassUID, "RescaleSlope" in new) == (uid.RTDoseStorage, False)
        np.testing.assert_allclose(new.pixel_array * new.DoseGridScaling, result.data.T.clip(0), rtol=1e-6)
        np.testing.assert_allclose(read(tmp_path / name).affine, result.affine)
    difference = scan.with_data(scan.data - 1)
    assert_same_voxels(write(difference, tmp_path / "difference.dcm"), difference, atol=1e-5)


def test_masks_of_dose_and_spect_are_segs(stored, tmp_path):
    for n, source in enumerate((BUNDLED / "rtdose.dcm", save_spect(tmp_path / "a.dcm", stored, -4))):
        scan = read(source)
        mask = scan.with_data(scan.data > scan.data.mean(), mask=True)
        assert_same_voxels(write(mask, tmp_path / f"{n}.dcm"), mask, atol=0)


def test_a_radiograph_is_never_rescaled(make_series, stored, tmp_path):
    scan = read(make_series(stored[:1].astype(np.uint16), **DX))
    ringing = scan.with_data(scan.data - scan.data.min() - 3.0)
    (new,) = read_datasets(write(ringing, tmp_path / "ringing.dcm"))
    assert (new.SOPClassUID, new.RescaleSlope, new.RescaleIntercept) == (DX["SOPClassUID"], 1, 0)
    np.testing.assert_array_equal(new.pixel_array, ringing.data.clip(0))
    spread = scan.with_data(scan.data / 2000)
    assert (
        read_datasets(write(spread, tmp_path / "map.dcm"))[0].SOPClassUID == uid.SecondaryCaptureImageStorage
    )
    assert_same_voxels(tmp_path / "map.dcm", spread, atol=2e-5)


def add_private_object(directory):
    other = pydicom.dcmread(min(directory.iterdir()), specific_tags=["SOPInstanceUID", "SeriesInstanceUID"])
    other.SOPClassUID = "1.3.46.670589.11.0.0.12.2"
    other.save_as(directory / "XX_0001", enforce_file_format=True)


def test_auxiliary_objects_beside_a_series_are_skipped(make_series, stored, tmp_path):
    scan = read(directory := make_series(stored))
    add_private_object(directory)
    write(scan.with_data(scan.data > 0, mask=True), directory / "mask.dcm")
    for name in ("rtdose.dcm", "rtplan.dcm", "SC_rgb_rle_2frame.dcm"):
        shutil.copy(BUNDLED / name, directory)
    assert find(directory) == {"series": directory}
    np.testing.assert_array_equal(read(directory).data, scan.data)
    add_private_object(save_enhanced(tmp_path / "one" / "IM_0001", stored).parent)
    assert [read(path).shape for path in find(tmp_path / "one").values()] == [scan.shape]


def test_each_view_of_a_radiograph_series_is_a_case(make_series, stored, tmp_path):
    directory = make_series(stored[:2], "export/p7", names=["pa.dcm", "lateral.dcm"], **DX)
    add_private_object(directory)
    assert find(directory) == {"lateral": directory / "lateral.dcm", "pa": directory / "pa.dcm"}
    assert list(find(tmp_path / "export")) == ["p7_lateral", "p7_pa"]


@pytest.mark.parametrize("stated", [None, 1, 2])
@pytest.mark.parametrize("heights", [range(0, 12, 2), [0, 4, 8, 15, 22, 29]])
def test_another_programs_sparse_seg_aligns(make_series, rng, tmp_path, heights, stated):
    blank = "PatientBirthDate PatientSex StudyDate StudyTime StudyID AccessionNumber ReferringPhysicianName"
    positions = {"ImagePositionPatient": lambda n: [0, 0, heights[n]], "PatientName": "A^B"}
    directory = make_series(np.zeros((6, 4, 4), np.int16), **positions, **dict.fromkeys(blank.split()))
    labels = (rng.integers(0, 2, (6, 4, 4)) * np.isin(range(6), [0, 2, 5])[:, None, None]).astype(np.uint8)
    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    segments = [highdicom.seg.SegmentDescription(1, "a", tissue, tissue, "MANUAL")]
    identity = "2.25.8", 1, "2.25.9", 1, "maker", "model", "1", "1"
    seg = highdicom.seg.Segmentation(read_datasets(directory), labels, "BINARY", segments, *identity)
    seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = stated
    seg.save_as(tmp_path / "mask.dcm")
    np.testing.assert_array_equal(align(read(tmp_path / "mask.dcm"), read(directory)).data.T, labels)


def test_seg_of_a_subsampled_series_has_its_true_spacing(make_series, stored, tmp_path):
    scan = read(make_series(stored, SpacingBetweenSlices=1, SliceThickness=1))
    mask = scan.with_data(scan.data > 0, mask=True)
    np.testing.assert_array_equal(read(write(mask, tmp_path / "mask.dcm")).data, mask.data)
