"""Every format but DICOM."""

import gzip
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image

from fastdiff.errors import InputError
from fastdiff.scans import (
    Scan,
    as_mask,
    choose_result_suffix,
    from_stack,
    has_scan_suffix,
    read,
    to_stack,
    write,
)

VOLUME_SUFFIXES = [
    ".nii",
    ".nii.gz",
    ".NII.GZ",
    ".Nii.Gz",
    ".hdr",
    ".Hdr",
    ".img.gz",
    ".nrrd",
    ".NRRD",
    ".nhdr",
    ".mha",
    ".MHA",
    ".mhd",
    ".mgz",
    ".MGH",
]


def save_and_read_image(path, array, **options):
    Image.fromarray(array).save(path, **options)
    return read(path)


@pytest.mark.parametrize("suffix", VOLUME_SUFFIXES)
@pytest.mark.parametrize("volumes", [1, 3])
def test_sheared_geometry_and_values_are_kept(volume, tmp_path, suffix, volumes):
    volume.affine[0, 2] += 0.01
    scan = Scan(np.stack([volume.data + n for n in range(volumes)], -1).squeeze(), volume.affine)
    back = read(write(scan, tmp_path / f"a{suffix}"))
    np.testing.assert_array_equal(back.data, scan.data, strict=True)
    np.testing.assert_allclose(back.affine, scan.affine, atol=1e-5)


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha"])
def test_simpleitk_finds_each_voxel_at_its_position(volume, tmp_path, suffix):
    image = SimpleITK.ReadImage(write(volume, tmp_path / f"a{suffix}"))
    assert image[5, 1, 2] == volume.data[5, 1, 2]
    lps = (volume.affine @ [5, 1, 2, 1])[:3] * [-1, -1, 1]
    np.testing.assert_allclose(image.TransformIndexToPhysicalPoint((5, 1, 2)), lps, atol=1e-4)


def test_sform_wins_and_both_forms_but_no_text_reach_the_result(volume, tmp_path):
    image = nibabel.Nifti1Image(volume.data[..., None], None, dtype=np.int16)
    image.set_qform(np.diag([2, 2, 2, 1]), "scanner")
    image.set_sform(volume.affine, "mni")
    image.header["descrip"] = image.header["aux_file"] = image.header["db_name"] = b"secret"
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"secret"))
    image.to_filename(tmp_path / "a.nii")
    scan = read(tmp_path / "a.nii")
    np.testing.assert_allclose(scan.affine, volume.affine, atol=1e-5)
    np.testing.assert_allclose(scan.data, volume.data, atol=0.05)

    path = write(scan.with_data(scan.data / 7), tmp_path / "b.nii")
    result = nibabel.load(path)
    assert (result.shape, result.get_data_dtype()) == (image.shape, np.float32)
    assert (result.header["qform_code"], result.header["sform_code"]) == (1, 4)
    np.testing.assert_array_equal(result.get_qform(), image.get_qform())
    np.testing.assert_array_equal(result.get_sform(), image.get_sform())
    assert b"secret" not in path.read_bytes()


def test_nifti_in_microns_is_read_in_millimetres(tmp_path):
    image = nibabel.Nifti1Image(np.zeros((2, 2, 2), np.uint8), np.diag([500, 500, 500, 1]))
    image.header.set_xyzt_units("micron")
    image.to_filename(tmp_path / "a.nii")
    assert read(tmp_path / "a.nii").spacing == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("suffix", [".nii", ".nrrd"])
def test_added_slices_are_written_at_their_positions(volume, tmp_path, suffix):
    scan = read(write(volume, tmp_path / f"a{suffix}"))
    finer = from_stack(np.zeros((1, 7, 1, 5, 6)), scan, "axial")
    back = read(write(finer, tmp_path / f"b{suffix}"))
    np.testing.assert_allclose(back.affine, volume.affine * [1, 1, 0.5, 1], atol=1e-5)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mgz", ".nrrd", ".mha", ".npy", ".tif"])
def test_labels_are_saved_as_unscaled_integers(volume, rng, tmp_path, suffix):
    mask = volume.with_data(rng.choice([0.0, 1, 4, 1000], volume.shape), mask=True)
    back = read(write(mask, tmp_path / f"a{suffix}"))
    assert back.data.dtype.kind in "iu"
    assert np.unique(back.data).tolist() == [0, 1, 4, 1000]


@pytest.mark.parametrize("suffix", [".png", ".PNG", ".tif"])
@pytest.mark.parametrize(("dtype", "shape"), [(np.uint8, (4, 5)), (np.uint16, (4, 5)), (np.uint8, (4, 5, 3))])
def test_images_keep_their_depth(rng, tmp_path, suffix, dtype, shape):
    array = rng.integers(0, 200, shape).astype(dtype)
    scan = save_and_read_image(tmp_path / f"a{suffix}", array)
    assert scan.storage_range == (0, np.iinfo(dtype).max)
    np.testing.assert_array_equal(
        read(write(scan.with_data(array - 0.3), tmp_path / f"b{suffix}")).data, array, strict=True
    )


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha", ".npy", ".dcm"])
def test_colour_image_in_other_formats(rng, tmp_path, suffix):
    scan = save_and_read_image(tmp_path / "a.png", rng.integers(0, 256, (4, 5, 3), np.uint8))
    back = read(write(scan, tmp_path / f"b{suffix}"))
    np.testing.assert_array_equal(to_stack(back, "axial"), to_stack(scan, "axial"))


@pytest.mark.parametrize("scale", [1, -1000])
def test_values_that_png_would_destroy_go_to_float_tiff(rng, tmp_path, scale):
    result = save_and_read_image(tmp_path / "a.png", np.full((4, 5), 200, np.uint8)).with_data(
        scale * rng.random((4, 5))
    )
    with pytest.raises(InputError, match=r"b\.png: PNG cannot hold"):
        write(result, tmp_path / "b.png")
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]
    assert choose_result_suffix(result) == ".tif"
    np.testing.assert_array_equal(read(write(result, tmp_path / "b.tif")).data, result.data)


def test_a_dark_images_result_is_still_a_png(tmp_path):
    result = save_and_read_image(tmp_path / "a.png", np.zeros((1, 2), np.uint8)).with_data(
        np.array([[0.2, 2.7]])
    )
    assert read(write(result, tmp_path / f"b{choose_result_suffix(result)}")).data.tolist() == [[0, 3]]


def test_float_tiff_is_not_rounded(rng, tmp_path):
    scan = save_and_read_image(tmp_path / "a.tif", rng.uniform(0, 200, (4, 5)).astype(np.float32))
    np.testing.assert_array_equal(read(write(scan, tmp_path / "b.tif")).data, scan.data)


def test_jpeg_comes_back_as_png_without_its_exif(tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "secret"
    scan = save_and_read_image(tmp_path / "a.jpg", np.full((8, 8), 90, np.uint8), exif=exif)
    assert choose_result_suffix(scan) == choose_result_suffix(scan.path) == ".png"
    assert b"secret" not in write(scan, tmp_path / "b.png").read_bytes()
    with pytest.raises(InputError, match="JPEG would change"):
        write(scan, tmp_path / "b.jpg")


def test_image_masks_of_every_mode(tmp_path):
    labels = np.array([[0, 1], [1, 0]], np.uint8)
    palette = Image.fromarray(labels)
    palette.putpalette([0, 0, 0, 200, 30, 0])
    grey = Image.fromarray(labels)
    for image in (palette, Image.fromarray(labels > 0), grey.convert("RGBA"), grey.convert("LA")):
        image.save(tmp_path / "a.png")
        np.testing.assert_array_equal(as_mask(read(tmp_path / "a.png")).data, labels, strict=True)


def test_directory_of_numbered_images_is_a_volume(tmp_path):
    (tmp_path / "case").mkdir()
    for number in (8, 9, 10):
        save_and_read_image(tmp_path / "case" / f"T2-7_{number}.png", np.full((4, 5), 10 * number, np.uint8))
    scan = read(tmp_path / "case")
    stack = to_stack(scan, "axial")
    assert stack[0, :, 0, 0, 0].tolist() == [80, 90, 100]
    directory = write(from_stack(np.repeat(stack, 2, axis=1)[:, :-1], scan, "axial"), tmp_path / "out")
    assert {file.name for file in directory.iterdir()} == {f"T2-7_{number}.png" for number in range(8, 13)}
    assert read(directory).data[0, 0].tolist() == [80, 80, 90, 90, 100]
    (directory / "T2-7_9.png").unlink()
    with pytest.raises(InputError, match="a slice is missing"):
        read(directory)


@pytest.mark.parametrize(
    "suffix", [".nii", ".nii.gz", ".mgz", ".mgh", ".nrrd", ".mha", ".npy", ".png", ".tif", ".dcm"]
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("fraction", [0, 0.02, 0.7])
def test_truncated_files_are_named(rng, tmp_path, suffix, fraction):
    path = write(Scan(rng.integers(0, 256, (64, 64), np.uint8)), tmp_path / f"cut{suffix}")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cut{suffix}"):
        read(path)


def test_absurd_headers_are_rejected(tmp_path):
    header = nibabel.Nifti1Header()
    for side, cause in ((30000, "limit of 2,147,483,648"), (1000, "truncated")):
        header.set_data_shape((side,) * 3)
        (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
        with pytest.raises(InputError, match=cause):
            read(tmp_path / "a.nii.gz")
    (tmp_path / "a.nrrd").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 9000 9000 9000\nencoding: raw\n\n"
    )
    with pytest.raises(InputError, match="limit"):
        read(tmp_path / "a.nrrd")


def test_pickles_missing_files_and_unknown_suffixes_are_rejected(volume, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    (tmp_path / "notes.txt").write_text("no scan")
    for name in ("objects.npy", "notes.txt", "absent.nii", "."):
        with pytest.raises(InputError, match=name):
            read(tmp_path / name)
    assert has_scan_suffix("a.NII.gz")
    assert not has_scan_suffix("results.v2")
    with pytest.raises(InputError, match=r"got \.nifti"):
        write(volume, tmp_path / "a.nifti")


def test_nothing_is_overwritten_by_default(volume, tmp_path):
    (tmp_path / "a.img").write_text("mine")
    with pytest.raises(InputError, match=r"a\.img: already exists"):
        write(volume, tmp_path / "a.hdr")
    assert (tmp_path / "a.img").read_text() == "mine"
    np.testing.assert_array_equal(read(write(volume, tmp_path / "a.hdr", overwrite=True)).data, volume.data)


def test_reading_an_image_loads_no_other_library(tmp_path):
    save_and_read_image(tmp_path / "a.png", np.zeros((2, 2), np.uint8))
    code = "import sys, fastdiff.scans as s; s.read(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.png"], text=True).split()
    assert not {"torch", "pydicom", "nibabel", "SimpleITK"} & set(loaded)


def test_a_compressed_nifti_is_plain_gzip_and_the_same_bytes_under_any_name(tmp_path):
    scan = Scan(np.random.default_rng(0).integers(0, 9, (40, 50, 60), np.int16), np.eye(4))
    for name in ("a.nii.gz", "b.NII.GZ", "c.nii"):
        write(scan, tmp_path / name)
    first, second, plain = (path.read_bytes() for path in sorted(tmp_path.iterdir()))
    assert first == second and first[4:8] == bytes(4) and len(first) < len(plain) / 2
    assert gzip.decompress(first) == plain
