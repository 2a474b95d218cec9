"""Predicting scans that differ from those in training."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import fastdiff
from fastdiff import InputError, Scan
from fastdiff.evaluation.overlap import compute_mean_dice
from fastdiff.inference.input_checks import check_scan, create_fingerprint, measure_scan
from fastdiff.inference.input_order import compute_joint_histograms, find_better_order
from fastdiff.scans import to_stack
from fastdiff.scans.intensity import can_be_hounsfield

RNG = np.random.default_rng(0)
# Air, fat, muscle and bone, in bands along the first axis.
CT = np.repeat([-1000, -100, 50, 900], [16, 8, 12, 4])[:, None, None] + RNG.normal(0, 12, (40, 40, 4))
MR = abs(np.repeat([0, 900, 400, 100], [16, 8, 12, 4])[:, None, None] + RNG.normal(0, 12, (40, 40, 4)))
IMAGE_8_BIT = (MR / 4).astype(np.uint8)
TRAINED = {"ct": CT, "relative": MR, "0:255": IMAGE_8_BIT}


def check_values(rule, values, modality=None):
    fingerprint = create_fingerprint(
        "input", [measure_scan(Scan(TRAINED[rule], modality=modality and "MR"), "axial")]
    )
    check_scan(Scan(values, modality=modality), "axial", rule, fingerprint)


@pytest.mark.parametrize("rule", TRAINED)
def test_a_cleaner_noisier_or_cropped_scan_is_never_rejected(rule):
    values = TRAINED[rule]
    noise = RNG.normal(0, values.std() / 2, values.shape)
    for variant in (values, ndimage.gaussian_filter(values, 1), values + noise, 0 * values):
        for rows in (slice(None), slice(16, None), slice(24, None), slice(26, 34), slice(20)):
            check_values(rule, variant[rows])


@pytest.mark.parametrize(
    ("rule", "values", "modality"),
    [
        ("ct", (CT + 1024) / 4095, None),
        ("ct", CT + 1024, None),
        ("ct", CT[16:] + 1024, None),
        ("ct", (CT - CT.mean()) / CT.std(), None),
        ("ct", ((CT + 160) / 400 * 255).clip(0, 255), None),
        ("ct", MR, None),
        ("relative", CT, None),
        ("relative", (MR - MR.mean()) / MR.std(), None),
        ("relative", MR, "PT"),
        ("0:255", IMAGE_8_BIT / 255, None),
        ("0:255", IMAGE_8_BIT * np.uint16(256), None),
    ],
)
def test_other_units_or_another_modality_are_rejected(rule, values, modality):
    with pytest.raises(InputError, match="--unchecked"):
        check_values(rule, values, modality)


@pytest.mark.parametrize("directory", ["brats", "clinical"])
def test_real_sequences_pass_in_their_order_and_are_rejected_in_another(shared, directory):
    from fastdiff.scans.case import load_case

    names, cases = ("t1", "t2", "flair"), []
    for case in sorted((shared / "data" / directory / "train").iterdir())[:5]:
        scans = load_case({name: case / f"{name}.nii.gz" for name in names}, (), "header").scans
        cases.append([to_stack(scan, "axial")[:, ::3] for scan in scans.values()])
    for count in (2, 3):
        histograms = [compute_joint_histograms(case[:count]) for case in cases]
        for index, case in enumerate(cases):
            stacks, others = case[:count], np.mean(histograms[:index] + histograms[index + 1 :], 0)
            noisy = [s + RNG.normal(0, s.std() / 4, s.shape) for s in stacks]
            for variant in (stacks, noisy, [s[..., 40:120, 50:130] for s in stacks]):
                assert find_better_order(variant, others) is None
            assert find_better_order(stacks[1:] + stacks[:1], others) is not None


def test_real_cts_could_be_in_hounsfield_units_in_any_crop_and_their_mrs_could_not(shared):
    for directory in sorted((shared / "data/sarcoma/train").iterdir()):
        ct, mr = (fastdiff.read(directory / f"{name}.nii.gz").data for name in ("ct", "mr"))
        for row, column in RNG.integers(0, np.array(ct.shape[:2]) - 48, (8, 2)):
            assert can_be_hounsfield(Scan(ct[row : row + 48, column : column + 48]))
        assert not can_be_hounsfield(Scan(ct + 1024)), directory
        with pytest.raises(InputError, match="Hounsfield"):
            check_values("ct", mr)


def test_swapped_inputs_are_rejected_unless_unchecked(tmp_path):
    def create_case(seed):
        lines = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal((48, 48, 3)), (2, 2, 0))
        lines = np.exp(-((lines / 0.02) ** 2))
        return Scan(500 - 300 * lines), Scan(200 + 600 * lines)

    dark, bright = map(list, zip(*map(create_case, range(3)), strict=True))
    model = fastdiff.train(
        "translate", input=[dark, bright], target=dark, out=tmp_path, iterations=1, crop=16
    )
    model.predict(*create_case(9))
    with pytest.raises(InputError, match="wrong order"):
        model.predict(*create_case(9)[::-1])
    model.predict(*create_case(9)[::-1], unchecked=True)


def zoom_scan(scan, factor, order):
    data = ndimage.zoom(scan.data, (factor, factor, 1), order=order, grid_mode=True, mode="nearest")
    return replace(scan, data=data, affine=scan.affine @ np.diag([1 / factor, 1 / factor, 1, 1]))


def test_a_mask_is_found_at_the_trained_pixel_size_and_returned_at_its_own(trained, phantoms):
    model, scan = fastdiff.load(trained("segment"), "cpu"), fastdiff.read(phantoms / "clean/patient1.nii.gz")
    sizes = set()
    model.net.register_forward_pre_hook(lambda _, args: sizes.add(args[0].shape[2:]))
    fine = model.predict(zoom_scan(scan, 3, 1))
    assert sizes == {(40, 33)} and compute_mean_dice(fine.data[1::3, 1::3], model.predict(scan).data) > 0.9
    with pytest.raises(InputError, match="units in its header"):
        model.predict(replace(scan, affine=scan.affine * [1000, 1000, 1000, 1]))


def test_a_fine_coarse_mask_keeps_its_outline_where_nothing_changes(trained, phantoms):
    scan, mask = (
        zoom_scan(fastdiff.read(phantoms / f"{n}/patient1.nii.gz"), 2, 0) for n in ("noisy", "masks")
    )
    mask.data[::7, ::5] = 4
    assert np.array_equal(
        fastdiff.load(trained("refine"), "cpu").predict(scan, coarse=mask, strength=0).data, mask.data
    )


def test_a_refiners_map_is_its_networks_probability(trained, phantoms):
    model, scan = fastdiff.load(trained("refine"), "cpu"), fastdiff.read(phantoms / "noisy/patient1.nii.gz")
    model.net.register_forward_hook(lambda _, __, out: 0 * out + torch.tensor([0, 20.0, 0])[:, None, None])
    mask, probability = model.predict_with_uncertainty(scan, coarse=scan.with_data(0 * scan.data), samples=2)
    assert (mask.data == 1).all() and probability.data.min() > 0.999


@pytest.mark.parametrize("task", ["denoise", "superres"])
def test_padding_comes_back_as_it_was_and_leaves_no_mark_beside_it(trained, phantoms, task):
    model, scan = fastdiff.load(trained(task), "cpu"), fastdiff.read(phantoms / "noisy/patient1.nii.gz")
    results = []
    for value in (-2000, 30_000):
        scan.data[:6] = value
        results.append(model.predict(replace(scan, padding=(value, value))).data)
        assert (results[-1][:6] == value).all()
    assert np.array_equal(results[0][6:], results[1][6:])


def test_uneven_slices_keep_their_positions(trained, phantoms, cli, tmp_path):
    scan = fastdiff.read(phantoms / "noisy/patient1.nii.gz")
    uneven = Scan(scan.data, np.diag([1, 1, 5, 1]), slice_positions=np.array([0, 4, 8, 12, 18, 24, 30]) / 5)
    assert (
        cli("predict", trained("segment"), fastdiff.write(uneven, tmp_path / "in"), "--out", tmp_path / "m")[
            0
        ]
        == 0
    )
    assert cli("predict", trained("denoise"), tmp_path / "in", "--out", tmp_path / "out")[0] == 0
    np.testing.assert_allclose(fastdiff.read(tmp_path / "out/in").slice_positions, uneven.slice_positions)


def test_predict_takes_a_path_a_scan_or_a_list(trained, phantoms):
    model, paths = fastdiff.load(trained("denoise"), "cpu"), sorted((phantoms / "noisy").iterdir())
    expected = model.predict(fastdiff.read(paths[3])).data
    for result in (
        model.predict(str(paths[3])),
        model.predict([paths[3], paths[0]])[0],
        model.predict(phantoms / "noisy")[3],
    ):
        assert np.array_equal(result.data, expected)
    for scans, options in [
        ((expected,), {}),
        ((), {}),
        (paths[:1], {"steps": "2"}),
        (paths[:1], {"task_options": {"stpes": 2}}),
    ]:
        with pytest.raises(InputError):
            model.predict(*scans, **options)
