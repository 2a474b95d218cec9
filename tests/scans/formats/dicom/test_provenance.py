"""What a result keeps of its source: lossy compression, laterality, references and private tags."""

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from fastdiff.scans import read, write
from fastdiff.scans.formats.dicom.identity import make_item
from tests.scans.formats.dicom.builders import (
    BUNDLED,
    DX,
    MR,
    PET,
    make_translation,
    read_datasets,
    save_enhanced,
    upsample_slices,
)


def write_each_result_type(scan, directory):
    """The datasets of a result in the source's class, a synthetic CT, a Secondary Capture and a SEG."""
    results = {"same": scan, "ct": make_translation(scan, "CT"), "other": make_translation(scan, "OT")}
    results["mask.dcm"] = scan.with_data(scan.data > 500, mask=True)
    return {name: read_datasets(write(result, directory / name)) for name, result in results.items()}


def test_one_lossy_slice_marks_every_result(make_series, stored, tmp_path):
    flags = {"LossyImageCompression": lambda n: f"0{int(n == 2)}", "LossyImageCompressionRatio": 8}
    for datasets in write_each_result_type(read(make_series(stored, **MR, **flags)), tmp_path).values():
        assert {(each.LossyImageCompression, each.LossyImageCompressionRatio) for each in datasets} == {
            ("01", 8)
        }
    (lossless, *_) = read_datasets(write(read(make_series(stored, "lossless")), tmp_path / "out"))
    assert "LossyImageCompression" not in lossless


def test_jpeg_sources_are_lossy_without_the_flag(tmp_path):
    (dataset,) = read_datasets(BUNDLED / "SC_rgb_jpeg_dcmtk.dcm")
    del dataset.LossyImageCompression
    dataset.save_as(tmp_path / "a.dcm")
    Image.new("L", (8, 8), 90).save(tmp_path / "a.jpg")
    for name in ("a.dcm", "a.jpg"):
        (result,) = read_datasets(write(read(tmp_path / name), tmp_path / f"{name}.dcm"))
        assert (result.LossyImageCompression, result.LossyImageCompressionMethod) == ("01", "ISO_10918_1")


@pytest.mark.parametrize("keyword", ["Laterality", "ImageLaterality", "FrameLaterality"])
def test_laterality_reaches_every_result(make_series, stored, tmp_path, keyword):
    if keyword == "FrameLaterality":
        anatomy = {"FrameAnatomySequence": [make_item(FrameLaterality="L")]}
        source = save_enhanced(tmp_path / "a.dcm", stored, anatomy, BodyPartExamined="KNEE")
    else:
        source = make_series(stored[:1], **DX, BodyPartExamined="KNEE", **{keyword: "L"})
    for name, (dataset, *_) in write_each_result_type(read(source), tmp_path).items():
        values = [element.value for element in dataset.iterall() if element.keyword.endswith("Laterality")]
        assert (values, dataset.BodyPartExamined) == (["L"], "KNEE"), name


def test_each_frame_refers_to_its_source_frame(stored, tmp_path):
    stale = make_item(SourceImageSequence=[make_item(ReferencedSOPInstanceUID="2.25.99")])
    path = save_enhanced(tmp_path / "a.dcm", stored, {"DerivationImageSequence": [stale]})
    scan, source_uid = read(path), read_datasets(path)[0].SOPInstanceUID

    def list_frame_numbers(owners):
        references = [owner.SourceImageSequence[0] for owner in owners]
        assert {reference.ReferencedSOPInstanceUID for reference in references} == {source_uid}
        return [reference.ReferencedFrameNumber for reference in references]

    (result,) = read_datasets(write(upsample_slices(scan), tmp_path / "finer.dcm"))
    derivations = [groups.DerivationImageSequence[0] for groups in result.PerFrameFunctionalGroupsSequence]
    assert list_frame_numbers(derivations) == [1, 1, 2, 2, 3, 3, 4]
    assert "DerivationImageSequence" not in result.SharedFunctionalGroupsSequence[0]
    (evidence,) = result.SourceImageEvidenceSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert evidence.ReferencedSOPInstanceUID == source_uid
    assert list_frame_numbers(read_datasets(write(make_translation(scan, "CT"), tmp_path / "ct"))) == [
        1,
        2,
        3,
        4,
    ]


def add_private_tags(directory, elements, syntax=uid.ExplicitVRLittleEndian):
    for file, dataset in zip(sorted(directory.iterdir()), read_datasets(directory), strict=True):
        for element in elements:
            dataset.add_new(*element)
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.save_as(file)
    return directory


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize("creator", [[(0x70530010, "LO", "Philips PET Private Group")], []])
def test_philips_suv_survives_a_new_rescale(make_series, stored, tmp_path, syntax, creator):
    elements = [*creator, (0x70531000, "DS", "0.0005"), (0x70531003, "ST", "secret")]
    scan = read(add_private_tags(make_series(stored, **PET, Units="CNTS"), elements, syntax))
    result = scan.with_data(scan.data * 100.0)
    for dataset, expected in zip(read_datasets(write(result, tmp_path / "out")), stored, strict=True):
        suv = dataset.pixel_array * dataset.RescaleSlope * float(dataset[0x70531000].value)
        np.testing.assert_allclose(suv, expected * 0.05, atol=0.002)
        assert 0x70531003 not in dataset
    assert 0x70531000 not in read_datasets(write(make_translation(scan, "PT"), tmp_path / "translated"))[0]


@pytest.mark.parametrize(("creator", "is_kept"), [("SIEMENS MR HEADER", True), ("Another vendor", False)])
def test_private_b_value_is_identified_by_its_creator(make_series, stored, tmp_path, creator, is_kept):
    directory = add_private_tags(
        make_series(stored, **MR), [(0x00190011, "LO", creator), (0x0019110C, "IS", 800)]
    )
    result = read_datasets(write(read(directory), tmp_path / "out"))[0]
    assert [element.value for element in result if element.is_private] == [creator, 800] * is_kept
