import highdicom
import numpy as np
import pydicom
import pytest
from pydicom.uid import ExplicitVRLittleEndian, RLELossless

from fastdiff.errors import InputError
from fastdiff.scans import Scan, align, choose_result_suffix, describe_scan, from_stack, read, to_stack, write
from fastdiff.scans.formats.dicom.identity import is_fastdiff_series
from tests.scans.formats.dicom.builders import read_datasets


@pytest.fixture
def ct(make_series, stored):
    return read(make_series(stored))


@pytest.fixture
def mask(ct, rng):
    labels = rng.choice([0, 1, 4, 300], ct.shape)
    labels[..., [0, 2]] = 0
    return ct.with_data(labels, mask=True)


def test_result_is_a_new_derived_series_of_the_same_study(ct, tmp_path):
    before, after = (
        read_datasets(ct.path),
        read_datasets(write(ct.with_data(ct.data + 7.2), tmp_path / "out")),
    )
    for old, new in zip(before, after, strict=True):
        for kept in ("StudyInstanceUID", "FrameOfReferenceUID", "PatientID", "ImagePositionPatient"):
            assert new[kept] == old[kept]
        assert new.ImageType == ["DERIVED", "SECONDARY", "AXIAL"]
        assert "model" in new.DerivationDescription
        assert new.SourceImageSequence[0].ReferencedSOPInstanceUID == old.SOPInstanceUID
        assert new.file_meta.MediaStorageSOPInstanceUID == new.SOPInstanceUID
        np.testing.assert_array_equal(new.pixel_array, old.pixel_array + 7)
    assert len({each.SOPInstanceUID for each in before + after}) == 8
    assert len({each.SeriesInstanceUID for each in before + after}) == 2


def test_compressed_sources_syntax_is_not_kept(make_series, stored, tmp_path):
    dataset = pydicom.dcmread(make_series(stored) / "0.dcm")
    dataset.compress(RLELossless)
    dataset.save_as(tmp_path / "rle.dcm")
    result = pydicom.dcmread(write(read(tmp_path / "rle.dcm"), tmp_path / "out.dcm"))
    assert result.file_meta.TransferSyntaxUID == ExplicitVRLittleEndian
    np.testing.assert_array_equal(result.pixel_array, stored[0])


def test_monochrome1_keeps_its_values_and_its_polarity(make_series, stored, tmp_path):
    scan = read(make_series(stored, PhotometricInterpretation="MONOCHROME1", RescaleIntercept=0))
    assert scan.inverted
    result = read_datasets(write(scan.with_data(scan.data), tmp_path / "out"))[0]
    assert result.PhotometricInterpretation == "MONOCHROME1"
    np.testing.assert_array_equal(result.pixel_array, stored[0])


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
@pytest.mark.parametrize(
    ("low", "high", "error"),
    [
        (0, 1, 2e-5),
        (0, 40, 1e-3),
        (-1100, 3000, 0.5),
        (-3, -2, 1e-4),
        (-1e6, 1e6, 16),
        (0.25, 0.25, 1e-5),
        (0, 0, 0),
    ],
)
def test_any_range_of_values_survives(make_series, stored, rng, tmp_path, dtype, low, high, error):
    scan = read(make_series(stored.astype(dtype)))
    result = scan.with_data(rng.uniform(low, high, scan.shape))
    np.testing.assert_allclose(read(write(result, tmp_path / "out")).data, result.data, rtol=0, atol=error)


@pytest.mark.parametrize("axis", ["axial", "coronal", "sagittal"])
def test_added_slices_lie_between_the_old(ct, tmp_path, axis):
    finer = from_stack(np.repeat(to_stack(ct, axis), 2, axis=1)[:, :-1], ct, axis)
    back = read(write(finer, tmp_path / "out"))
    np.testing.assert_allclose(back.affine, finer.affine, atol=1e-9)
    np.testing.assert_array_equal(to_stack(back, axis)[:, ::2], to_stack(ct, axis))


def test_reordered_scan_is_written_in_its_sources_axis_order(ct, tmp_path):
    other_order = Scan(ct.data.T, ct.affine[:, [2, 1, 0, 3]])
    np.testing.assert_array_equal(read(write(align(ct, other_order), tmp_path / "out")).data, ct.data)


def test_any_volume_can_become_a_series(volume, tmp_path):
    series = Scan(np.stack([volume.data, -volume.data], -1), volume.affine)
    np.testing.assert_allclose(
        align(read(write(series, tmp_path / "out")), series).data, series.data, atol=0.5
    )
    with pytest.raises(InputError, match="give a name with no suffix"):
        write(volume, tmp_path / "out.dcm")


def test_colour_result_stays_in_the_study(ct, rng, tmp_path):
    result = ct.with_data(rng.integers(0, 256, (*ct.shape, 3)))
    directory = write(result, tmp_path / "out")
    np.testing.assert_array_equal(read(directory).data, result.data)
    assert read_datasets(directory)[0].StudyInstanceUID == read_datasets(ct.path)[0].StudyInstanceUID


def test_labels_in_a_series_are_not_rescaled(mask, tmp_path):
    written = read_datasets(write(mask, tmp_path / "out"))
    np.testing.assert_array_equal([each.pixel_array for each in written], mask.data.T)
    assert (written[0].RescaleSlope, written[0].RescaleIntercept) == (1, 0)


def test_seg_keeps_labels_and_position(ct, mask, tmp_path):
    assert (
        choose_result_suffix(ct),
        choose_result_suffix(mask),
        choose_result_suffix(ct.path, mask=True),
    ) == ("", ".dcm", ".dcm")
    path = write(mask, tmp_path / "mask.dcm")
    back = read(path)
    assert back.is_mask
    np.testing.assert_array_equal(back.data, mask.data)
    np.testing.assert_allclose(back.affine, ct.affine)
    sources = [each.SOPInstanceUID for each in read_datasets(ct.path)]
    segments = highdicom.seg.segread(path).get_pixels_by_source_instance(sources, combine_segments=True)
    np.testing.assert_array_equal(np.array([0, 1, 4, 300])[segments], mask.data.T)


def test_empty_mask_is_a_valid_seg(ct, tmp_path):
    back = read(write(ct.with_data(np.zeros(ct.shape), mask=True), tmp_path / "mask.dcm"))
    assert back.shape == ct.shape
    assert not back.data.any()


@pytest.mark.parametrize("filled", [[1], [1, 3], [0, 1, 3]])
def test_seg_without_its_empty_frames_aligns(ct, mask, tmp_path, filled):
    path = write(mask.with_data(np.ones(ct.shape) * np.isin(range(4), filled), mask=True), tmp_path / "a.dcm")
    seg = pydicom.dcmread(path)
    kept = [n for n, frame in enumerate(seg.pixel_array) if frame.any()]
    seg.PixelData = pydicom.pixels.pack_bits(seg.pixel_array[kept])
    seg.PerFrameFunctionalGroupsSequence = [seg.PerFrameFunctionalGroupsSequence[n] for n in kept]
    seg.NumberOfFrames = len(kept)
    seg.save_as(path)
    assert align(read(path), ct).data.mean(axis=(0, 1)).tolist() == np.isin(range(4), filled).tolist()


def test_seg_keeps_a_name_in_another_character_set(make_series, stored, tmp_path):
    scan = read(make_series(stored, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg"))
    path = write(scan.with_data(scan.data > 0, mask=True), tmp_path / "mask.dcm")
    assert pydicom.dcmread(path).PatientName == "Müller^Jörg"


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha", ".npy", ".tif"])
def test_no_identifier_leaves_dicom(ct, mask, tmp_path, suffix, recwarn):
    write(mask, tmp_path / "mask.dcm")
    shown = f"{ct!r} {describe_scan(ct)} {[str(warning.message) for warning in recwarn]}".encode()
    assert b"secret" not in (write(ct, tmp_path / f"out{suffix}").read_bytes() + shown).lower()


def test_overwriting_a_series_leaves_no_old_slices(ct, make_series, stored, tmp_path):
    directory = write(ct, tmp_path / "out")
    shorter = read(make_series(stored[:2], "shorter"))
    with pytest.raises(InputError, match="already exists"):
        write(shorter, directory)
    with pytest.raises(InputError, match="NaN"):
        write(shorter.with_data(shorter.data * np.nan), directory, overwrite=True)
    assert read(directory).shape[2] == 4
    assert read(write(shorter, directory, overwrite=True)).shape[2] == 2
    (directory / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not overwritten"):
        write(ct, directory, overwrite=True)
    assert not list(tmp_path.glob(".*"))


def test_only_a_single_series_written_by_fastdiff_is_recognised(ct, mask, volume, tmp_path):
    first, second = ([*write(scan, tmp_path / name).iterdir()] for name, scan in (("a", ct), ("b", volume)))
    for ours in (first, second, [write(mask, tmp_path / "mask.dcm")]):
        assert is_fastdiff_series(ours)
    derived = pydicom.dcmread(first[0])
    derived.SeriesInstanceUID = pydicom.uid.generate_uid()
    derived.save_as(tmp_path / "derived.dcm")
    (tmp_path / "notes.txt").write_text("mine")
    others = (
        [],
        first + second,
        ct.path.iterdir(),
        [tmp_path / "derived.dcm"],
        [*first, tmp_path / "notes.txt"],
    )
    assert not any(map(is_fastdiff_series, others))
