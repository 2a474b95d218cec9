"""Units, axes and transforms in NIfTI, NRRD and MetaImage."""

import gzip
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK

from fastdiff.errors import InputError
from fastdiff.scans import Scan, as_mask, from_stack, has_scan_suffix, read, to_stack, write

NIBABEL = Path(nibabel.__file__).parent / "tests" / "data"
SPACE = "space: LPS", "space origin: (10,0,0)"
LAYERS = "space directions: none (1,0,0) (0,1,0) (0,0,1)", "kinds: list domain domain domain"


def upsample_slices(scan):
    return from_stack(np.repeat(to_stack(scan, "axial"), 2, 1)[:, :-1], scan, "axial")


@pytest.fixture
def nrrd(tmp_path):
    def save_and_read(data, *lines):
        sizes = " ".join(map(str, data.shape))
        head = [
            "NRRD0004",
            "type: uchar",
            f"dimension: {data.ndim}",
            f"sizes: {sizes}",
            "encoding: raw",
            *lines,
        ]
        (tmp_path / "a.nrrd").write_bytes(
            "\n".join([*head, "", ""]).encode() + data.astype("u1").tobytes("F")
        )
        return read(tmp_path / "a.nrrd")

    return save_and_read


@pytest.mark.filterwarnings("ignore:multiple TRs")
def test_nibabels_images_are_read_as_it_reads_them_or_rejected_for_a_listed_cause():
    manual = (Path(__file__).parents[3] / "docs" / "formats.md").read_text()
    others = {"AFNIImage": "AFNI", "PARRECImage": "PAR/REC", "Minc1Image": "MINC"}
    match_count = 0
    for path in sorted(NIBABEL.iterdir()):
        try:
            image = nibabel.load(path)
        except Exception:
            assert path.suffix == ".dcm" or not has_scan_suffix(path)
            continue
        if not has_scan_suffix(path):
            cause, listed = "expected a DICOM file or one of", others.get(type(image).__name__, "MINC")
        elif isinstance(image, nibabel.Cifti2Image):
            cause = listed = "CIFTI"
        elif not Path(image.file_map["image"].filename).exists():
            cause = listed = "file is missing"
        else:
            scan = read(path)
            np.testing.assert_allclose(scan.data, image.get_fdata(), rtol=1e-6)
            np.testing.assert_array_equal(scan.affine, image.affine)
            match_count += 1
            continue
        assert listed in manual
        with pytest.raises(InputError, match=cause):
            read(path)
    assert match_count >= 7


@pytest.mark.parametrize(("unit", "length"), [("mm", 1), ("micron", 1e-3), ("meter", 1e3)])
@pytest.mark.parametrize(("sform_code", "qform_code"), [(2, 1), (4, 0), (0, 1), (0, 0)])
def test_each_form_keeps_its_space_unit_and_code_on_a_new_grid(
    volume, tmp_path, unit, length, sform_code, qform_code
):
    source = nibabel.Nifti1Image(volume.data, None)
    source.header.set_qform(np.diag([0.8, 1.1, 2.5, 1]), qform_code)
    source.header.set_sform(volume.affine, sform_code)
    source.header.set_xyzt_units(unit, "msec")
    source.to_filename(tmp_path / "a.nii")
    scan = upsample_slices(read(tmp_path / "a.nii"))
    assert scan.spacing == pytest.approx(np.array([0.8, 1.1, 1.25]) * length, rel=1e-6)
    result = nibabel.load(write(scan, tmp_path / "b.nii")).header
    assert (result["sform_code"], result["qform_code"]) == (sform_code, qform_code)
    assert result.get_xyzt_units() == (unit, "msec")
    np.testing.assert_allclose(read(tmp_path / "b.nii").affine / length, scan.affine / length, atol=1e-4)
    if qform_code:
        np.testing.assert_allclose(result.get_qform(), np.diag([0.8, 1.1, 1.25, 1]), atol=1e-5)


def test_an_sform_of_zeros_falls_back_to_the_qform(volume, tmp_path):
    image = nibabel.Nifti1Image(volume.data, None)
    image.header.set_qform(volume.affine, 1)
    image.header["sform_code"] = 1
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(read(tmp_path / "a.nii").affine, volume.affine, atol=1e-5)


def test_a_pair_with_only_its_data_gzipped(volume, tmp_path):
    header, data = write(volume, tmp_path / "a.hdr"), tmp_path / "a.img"
    (tmp_path / "a.img.gz").write_bytes(gzip.compress(data.read_bytes()))
    data.unlink()
    np.testing.assert_array_equal(read(header).data, volume.data)


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha"])
@pytest.mark.parametrize(
    ("shape", "is_vector"), [((6, 5, 4, 2), True), ((6, 5, 2), True), ((2, 6, 5, 4), False)]
)
def test_itk_reads_a_result_as_it_reads_the_source(rng, tmp_path, suffix, shape, is_vector):
    image = SimpleITK.GetImageFromArray(rng.random(shape, np.float32), isVector=is_vector)
    image.SetSpacing([0.5, 2, 3, 4][: image.GetDimension()])
    SimpleITK.WriteImage(image, source := tmp_path / f"a{suffix}")
    before, after = map(SimpleITK.ReadImage, (source, write(read(source), tmp_path / f"b{suffix}")))
    for getter in ("GetSize", "GetSpacing", "GetDirection", "GetOrigin", "GetPixelID"):
        assert getattr(after, getter)() == getattr(before, getter)()
    np.testing.assert_array_equal(*map(SimpleITK.GetArrayFromImage, (before, after)))


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_three_volumes_of_any_integers_are_not_colour(volume, rng, tmp_path, suffix, dtype):
    series = Scan(rng.integers(0, 100, (4, 5, 6, 3)).astype(dtype), volume.affine)
    back = read(write(series, tmp_path / f"a{suffix}"))
    assert not back.colour
    np.testing.assert_array_equal(back.data, series.data, strict=True)


def test_complex_values_are_rejected(tmp_path):
    values = np.full((4, 5, 6), 3 + 4j, np.complex64)
    image = nibabel.Nifti1Image(values, np.eye(4))
    image.header.set_slope_inter(2, 0)
    image.to_filename(tmp_path / "a.nii")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(values), tmp_path / "a.nrrd")
    np.save(tmp_path / "a.npy", values)
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="expected real numbers, got complex"):
            read(path)


def test_nrrd_units(nrrd, tmp_path):
    zeros, directions = np.zeros((4, 5, 6)), "space directions: (20,0,0) (0,20,0) (0,0,40)"
    scan = nrrd(zeros, *SPACE, directions, 'space units: "um" "microns" "µm"')
    np.testing.assert_allclose(scan.affine[:3], [[-0.02, 0, 0, -0.01], [0, -0.02, 0, 0], [0, 0, 0.04, 0]])
    result = write(scan, tmp_path / "b.nrrd")
    assert SimpleITK.ReadImage(result).GetSpacing() == pytest.approx((20, 20, 40))
    for path in (result, write(scan, tmp_path / "b.mha")):
        np.testing.assert_allclose(read(path).affine, scan.affine)
    assert nrrd(zeros, "spacings: 1 2 3", 'units: "cm" "cm" "mm"').spacing == (10, 20, 3)
    with pytest.raises(InputError, match="unit of length"):
        nrrd(zeros, *SPACE, directions, 'space units: "deg" "deg" "deg"')


@pytest.mark.parametrize(
    "kinds", [[], ["kinds: space space space time"], ["kinds: domain domain domain list"]]
)
def test_a_nrrd_axis_with_no_direction_is_a_series(nrrd, rng, kinds):
    values = rng.integers(0, 256, (4, 5, 6, 3))
    scan = nrrd(values, *SPACE, "space directions: (1,0,0) (0,2,0) (0,0,3) none", *kinds)
    assert (scan.colour, scan.spacing) == (False, (1, 2, 3))
    np.testing.assert_array_equal(scan.data, values)


@pytest.mark.parametrize("directory", ["plain", "50%"])
@pytest.mark.parametrize("suffix", [".nhdr", ".mhd"])
def test_a_header_with_a_file_for_each_slice(volume, tmp_path, directory, suffix):
    header = write(volume, tmp_path / directory / f"a{suffix}")
    for number in range(4):
        header.with_name(f"s{number}.raw").write_bytes(volume.data[..., number].tobytes("F"))
    header.write_text(header.read_text().replace("a.raw", "s%d.raw 0 3 1"))
    np.testing.assert_array_equal(read(header).data, volume.data)


@pytest.mark.parametrize(("values", "labels"), [((3, 7), [3, 7]), ((1, 1), [1, 2]), (None, [1, 2])])
def test_slicers_layers_become_one_label_map(nrrd, values, labels):
    layers = np.zeros((2, 4, 5, 6))
    layers[0, 0], layers[1, 1] = values or (1, 1)
    keys = [f"Segment{n}_ID:=s{n}" for n in (0, 1)]
    for n, value in enumerate(values or ()):
        keys += [f"Segment{n}_Layer:={n}", f"Segment{n}_LabelValue:={value}"]
    mask = as_mask(nrrd(layers, *SPACE, *LAYERS, *keys))
    assert (mask.shape, mask.data[:, 0, 0].tolist()) == ((4, 5, 6), [*labels, 0, 0])
    layers[1, 0] = layers[1, 1]
    with pytest.raises(InputError, match="overlap"):
        nrrd(layers, *SPACE, *LAYERS, *keys)


def test_mgz_keeps_acquisition_fields_on_a_new_grid(volume, tmp_path):
    image = nibabel.MGHImage(volume.data, volume.affine)
    image.header["tr"], image.header["te"] = 2300, 3
    image.to_filename(tmp_path / "a.mgz")
    result = nibabel.load(write(upsample_slices(read(tmp_path / "a.mgz")), tmp_path / "b.mgz"))
    assert (result.header["tr"], result.header["te"]) == (2300, 3)
    np.testing.assert_allclose(result.affine, volume.affine * [1, 1, 0.5, 1], atol=1e-4)
    np.testing.assert_array_equal(result.get_fdata()[..., ::2], volume.data)
    labels = volume.with_data(40000 * (volume.data > 0), mask=True)
    assert nibabel.load(write(labels, tmp_path / "labels.mgz")).get_data_dtype() == ">i4"
