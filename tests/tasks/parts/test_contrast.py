import numpy as np
import pytest

import fastdiff
from fastdiff.inference.input_checks import check_contrast
from fastdiff.scans import to_stack
from fastdiff.tasks.parts.contrast import compute_matched_window, fit_reference, measure_contrast


def create_volume(seed, fat_fraction):
    """Stripes of muscle at 300 and fat at 900, in air."""
    rng, volume = np.random.default_rng(seed), np.zeros((3, 1, 80, 80), np.float32)
    tissue = np.where(np.arange(60) % 10 < 10 * fat_fraction, 900, 300)
    volume[..., 10:70, 10:70] = tissue * np.exp(rng.normal(0, 0.06, (3, 1, 60, 60)))
    return volume


def test_window_follows_the_tissues_and_not_their_proportions_or_outliers():
    gains = 1, 7, 0.02
    contrasts = [measure_contrast(gain * create_volume(i, 0.2 + 0.2 * i)) for i, gain in enumerate(gains)]
    reference = fit_reference(contrasts, [1000 * gain for gain in gains])
    for seed, gain in enumerate(np.random.default_rng(0).lognormal(0, 3, 7), 1):
        volume = gain * create_volume(seed, seed / 10)
        volume[..., 20:32, 20:32] *= 5
        assert compute_matched_window(measure_contrast(volume), reference)[1] == pytest.approx(
            1000 * gain, rel=0.03
        )


def test_blank_volume_has_no_contrast():
    assert measure_contrast(np.zeros((2, 1, 30, 30))) is None
    assert measure_contrast(-create_volume(0, 0.5)) is None


def test_translation_ignores_the_gain_and_the_brightest_voxels(trained, phantoms):
    model, scan = (
        fastdiff.load(trained("translate"), precision="fp32"),
        fastdiff.read(phantoms / "clean/patient1.nii.gz"),
    )
    changed = 3 * scan.data
    changed[..., 0][:8, :8] *= 5
    actual, expected = (model.predict(x).data[..., 2:] for x in (scan.with_data(changed), scan))
    assert abs(actual - expected).mean() < 0.03 * expected.std()


@pytest.mark.parametrize(("cut_count", "expected"), [(0, False), (1, True), (6, False)])
def test_zeros_are_gaps_only_if_few_targets_have_them(tmp_path, cut_count, expected):
    inputs = [create_volume(seed, 0.3)[:, 0].T for seed in range(6)]
    targets = [np.where(np.arange(80)[:, None] < 40 * (i < cut_count), 0, x) for i, x in enumerate(inputs)]
    inputs, targets = ([*map(fastdiff.Scan, volumes)] for volumes in (inputs, targets))
    model = fastdiff.train("translate", input=inputs, target=targets, out=tmp_path, iterations=1, crop=16)
    assert model.spec.task_config.has_target_gaps == expected


def test_real_scans_of_another_sequence_are_rejected_and_of_another_protocol_noted(shared):
    def read_volumes(study, name):
        paths = sorted((shared / "data" / study / "train").glob(f"*/{name}.nii.gz"))[:5]
        return [to_stack(fastdiff.read(path), "axial")[0, 4:12:2] for path in paths]

    def fit_volumes(volumes):
        return fit_reference([*map(measure_contrast, volumes)], [1.0] * len(volumes))

    for study in ("brats", "clinical"):
        t1, t2 = read_volumes(study, "t1"), read_volumes(study, "t2")
        for same, other in ((t1, t2), (t2, t1)):
            reference = fit_volumes(same[:-1])
            assert check_contrast("scan", same[-1], reference) is None
            noisy = same[-1] + np.random.default_rng(0).normal(0, same[-1].std(), same[-1].shape)
            for variant in (noisy, same[-1][..., 60:130, 60:130]):
                check_contrast("scan", variant, reference)
            with pytest.raises(fastdiff.InputError, match="T1 and T2 are swapped"):
                check_contrast("scan", other[-1], reference)
    assert "another protocol" in check_contrast("scan", read_volumes("brats", "t1")[0], fit_volumes(t1))
