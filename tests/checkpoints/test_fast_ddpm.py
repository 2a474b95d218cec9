import json
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import fastdiff
from fastdiff import ops
from fastdiff.checkpoints.fast_ddpm import compute_official_levels


def import_case(shared, cli, case, directory, *options):
    description = shared / "parity" / f"{case}.json"
    runpy.run_path(str(shared / "parity/make_checkpoint.py"))["write_checkpoint"](
        description, directory / "c.pth"
    )
    task = json.loads(description.read_text())["task"]
    schedule = "non-uniform" if task == "superres" else "uniform"
    arguments = "--task", task, "--schedule", schedule, "--intensity", "ct", "--out", directory / "model"
    return cli("import", directory / "c.pth", *arguments, *options)


@pytest.mark.parametrize("case", ["small_denoise", "small_superres", "paper_denoise"])
def test_an_imported_checkpoint_matches_the_official_code(shared, cli, tmp_path, case):
    assert import_case(shared, cli, case, tmp_path)[0] == 0
    arrays = {name: torch.from_numpy(array) for name, array in np.load(shared / f"parity/{case}.npz").items()}
    levels = json.loads((shared / f"parity/{case}.json").read_text())["levels"]
    assert fastdiff.load(tmp_path / "model", "cpu").spec.task_config.slice_size == (
        256 if "paper" in case else None
    )
    for backend, tolerance in (("native", 1e-4), ("torch", 2e-6)):
        model, visited = fastdiff.load(tmp_path / "model", "cpu", backend=backend), []
        with torch.no_grad(), ops.using(backend):
            x = torch.cat([arrays["condition"], arrays["noise"]], 1)
            results = {"first_call": model.net(x, torch.full((len(x),), 999.0))}
        model.net.register_forward_pre_hook(lambda _, args, seen=visited: seen.append(int(args[1][0])))
        if (case, backend) != ("paper_denoise", "torch"):  # that loop takes minutes on one thread
            results["sample"] = model.sampler(arrays["condition"], noise=arrays["noise"])
            assert visited[::-1] == levels == model.sampler.schedule.levels
        for name, result in results.items():
            error = float((result - arrays[name]).norm() / arrays[name].norm())
            print(case, backend, name, f"{error:.1e}")
            assert error < tolerance, (backend, name)


def write_checkpoint(path):
    """One resolution with one block, under the official names. Only the EMA weights' head has a bias."""
    convolutions = {"conv_in": (32, 2, 3, 3), "conv_out": (1, 32, 3, 3), "norm_out": (32,)}
    shapes = convolutions | {"temb.dense.0": (128, 32), "temb.dense.1": (128, 128), "mid.attn_1.norm": (32,)}
    shapes |= {f"mid.attn_1.{name}": (32, 32, 1, 1) for name in ("q", "k", "v", "proj_out")}
    blocks = {
        "down.0.block.0": 32,
        "mid.block_1": 32,
        "mid.block_2": 32,
        "up.0.block.0": 64,
        "up.0.block.1": 64,
    }
    for block, inputs in blocks.items():
        parts = {"norm1": (inputs,), "conv1": (32, inputs, 3, 3), "temb_proj": (32, 128), "norm2": (32,)}
        parts |= {"conv2": (32, 32, 3, 3)} | ({"nin_shortcut": (32, 64, 1, 1)} if inputs == 64 else {})
        shapes |= {f"{block}.{part}": shape for part, shape in parts.items()}
    raw = {f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    raw |= {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    torch.save([raw, {}, 1, 1, raw | {"conv_out.bias": torch.tensor([0.25])}], path)
    return path


def test_an_import_takes_the_averaged_weights_and_the_compute_official_levels(cli, tmp_path):
    options = "--schedule", "uniform", "--intensity", "ct", "--out", tmp_path / "model"
    status, _, errors = cli("import", write_checkpoint(tmp_path / "c.pth"), "--task", "superres", *options)
    assert status == 2 and "expected 2 condition" in errors and not (tmp_path / "model").exists()
    assert cli("import", tmp_path / "c.pth", "--task", "denoise", *options)[0] == 0
    model = fastdiff.load(tmp_path / "model", "cpu")
    assert model.spec.levels == (0, *range(99, 1000, 100))
    assert (model.net(torch.randn(1, 2, 8, 8), torch.zeros(1)) == 0.25).all()


def test_pickled_code_is_not_run(cli, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save([Payload()] * 5, tmp_path / "c.pth")
    options = "--task", "denoise", "--schedule", "uniform", "--intensity", "ct", "--out", tmp_path / "model"
    status, _, errors = cli("import", tmp_path / "c.pth", *options)
    assert status == 2 and "c.pth" in errors
    assert [path.name for path in tmp_path.iterdir()] == ["c.pth"]


def test_official_levels_at_other_counts():
    assert compute_official_levels("uniform", 5) == [0, 199, 399, 599, 799, 999]
    assert compute_official_levels("non-uniform", 7) == [0, 350, 699, 799, 899, 999]
    assert compute_official_levels("non-uniform", 2) == [699]
    assert compute_official_levels("non-uniform", 3) == [0, 699]
    assert set(compute_official_levels("non-uniform", 83)) & {233, 234, 466, 467} == {
        234,
        467,
    }  # rounding in float64
    assert compute_official_levels("non-uniform", 1000)[400:] == list(range(699, 1000))
    with pytest.raises(fastdiff.InputError, match="no level"):
        compute_official_levels("non-uniform", 1)


@pytest.mark.parametrize("size", [(40, 32), (12, 14)])
def test_an_imported_model_sees_slices_as_the_official_loaders_resize_them(cli, tmp_path, size):
    options = "--task", "denoise", "--schedule", "uniform", "--intensity", "-1:1", "--out", tmp_path / "model"
    assert cli("import", write_checkpoint(tmp_path / "c.pth"), *options, "--slice-size", "16")[0] == 0
    model, seen = fastdiff.load(tmp_path / "model", "cpu"), []
    model.net.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, 0].numpy()))
    image = np.random.default_rng(0).uniform(-1, 1, size).astype(np.float32)
    np.save(tmp_path / "slice.npy", image)
    scan = fastdiff.read(tmp_path / "slice.npy")
    assert model.predict(scan).data.shape == scan.data.shape
    expected = np.asarray(Image.fromarray(image).resize((16, 16))).clip(-1, 1)
    np.testing.assert_allclose(seen[0], expected, atol=1e-5)
