"""`predict` over what an earlier command left, and in an unkind environment."""

import logging
import os
import shutil
import signal
import tempfile

import pytest

import fastdiff
from fastdiff.inference.predictor import Predictor
from tests.hooks import call_after_iteration
from tests.phantoms import read_contents


@pytest.fixture
def predict(trained, phantoms, cli, tmp_path):
    model = trained("denoise")
    return lambda *options, source=phantoms / "noisy", out="out": cli(
        "predict", model, source, "--out", tmp_path / out, *options
    )


def test_resume_keeps_finished_cases_clears_staging_directories_and_does_the_rest(predict, tmp_path):
    options = "--samples", 2, "--steps", 2
    predict(*options)
    whole, kept = read_contents(tmp_path), (tmp_path / "out/patient0.nii.gz").stat().st_ino
    (tmp_path / "out/patient2.nii.gz").unlink()  # killed after its map was written
    (tmp_path / "out/.fastdiff-x/new").mkdir(parents=True)
    (tmp_path / "out/.fastdiff-x/new/patient2.nii.gz").write_bytes(b"half")
    assert "--resume" in predict(*options)[2]
    status, output, _ = predict(*options, "--resume")
    assert status == 0 and output.count("Wrote") == 1 and "4 finished" in output
    assert read_contents(tmp_path) == whole and (tmp_path / "out/patient0.nii.gz").stat().st_ino == kept


@pytest.mark.parametrize("out", ["out", "one.nii.gz", "one.nhdr"])
def test_no_old_map_stays_beside_a_new_result(predict, phantoms, tmp_path, out):
    where = {"source": phantoms / "noisy/patient0.nii.gz", "out": out}
    assert predict("--samples", 2, "--steps", 1, **where)[0] == 0 and list(tmp_path.rglob("*_std*"))
    assert predict("--overwrite", **where)[0] == 0 and not list(tmp_path.rglob("*_std*"))


def test_a_file_that_an_input_is_made_of_is_never_replaced(predict, phantoms, tmp_path):
    scan = fastdiff.read(phantoms / "noisy/patient0.nii.gz")
    os.link(fastdiff.write(scan, tmp_path / "a.nii"), tmp_path / "link.nii")
    fastdiff.write(scan, tmp_path / "b_std.nii")
    fastdiff.write(fastdiff.Scan(scan.data), tmp_path / "series")
    before = read_contents(tmp_path)
    for source, out in [
        ("a.nii", "link.nii"),
        ("b_std.nii", "b.nii"),
        ("series", "."),
        ("series", "series/00001.dcm"),
    ]:
        status, _, errors = predict("--overwrite", source=tmp_path / source, out=out)
        assert status == 2 and "is an input" in errors and read_contents(tmp_path) == before


def test_an_output_that_cannot_be_written_stops_before_any_computing(predict, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(Predictor, "load_case", None)
    status, _, errors = predict(out="file/out")
    assert status == 2 and errors.count("cannot be written") == 1


def test_a_rank_left_in_the_environment_skips_no_case(predict, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert predict()[1].count("Wrote") == 5


def test_a_name_that_is_not_utf8_is_printed(predict, phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fastdiff"), "propagate", False)  # xdist cannot send such a record
    source = shutil.copy(phantoms / "noisy/patient0.nii.gz", tmp_path / os.fsdecode(b"caf\xe9.nii.gz"))
    status, output, _ = predict(source=source)
    assert status == 0 and "caf\\udce9" in output


def test_resume_keeps_only_what_this_model_made_from_this_input(predict, cli, trained, phantoms, tmp_path):
    inputs = shutil.copytree(phantoms / "noisy", tmp_path / "in")
    assert predict(source=inputs)[0] == 0
    assert "Keeping 5" in predict("--resume", "--batch-size", 2, source=inputs)[1]
    shutil.copytree(phantoms / "clean", tmp_path / "unrelated")
    before = read_contents(tmp_path)
    for status, _, errors in (
        predict("--resume", "--steps", 2, source=inputs),
        predict("--resume", "--precision", "fp32", source=inputs),
        predict("--resume", source=phantoms / "clean"),
        predict("--resume", source=inputs, out="unrelated"),
        cli("predict", trained("translate"), inputs, "--out", tmp_path / "out", "--resume"),
    ):
        assert status == 2 and errors.count("cannot be resumed") == 5
    status, _, errors = predict("--resume", source=inputs, out="in")
    assert status == 2 and errors.count("is an input") == 5 and read_contents(tmp_path) == before


def test_an_interrupted_single_scan_command_leaves_no_file_and_claims_none(
    cli, phantoms, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    files = []

    def list_files_then_interrupt():
        files.extend(tmp_path.iterdir())  # what SIGTERM or SIGKILL would leave
        signal.raise_signal(signal.SIGINT)

    with call_after_iteration(30, list_files_then_interrupt):
        status, output, _ = cli(
            "denoise", phantoms / "noisy/patient0.nii.gz", "--out", tmp_path / "a.nii", "--iterations", 40
        )
    assert status and "Iteration 20" in output and "Saved" not in output
    assert not files and not list(tmp_path.iterdir())
