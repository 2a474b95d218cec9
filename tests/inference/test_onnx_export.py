from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import fastdiff
from fastdiff.inference.onnx_export import export_onnx


@pytest.mark.parametrize(
    ("task", "steps", "channels"),
    [
        ("superres", 10, (4, 1)),
        ("translate", 3, (3, 1)),
        ("refine", 2, (7, 4)),
        ("segment", 1, (5,)),
    ],
)
def test_onnx_runtime_matches_at_other_batches_and_sizes(trained, cli, tmp_path, task, steps, channels):
    assert cli("export", trained(task), "--out", tmp_path / "m.onnx", "--steps", steps)[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    written = (tmp_path / "m.onnx").read_bytes()
    assert len(written) < 3 * (trained(task) / "model.safetensors").stat().st_size  # one copy of the weights
    assert str(Path(fastdiff.__file__).parent).encode() not in written
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    sampler = fastdiff.load(trained(task), "cpu", precision="fp32").sampler_with(steps)
    for batch, *size in [(1, 32, 32), (3, 21, 50)]:
        inputs = {
            name: torch.rand(batch, count, *size)
            for name, count in zip(("condition", "noise"), channels, strict=False)
        }
        (result,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        np.testing.assert_allclose(result, sampler(**inputs), atol=1e-4, rtol=0)


def test_a_refiner_that_only_cleans_up_exports(trained, tmp_path):
    model = fastdiff.load(trained("refine"), "cpu")
    export_onnx(fastdiff.Model(model.spec.with_calibration(strength=0.0), model.net), tmp_path / "model.onnx")
    condition = np.zeros((1, model.spec.layout.image_channels + 2, 9, 11), np.float32)
    condition[:, -1, 2:5] = 1
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"condition": condition})
    np.testing.assert_array_equal(scores[:, 1:], condition[:, -2:])
