"""How training and prediction pair and align their scans."""

import shutil

import fastdiff
from tests.scans.synthetic import make_pair

QUICK = {"iterations": 1, "batch_size": 1, "crop": 16, "device": "cpu"}


def test_nnunet_directories_train_and_predict_with_each_channel_as_an_input(phantoms, tmp_path, cli):
    (images := tmp_path / "imagesTr").mkdir()
    for index, name in enumerate(("noisy", "contrast")):
        for path in (phantoms / name).iterdir():
            shutil.copy(path, images / path.name.replace(".nii", f"_{index:04}.nii"))
    model = fastdiff.train("segment", input=images, target=phantoms / "masks", out=tmp_path / "run", **QUICK)
    assert len(model.spec.layout.inputs) == 2
    assert cli("predict", tmp_path / "run", images, "--out", tmp_path / "out")[0] == 0
    assert len(fastdiff.evaluate(tmp_path / "out", phantoms / "masks", masks=True)["cases"]) == 5


def test_a_translation_target_is_deformed_once_and_reported_in_one_line(tmp_path, capsys, monkeypatch):
    source, target = make_pair(bend_mm=3)
    options = {"input": [[source] * 4], "target": [target] * 4, "out": tmp_path, "resume": True} | QUICK
    fastdiff.train("translate", **options)
    monkeypatch.delattr("fastdiff.scans.registration._Registration")
    fastdiff.train("translate", **options)
    lines = [line for line in capsys.readouterr().out.splitlines() if "deformed" in line]
    assert len(lines) == 2 and lines[0] == lines[1] and lines[0].startswith("4 cases: resampled target")
