"""Training on scans as they come: other grids, missing voxels, incomplete cases, mixed sizes and units."""

import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

import fastdiff
from fastdiff import InputError, Scan
from fastdiff.training.data.batches import BatchSource
from fastdiff.training.validation import Validation
from tests.phantoms import get_datasets, read_contents

QUICK = {"iterations": 2, "batch_size": 2, "crop": 16, "device": "cpu"}


def read_scans(directory):
    return [fastdiff.read(path) for path in sorted(directory.iterdir())]


def crop_rows(scan, rows):
    return replace(scan, data=scan.data[:rows])


@pytest.mark.parametrize("task", ["denoise", "translate", "segment", "refine"])
def test_a_target_outside_the_region_changes_no_weight(phantoms, tmp_path, task):
    sets = get_datasets(task, phantoms)
    targets = read_scans(sets["target"])
    inside = np.broadcast_to(np.arange(33)[:, None, None] < 20, targets[0].shape)
    spoiled = [scan.with_data(np.where(inside, scan.data, scan.data[::-1, ::-1])) for scan in targets]
    options = QUICK | {"region": [scan.with_data(inside) for scan in targets], "intensity": "0:1000"}
    first, second = (
        fastdiff.train(task, input=sets["input"], target=own, out=tmp_path / name, **options).net.state_dict()
        for name, own in {"a": targets, "b": spoiled}.items()
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_inputs_on_other_grids_train_and_predict_on_the_first_ones(phantoms, tmp_path, capsys, cli):
    for scan in read_scans(phantoms / "clean"):
        fastdiff.write(crop_rows(scan, 25), tmp_path / "part" / scan.path.name)
    inputs = [phantoms / "noisy", tmp_path / "part"]
    fastdiff.train("translate", input=inputs, target=phantoms / "contrast", out=tmp_path / "run", **QUICK)
    assert "5 cases: resampled input 2" in capsys.readouterr().out
    status, output, _ = cli("predict", tmp_path / "run", *inputs, "--out", tmp_path / "out")
    assert status == 0 and "resampled input 2" in output and "24.2% of the voxels" in output
    result = fastdiff.read(tmp_path / "out/patient0.nii.gz").data
    assert result.shape == (33, 40, 7) and result[:25].all() and not result[25:].any()


def test_unpaired_cases_are_skipped_only_on_request_and_listed(phantoms, tmp_path, capsys):
    target = shutil.copytree(phantoms / "clean", tmp_path / "clean")
    (target / "patient4.nii.gz").unlink()
    sets = {"input": phantoms / "noisy", "target": target, "out": tmp_path / "run"}
    with pytest.raises(InputError, match=r"patient4.*--skip-unpaired"):
        fastdiff.train("denoise", **sets, **QUICK)
    fastdiff.train("denoise", **sets, **QUICK, skip_unpaired=True)
    assert "Skipped" in (line := capsys.readouterr().out.splitlines()[0]) and "patient4" in line


def test_validate_picks_the_cases_and_no_file_keeps_their_names(phantoms, tmp_path, capsys):
    options = get_datasets("denoise", phantoms) | QUICK | {"out": tmp_path, "resume": True}
    with pytest.raises(InputError, match="got 'nobody'"):
        fastdiff.train("denoise", **options, validate="patient0,nobody")
    fastdiff.train("denoise", **options, validate="patient4, patient0")
    fastdiff.train("denoise", **options)
    assert capsys.readouterr().out.count("Validating on 2 of 5 cases: patient0, patient4.") == 2
    assert not any(b"patient" in content for content in read_contents(tmp_path).values())
    with pytest.raises(InputError, match="cannot resume"):
        fastdiff.train("denoise", **options, validate=["patient1"])


def test_the_images_of_a_patient_are_held_out_together(tmp_path, capsys):
    rng = np.random.default_rng(0)
    for patient, number, kind in np.ndindex(6, 3, 2):
        (tmp_path / f"p{patient}").mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (16, 16), np.uint8)).save(
            tmp_path / f"p{patient}/{number}_{kind}.png"
        )
    sets = {"input": tmp_path / "*/*_0.png", "target": tmp_path / "*/*_1.png"}
    fastdiff.train("denoise", **sets, out=tmp_path / "run", **QUICK)
    assert "Validating on 6 of 18 cases: the directory p1, the directory p4." in capsys.readouterr().out


def test_one_small_scan_shrinks_no_crop(phantoms, tmp_path, monkeypatch):
    seen, assemble = [], BatchSource.assemble_batch
    monkeypatch.setattr(BatchSource, "assemble_batch", lambda *a: seen.append(assemble(*a)) or seen[-1])
    noisy, clean = (
        [crop_rows(s, 5 if i == 1 else 33) for i, s in enumerate(read_scans(phantoms / name))]
        for name in ("noisy", "clean")
    )
    fastdiff.train("denoise", input=noisy, target=clean, out=tmp_path, **QUICK | {"batch_size": 16})
    valid_mask = torch.cat([batch.loss_weight for batch in seen]) > 0  # its values are weights
    assert valid_mask.shape[2:] == (16, 16) and set(valid_mask.sum((1, 2, 3)).tolist()) == {5 * 16, 16 * 16}


def test_cases_of_another_pixel_size_are_learnt_at_the_usual_one(phantoms, tmp_path, monkeypatch):
    sizes, start = set(), Validation.__init__

    def record_sizes(self, dataset, *rest):
        sizes.update((volume.height, volume.width) for volume in dataset.training + dataset.validation)
        start(self, dataset, *rest)

    monkeypatch.setattr(Validation, "__init__", record_sizes)
    images, masks = read_scans(phantoms / "noisy"), read_scans(phantoms / "masks")
    for own in (images, masks):
        finer = np.kron(own[0].data, np.ones((2, 2, 1), np.uint8))
        own[0] = replace(own[0], data=finer, affine=own[0].affine @ np.diag([0.5, 0.5, 1, 1]))
    model = fastdiff.train("segment", input=images, target=masks, out=tmp_path, **QUICK)
    assert sizes == {(40, 33)} and model.spec.task_config.pixel_size == pytest.approx(
        (0.907, 0.906), abs=1e-3
    )


def create_ct(seed, air=True):
    values = np.random.default_rng(seed).normal(20, 60, (24, 24, 4))
    values[: 8 * air] -= 1020
    return Scan(values, np.diag([1, 1, 3, 1]))


def test_cts_without_air_stay_in_hounsfield_units_and_one_in_other_units_is_named(tmp_path):
    scans = [create_ct(0), create_ct(1, air=False), create_ct(2, air=False)]
    model = fastdiff.train("denoise", input=scans, target=scans, out=tmp_path / "run", **QUICK)
    assert [channel.intensity for channel in model.spec.layout.channels] == ["ct", "ct"]
    scans = [
        create_ct(0),
        create_ct(1),
        replace(create_ct(2), data=create_ct(2).data + 1024, path=tmp_path / "shifted.nii"),
    ]
    with pytest.raises(InputError, match=r"shifted\.nii: expected Hounsfield"):
        fastdiff.train("denoise", input=scans, target=scans, out=tmp_path / "other", **QUICK)


def test_each_set_takes_its_own_rule_and_a_synthetic_ct_is_filed_as_one(tmp_path, capsys, cli):
    cts = [create_ct(seed) for seed in range(3)]
    mrs = [replace(scan, data=abs(scan.data + 1000), modality="MR") for scan in cts]
    options = {"input": mrs, "target": cts, "out": tmp_path / "run", **QUICK}
    with pytest.raises(InputError, match="one for each of the 2"):
        fastdiff.train("translate", intensity="ct,ct,ct", **options)
    fastdiff.train("translate", intensity="0:2000,ct", **options)
    assert "intensity 0:2000, ct" in capsys.readouterr().out
    description = cli("info", tmp_path / "run")[1]
    assert "MR; 1×1×3 mm; values" in description and "CT; 1×1×3 mm; values" in description
    assert (
        cli("predict", tmp_path / "run", fastdiff.write(mrs[0], tmp_path / "mr"), "--out", tmp_path / "out")[
            0
        ]
        == 0
    )
    header = pydicom.dcmread(next((tmp_path / "out/mr").iterdir()))
    assert (header.Modality, header.SOPClassUID) == ("CT", pydicom.uid.CTImageStorage)


def test_validation_gives_the_dice_that_evaluate_gives(tmp_path, capsys):
    masks = [Scan(np.pad(np.full((8, 8), label), 8)) for label in (1, 2, 3, 4, 1, 4)]
    images = [mask.with_data(mask.data * 50.0 + 20) for mask in masks]
    options = QUICK | {"iterations": 30, "validate": "4,5", "intensity": "0:255"}
    model = fastdiff.train("segment", input=images, target=masks, out=tmp_path, **options)
    dice = fastdiff.evaluate(model.predict(images[4:]), masks[4:], masks=True)["mean"]["dice"]
    assert f"validation Dice {dice:.3f}" in capsys.readouterr().out.splitlines()[-1]


def test_validation_gives_the_psnr_that_evaluate_gives_beyond_the_window_too(phantoms, tmp_path, capsys):
    noisy, clean = read_scans(phantoms / "noisy"), read_scans(phantoms / "noisy")
    clean[0].data[5, 5], clean[0].data[9:12, 9:12] = 20_000, -3000
    fastdiff.train("denoise", input=noisy, target=clean, out=tmp_path, validate="patient0", **QUICK)
    printed = float(capsys.readouterr().out.split("(input ")[-1].split()[0])
    assert printed == pytest.approx(
        fastdiff.evaluate(noisy[0], clean[0], intensity="shared")["mean"]["psnr"], abs=0.2
    )
    assert printed < 10


def test_validation_runs_on_the_chosen_back_end(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr("fastdiff.ops.backends.native.norm_conv", None)
    monkeypatch.setenv("WORLD_SIZE", "4")  # left about by a job script
    model = fastdiff.train(
        "denoise", **get_datasets("denoise", phantoms), out=tmp_path, backend="torch", **QUICK
    )
    assert model.backend == "torch"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"input": np.zeros((4, 4))}, "fastdiff.Scan"),
        ({"input": 3}, "path or a Scan"),
        ({"target": []}, "empty list"),
        ({"target": None}, "target"),
        ({"out": None}, "out"),
        ({"init": 3}, "model"),
        ({"iterations": "5"}, "iterations"),
        ({"iterations": 2.5}, "iterations"),
        ({"task_options": {"epochs": 5}}, "epochs"),
        ({"task_options": "x"}, "task_options"),
        ({"learning_rate": 1e40}, "learning_rate"),
        ({"align": "affine"}, "align"),
        ({"axis": object()}, "axis"),
    ],
)
def test_a_bad_argument_in_python_is_an_input_error(phantoms, tmp_path, arguments, cause):
    with pytest.raises(InputError, match=cause):
        fastdiff.train(
            "translate", **get_datasets("translate", phantoms) | QUICK | {"out": tmp_path} | arguments
        )


@pytest.mark.parametrize("air", [-3.0, 0.0])
def test_validation_falls_on_anatomy_whatever_is_in_the_air(tmp_path, capsys, air):
    rng, body = np.random.default_rng(0), np.pad(np.ones((20, 20, 10)), ((6, 6), (6, 6), (2, 20)))
    scans = [Scan(body * rng.normal(300, 30, body.shape)) for _ in range(2)]
    for scan in scans:
        scan.data[1, 1, 5] = scan.data[2, 2, -1] = air
    fastdiff.train("translate", input=scans[0], target=scans[1], out=tmp_path, **QUICK)
    assert float(capsys.readouterr().out.split("(input ")[-1].split()[0]) < 25


def test_a_region_that_misses_every_target_slice_is_an_input_error(phantoms, tmp_path):
    scans = read_scans(phantoms / "clean")
    regions = [scan.with_data(np.broadcast_to(np.arange(7) == 0, scan.shape)) for scan in scans]
    with pytest.raises(InputError, match="region: expected valid voxels"):
        fastdiff.train("superres", target=scans, region=regions, out=tmp_path, **QUICK)
