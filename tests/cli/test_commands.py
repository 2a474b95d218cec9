import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fastdiff
from fastdiff import scans
from tests.phantoms import AFFINE, get_datasets, read_contents

HELD_OUT = "patient1.nii.gz"


@pytest.mark.parametrize(
    ("task", "start", "metric", "gain"),
    [("denoise", "noisy", "psnr", 4), ("translate", "clean", "psnr", 15), ("refine", "coarse", "dice", 0.05)],
)
def test_a_trained_model_beats_its_input(trained, phantoms, cli, tmp_path, task, start, metric, gain):
    sets, masks = get_datasets(task, phantoms), task == "refine"
    coarse = ["--coarse", phantoms / "coarse" / HELD_OUT] * masks
    assert cli("predict", trained(task), sets["input"][0] / HELD_OUT, *coarse, "--out", tmp_path)[0] == 0
    options = "--baseline", phantoms / start / HELD_OUT, "--json", *["--masks"] * masks
    scores = json.loads(cli("evaluate", tmp_path, sets["target"] / HELD_OUT, *options)[1])["mean"]
    assert scores[metric] > scores["baseline"][metric] + gain
    np.testing.assert_allclose(fastdiff.read(tmp_path / HELD_OUT).affine, AFFINE, atol=1e-6)


def test_masks_keep_their_labels_and_samples_add_a_probability_map(trained, phantoms, cli, tmp_path):
    assert cli("predict", trained("segment"), phantoms / "noisy", "--out", tmp_path, "--samples", 2)[0] == 0
    mask = fastdiff.read(tmp_path / HELD_OUT).data
    probability = fastdiff.read(tmp_path / "uncertainty/patient1_probability.nii.gz").data
    assert mask.dtype.kind in "iu" and np.unique(mask).tolist() == [0, 1, 4]
    assert probability[mask > 0].min() >= 0.5 > probability[mask == 0].mean()
    status, table, _ = cli("evaluate", tmp_path, phantoms / "masks", "--masks")
    assert status == 0 and "label 4" in table


def test_colour_jpegs_give_png_masks_of_their_own_size(cli, tmp_path):
    rng = np.random.default_rng(0)
    for directory in ("images", "masks"):
        (tmp_path / directory).mkdir()
    for name, size in {"a": (31, 45), "b[1]": (50, 37)}.items():
        pixels = rng.integers(0, 255, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{name}.JPG")
        Image.fromarray((pixels[..., 1] > 128).astype(np.uint8) * 255).save(tmp_path / f"masks/{name}.png")
    images, masks, run = tmp_path / "images", tmp_path / "masks", tmp_path / "run"
    assert (
        cli("train", "refine", "--input", images, "--target", masks, "--out", run, "--iterations", 2)[0] == 0
    )
    assert cli("predict", run, images, "--coarse", masks, "--out", tmp_path / "out")[0] == 0
    result = np.asarray(Image.open(tmp_path / "out/b[1].png"))
    assert result.shape == (50, 37) and np.unique(result).tolist() == [0, 255]


@pytest.mark.parametrize(
    ("task", "arguments", "cause"),
    [
        ("denoise", ["absent.nii.gz"], "absent.nii.gz: no such file"),
        ("denoise", ["noisy", "clean"], "trained on 1, got 2"),
        ("denoise", ["noisy", "--steps", 11], "expected 1 to 10"),
        ("denoise", ["noisy", "--samples", 0], "samples"),
        ("denoise", ["noisy", "--strength", 1], "only a refine model"),
        ("denoise", ["noisy", "--backend", "magic"], "backend"),
        ("denoise", ["noisy", "--device", "magic"], "device"),
        ("refine", ["noisy"], "needs the masks"),
        ("refine", ["noisy", "--coarse", "coarse", "--strength", 2], "0 to 1"),
        ("refine", ["noisy", "--coarse", "clean"], "clean/patient0.nii.gz"),
    ],
)
def test_an_error_in_predict_names_its_cause_and_writes_nothing(
    trained, phantoms, cli, tmp_path, monkeypatch, task, arguments, cause
):
    model = trained(task)
    monkeypatch.chdir(phantoms)
    status, _, errors = cli("predict", model, *arguments, "--out", tmp_path / "out")
    assert status == 2 and cause in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("value", "shift", "cause"), [(3, 0, "labels [0, 1, 4], got [3]"), (1, 5, "bad.nii.gz")]
)
def test_an_unknown_label_or_a_displaced_mask_is_rejected(
    trained, phantoms, cli, tmp_path, value, shift, cause
):
    mask = fastdiff.read(phantoms / "masks" / HELD_OUT)
    mask.data[0, 0, 0] = value
    mask.affine[0, 3] += shift
    options = (
        "--coarse",
        scans.write(mask, tmp_path / "bad.nii.gz"),
        "--align",
        "exact",
        "--out",
        tmp_path / "out",
    )
    status, _, errors = cli("predict", trained("refine"), phantoms / "noisy" / HELD_OUT, *options)
    assert status == 2 and cause in errors


def test_one_bad_file_is_reported_and_the_rest_are_done(trained, phantoms, cli, tmp_path):
    inputs = shutil.copytree(phantoms / "noisy", tmp_path / "in")
    (inputs / HELD_OUT).write_bytes((inputs / HELD_OUT).read_bytes()[:900])
    status, _, errors = cli("predict", trained("denoise"), inputs, "--out", tmp_path / "out")
    assert status == 2 and HELD_OUT in errors
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        f"patient{i}.nii.gz" for i in "0234"
    ]


def test_results_are_replaced_only_on_request_and_inputs_never(trained, phantoms, cli, tmp_path):
    old = shutil.copytree(phantoms / "noisy", tmp_path / "old")
    before, model = read_contents(old), trained("denoise")
    assert cli("predict", model, phantoms / "noisy", "--out", old)[0] == 2
    assert cli("predict", model, old, "--out", old, "--overwrite")[0] == 2
    assert read_contents(old) == before
    assert cli("predict", model, phantoms / "noisy", "--out", old, "--overwrite")[0] == 0
    assert all(path.read_bytes() != content for path, content in before.items())


def test_ranks_share_the_cases(trained, phantoms, cli, tmp_path, monkeypatch):
    model = trained("denoise")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    for rank, total in enumerate([3, 5]):
        monkeypatch.setenv("RANK", str(rank))
        assert cli("predict", model, phantoms / "noisy", "--out", tmp_path)[0] == 0
        assert len(list(tmp_path.iterdir())) == total


def test_info_describes_a_model_a_scan_and_the_installation(trained, phantoms, cli):
    assert "0, 1, 4" in cli("info", trained("segment"))[1]
    assert "33×40×7" in cli("info", phantoms / "clean" / HELD_OUT)[1]
    assert "CPU engine" in cli("info")[1]


def test_the_demo_draws_its_pictures_and_says_that_the_noise_is_simulated(cli, tmp_path):
    status, output, _ = cli("demo", "--out", tmp_path / "demo", "--minutes", 0.01)
    assert status == 0 and "simulated" in output and "no ground truth" in output
    assert all(Image.open(tmp_path / "demo" / name).width > 500 for name in ("phantom.png", "demo.png"))


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import fastdiff.cli", {"torch", "numpy"}),
        ("from fastdiff import Sampler, Schedule, ops", {"nibabel", "scipy", "typer", "safetensors"}),
    ],
)
def test_imports_are_lazy(statement, absent):
    script = f"{statement}; import sys; print(*sys.modules)"
    assert not absent & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.parametrize("task", ["denoise", "segment"])
@pytest.mark.parametrize("source", ["series", "picture.png"])
def test_uncertainty_maps_keep_their_values_and_are_not_taken_for_cases(
    trained, phantoms, cli, tmp_path, task, source
):
    scan = fastdiff.read(phantoms / "noisy" / HELD_OUT)
    values = scan.data.clip(0).astype(np.uint16)
    scan = (
        scans.Scan(values[..., 0]) if source.endswith(".png") else scans.Scan(values, np.diag([1, 1, 2, 1]))
    )
    path, out = scans.write(scan, tmp_path / source), tmp_path / "out"
    assert cli("predict", trained(task), path, "--out", out, "--samples", 2)[0] == 0
    assert len(scans.find(out)) == 1
    (written,) = scans.find(out / "uncertainty").values()
    expected = fastdiff.load(trained(task), "cpu").predict_with_uncertainty(fastdiff.read(path), samples=2)[1]
    np.testing.assert_allclose(fastdiff.read(written).data, expected.data, atol=0.01)


@pytest.mark.parametrize(("source", "out"), [("in.hdr", "in.img"), ("in.nii", "~/in.nii")])
def test_an_input_under_another_name_is_not_overwritten(
    trained, phantoms, cli, tmp_path, monkeypatch, source, out
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    scans.write(fastdiff.read(phantoms / "noisy" / HELD_OUT), source)
    before = read_contents(tmp_path)
    status, _, errors = cli("predict", trained("denoise"), source, "--out", out, "--overwrite")
    assert status == 2 and "is an input" in errors and read_contents(tmp_path) == before
