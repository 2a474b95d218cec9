import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fastdiff
from tests.phantoms import read_contents


def test_a_saved_model_is_the_same_model(trained, tmp_path):
    model = fastdiff.load(trained("translate"), "cpu")
    model.save(tmp_path / "copy")
    copy = fastdiff.load(tmp_path / "copy", "cpu")
    assert copy.spec == model.spec
    torch.testing.assert_close(copy.net.state_dict(), model.net.state_dict(), rtol=0, atol=0)


def test_a_run_holds_no_case_name_or_path(trained, phantoms):
    for path, content in read_contents(trained("refine")).items():
        assert b"patient" not in content and phantoms.name.encode() not in content, path


def test_a_truncated_or_newer_model_is_rejected(trained, tmp_path):
    directory = shutil.copytree(trained("denoise"), tmp_path / "model")
    weights = directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(fastdiff.InputError, match=r"model\.safetensors.*truncated"):
        fastdiff.load(directory)
    (directory / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(fastdiff.InputError, match=r"format 99.*upgrade"):
        fastdiff.load(directory)


def test_a_hub_id_is_fetched_but_a_mistyped_path_is_not(trained, monkeypatch, tmp_path):
    requested = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: requested.append(name) or trained("denoise")
    )
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    assert fastdiff.load("lab/denoiser", "cpu").spec.task == "denoise"
    with pytest.raises(fastdiff.InputError, match="no such model"):
        fastdiff.load("runs/typo")
    assert requested == ["lab/denoiser"]


def test_a_loaded_model_outlives_its_file(trained, tmp_path):
    directory = shutil.copytree(trained("denoise"), tmp_path / "model")
    model, weights = fastdiff.load(directory, "cpu"), directory / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    torch.testing.assert_close(
        model.net.state_dict(), fastdiff.load(trained("denoise"), "cpu").net.state_dict()
    )


def test_damaged_weights_are_never_loaded(trained, tmp_path):
    directory = shutil.copytree(trained("segment"), tmp_path / "model")
    whole, rng = (directory / "model.safetensors").read_bytes(), np.random.default_rng(0)
    for index in rng.integers(20_000, len(whole), 10):
        (directory / "model.safetensors").write_bytes(
            whole[:index] + bytes([whole[index] ^ 4]) + whole[index + 1 :]
        )
        with pytest.raises(fastdiff.InputError, match="damaged"):
            fastdiff.load(directory, "cpu")


EDITS = [
    {"steps": "1"},
    {"steps": 99},
    {"target_window": [1]},
    {"axis": "up"},
    {"task": "paint"},
    {"inputs": []},
]
EDITS += [{"labels": [1]}, {"colour": True}, {"format": "2"}, {"target": None}, {"network": "resnet"}]


@pytest.mark.parametrize("version", [2, 3, 4])
def test_an_edited_model_is_rejected(tmp_path, version):
    directory = shutil.copytree(
        Path(__file__).parents[1] / f"stored/format{version}/translate", tmp_path / "model"
    )
    fields = json.loads((directory / "model.json").read_text())
    edits = [*EDITS, {"network": fields["network"] | {"groups": 7}}]
    if version > 2:  # only a checksum can tell these
        edits += [{"network": fields["network"] | {"groups": 1}}, {"target_window": [0, 1]}]
    text = json.dumps(fields)
    texts = [text.replace('"std": ', '"std": -'), text.replace("relative", "hot")]
    for edited in [*texts, *(json.dumps(fields | edit) for edit in edits)]:
        (directory / "model.json").write_text(edited)
        with pytest.raises(fastdiff.InputError):
            fastdiff.load(directory, "cpu")


def test_a_failure_of_the_hubs_http_client_is_an_input_error(monkeypatch, tmp_path):
    class ProxyError(Exception):
        pass

    def download_snapshot(*_, **__):
        raise ProxyError("403 Forbidden")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fastdiff.InputError, match="Hub failed: ProxyError: 403 Forbidden"):
        fastdiff.load("lab/denoiser")
