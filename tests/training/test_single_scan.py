"""The commands that train and then predict."""

import numpy as np
import pytest
from scipy import ndimage

import fastdiff
from fastdiff import Scan
from tests.phantoms import read_contents


def blobs(shape, seed=0, sigma=4):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), sigma)
    return 100 * (1 + np.tanh(5 * field / field.std()))


def test_a_folder_is_train_then_predict_and_can_be_resumed(cli, phantoms, tmp_path):
    noisy, budget = phantoms / "noisy", ("--iterations", 3)
    assert cli("train", "denoise", "--input", noisy, "--out", tmp_path / "run", *budget)[0] == 0
    assert cli("predict", tmp_path / "run", noisy, "--out", tmp_path / "two")[0] == 0
    command = "denoise", noisy, "--out", tmp_path / "one", "--keep", tmp_path / "kept", *budget
    assert cli(*command)[0] == 0
    (tmp_path / "one/patient2.nii.gz").unlink()
    status, output, _ = cli(*command, "--resume")
    assert status == 0 and output.count("Wrote") == output.count("Keeping 4") == 1
    for path in (tmp_path / "two").glob("*.gz"):
        np.testing.assert_array_equal(
            fastdiff.read(path).data, fastdiff.read(tmp_path / "one" / path.name).data
        )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["denoise", "a.nii", "--out", "b.nii"], "already exists"),
        (["denoise", "a.nii", "--out", "a.nii", "--overwrite"], "is an input"),
        (["denoise", "a.nii", "--out", "c.nii", "--axis", "up"], "axis"),
        (["train", "denoise", "--input", "a.nii", "--out", "run", "--thickness", 2], "only superres"),
        (["train", "translate", "--input", "a.nii", "--out", "run"], "target"),
    ],
)
def test_mistakes_are_found_before_training(cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    fastdiff.write(Scan(blobs((20, 20, 6))), "a.nii")
    fastdiff.write(Scan(blobs((20, 20, 20))), "b.nii")
    before = read_contents(tmp_path)
    status, output, errors = cli(*arguments)
    assert status == 2 and cause in errors and "Training" not in output and read_contents(tmp_path) == before
