"""Real-world value mappings and padding, from a source's header to its result's."""

from dataclasses import replace

import highdicom
import numpy as np
import pytest
from pydicom import uid

from fastdiff.errors import InputError
from fastdiff.scans import read, write
from fastdiff.scans.scan import is_padding
from tests.scans.formats.dicom.builders import (
    MR,
    PET,
    make_mapping,
    make_rescale,
    read_datasets,
    save_enhanced,
)


@pytest.mark.parametrize("factor", [1, 1e-3, -50])
def test_a_parametric_map_stands_for_the_same_quantity(stored, tmp_path, factor):
    shared = {
        "RealWorldValueMappingSequence": [make_mapping(1e-6)],
        "PixelValueTransformationSequence": make_rescale(1),
    }
    scan = read(save_enhanced(tmp_path / "a.dcm", stored, shared, SOPClassUID=uid.ParametricMapStorage))
    np.testing.assert_allclose(scan.data.T, stored * 1e-6, rtol=1e-6)
    result = scan.with_data(scan.data * factor)
    new = highdicom.imread(write(result, tmp_path / "out.dcm"))
    np.testing.assert_allclose(
        [new.get_frame(number) for number in range(1, 5)], result.data.T, atol=abs(factor) * 1e-7
    )
    assert new.SharedFunctionalGroupsSequence[0].PixelValueTransformationSequence[0].RescaleSlope == 1


def test_every_mapping_and_the_rescale_follow_a_new_encoding(make_series, stored, tmp_path):
    mappings = [make_mapping(0.5, -10), make_mapping(2, 0, "other")]
    scan = read(make_series(stored, **MR, RescaleSlope=3, RealWorldValueMappingSequence=mappings))
    np.testing.assert_array_equal(scan.data.T, stored * 0.5 - 10)
    new = read_datasets(write(scan.with_data(scan.data * 100), tmp_path / "out"))[0]
    as_source = (scan.data.T[0] * 100 + 10) / 0.5
    other = new.RealWorldValueMappingSequence[1]
    np.testing.assert_allclose(
        new.pixel_array * other.RealWorldValueSlope + other.RealWorldValueIntercept, 2 * as_source, atol=7
    )
    np.testing.assert_allclose(
        new.pixel_array * new.RescaleSlope + new.RescaleIntercept, 3 * as_source, atol=10
    )
    for name, unitless in {
        "mask": scan.with_data(stored.T > 9, mask=True),
        "t2": replace(scan, translated=True),
    }.items():
        assert "RealWorldValueMappingSequence" not in read_datasets(write(unitless, tmp_path / name))[0]
        np.testing.assert_allclose(read(tmp_path / name).data, unitless.data, atol=0.02)


def test_ct_stays_in_hounsfield_units_and_a_table_is_rejected(make_series, stored):
    assert (
        read(make_series(stored, RealWorldValueMappingSequence=[make_mapping(7)])).data.max()
        == stored.max() - 1024
    )
    with pytest.raises(InputError, match="linear real-world value mapping"):
        read(make_series(stored, "table", **MR, RealWorldValueMappingSequence=[make_mapping(None)]))


@pytest.fixture
def make_padded(make_series, stored):
    def read_padded(value=-2000, limit=None, vr="SS", **attributes):
        stored[:, 0] = -2000
        directory = make_series(stored, **attributes)
        for file, dataset in zip(sorted(directory.iterdir()), read_datasets(directory), strict=True):
            dataset.add_new("PixelPaddingValue", vr, value)
            dataset.add_new("PixelPaddingRangeLimit", vr, limit)
            dataset.save_as(file)
        return read(directory)

    return read_padded


@pytest.mark.parametrize(
    ("header", "padding"),
    [
        ({}, (-3024, -3024)),
        ({"value": 63536, "vr": "US"}, (-3024, -3024)),
        ({"value": -1500, "limit": -2000}, (-3024, -2524)),
        ({"RescaleSlope": 0.1, "RescaleIntercept": 0.5}, (-199.5, -199.5)),
        (PET | {"RescaleSlope": lambda n: 0.3 * (n + 1)}, (-2400, -600)),
    ],
)
@pytest.mark.parametrize("factor", [1, 100])
def test_the_same_voxels_are_padding_in_a_result(make_padded, stored, tmp_path, header, padding, factor):
    scan = make_padded(**header)
    assert scan.padding == padding
    padded = is_padding(scan.data, scan.padding)
    np.testing.assert_array_equal(padded.T, stored == -2000)
    values = np.where(padded, scan.data, np.abs(scan.data) * float(factor))
    values[3, 3] = padding[1] + 0.01  # measured, but within rounding of the padding
    for new, expected in zip(
        read_datasets(write(scan.with_data(values), tmp_path / "out")), padded.T, strict=True
    ):
        ends = new.PixelPaddingValue, new.get("PixelPaddingRangeLimit", new.PixelPaddingValue)
        assert new["PixelPaddingValue"].VR == "SS"
        np.testing.assert_array_equal(is_padding(new.pixel_array, ends), expected)


def test_a_result_without_padding_claims_none(make_padded, tmp_path):
    scan = make_padded()
    for name, result in {
        "map": replace(scan, padding=None),
        "mask": scan.with_data(scan.data > 0, mask=True),
    }.items():
        assert "PixelPaddingValue" not in read_datasets(write(result, tmp_path / name))[0]


def test_pet_noise_below_zero_needs_no_intercept(make_series, stored, tmp_path):
    scan = read(make_series(stored.astype(np.uint16), **PET, RescaleSlope=0.5))
    directory = write(scan.with_data(scan.data - 100), tmp_path / "out")
    assert {each.RescaleIntercept for each in read_datasets(directory)} == {0}
    np.testing.assert_array_equal(read(directory).data, scan.data - 100)
