import itertools
import json

import nibabel
import numpy as np
import pytest
import torch

import fastdiff
from fastdiff import scans
from fastdiff.inference.runner import generate_slice_noise
from fastdiff.tasks.parts import slicewise
from tests.phantoms import AFFINE


@pytest.fixture
def denoiser(trained):
    return fastdiff.load(trained("denoise"), "cpu")


@pytest.fixture
def noisy(phantoms):
    return fastdiff.read(phantoms / "noisy/patient2.nii.gz")


def test_all_48_storage_orders_give_the_same_result_in_world_space(denoiser, noisy):
    expected, image = denoiser.predict(noisy, steps=2), nibabel.Nifti1Image(noisy.data, noisy.affine)
    for axes, flips in itertools.product(
        itertools.permutations(range(3)), itertools.product([1, -1], repeat=3)
    ):
        reoriented = image.as_reoriented(np.column_stack([axes, flips]))
        result = denoiser.predict(scans.Scan(reoriented.get_fdata(), reoriented.affine), steps=2)
        np.testing.assert_array_equal(result.affine, reoriented.affine)
        np.testing.assert_array_equal(scans.align(result, expected).data, expected.data)


def test_superres_keeps_the_old_slices_and_halves_the_spacing(trained, noisy):
    result = fastdiff.load(trained("superres"), "cpu").predict(noisy)
    assert result.data.shape == (33, 40, 13)
    np.testing.assert_array_equal(result.data[..., ::2], noisy.data)
    np.testing.assert_allclose(result.affine, AFFINE @ np.diag([1, 1, 0.5, 1]), atol=1e-6)


def test_the_seed_decides_the_result_and_the_batch_size_does_not(denoiser, noisy):
    first = denoiser.predict(noisy, steps=10, seed=3).data
    np.testing.assert_array_equal(denoiser.predict(noisy, steps=10, seed=3).data, first)
    np.testing.assert_allclose(denoiser.predict(noisy, steps=10, seed=3, batch_size=3).data, first, atol=0.01)
    assert np.abs(denoiser.predict(noisy, steps=10, seed=4).data - first).mean() > 1


def test_samples_use_all_levels_and_give_their_spread(denoiser, noisy):
    visited = set()
    denoiser.net.register_forward_pre_hook(lambda _, args: visited.add(int(args[1][0])))
    _, spread = denoiser.predict_with_uncertainty(noisy, samples=3)
    assert sorted(visited) == list(denoiser.spec.levels)
    assert 5 < spread.data.mean() < 60  # in the scan's units, and below the noise that was removed


def test_a_4d_scan_is_predicted_volume_by_volume(denoiser, noisy):
    series = denoiser.predict(scans.Scan(np.stack([noisy.data, 2 * noisy.data], -1), noisy.affine))
    alone = denoiser.predict(noisy).data
    np.testing.assert_allclose(series.data, np.stack([alone, 2 * alone], -1), rtol=1e-5)


def test_slice_noise_is_standard_and_correlated():
    noise = torch.stack(
        list(itertools.islice(generate_slice_noise((200, 200), 0.9, torch.Generator().manual_seed(0)), 9))
    )
    assert noise[-1].std().item() == pytest.approx(1, abs=0.02)
    assert (noise[-1] * noise[-2]).mean().item() == pytest.approx(0.9, abs=0.02)


def test_the_sampler_takes_a_slice_without_neighbours_and_compiles(denoiser):
    condition, noise = torch.rand(2, 1, 19, 24), torch.randn(2, 1, 19, 24)
    result = denoiser.sampler(condition, noise=noise)
    torch.testing.assert_close(result, denoiser.sampler(condition.repeat(1, 3, 1, 1), noise=noise))
    compiled = torch.compile(denoiser.sampler, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(condition, noise=noise), result, atol=1e-4, rtol=0)


def test_an_overflow_in_fp16_is_redone_in_float32(trained, noisy):
    models = [fastdiff.load(trained("denoise"), "cpu", precision=precision) for precision in ("fp16", "fp32")]
    for model in models:
        model.net.stem.bias.data += 1e5
    condition, noise = torch.rand(2, 1, 1, 8, 8)
    narrow, wide = (model.sampler(condition, noise=noise) for model in models)
    assert narrow.isfinite().all() and torch.equal(narrow, wide)
    np.testing.assert_array_equal(*(model.predict(noisy).data for model in models))


def test_removed_is_returned_beside_the_result(denoiser, noisy):
    result, removed = denoiser.predict(noisy, removed=True)
    np.testing.assert_array_equal(result.data, denoiser.predict(noisy).data)
    np.testing.assert_array_equal(removed.data, noisy.data - result.data)


@pytest.mark.parametrize("task", ["denoise", "superres", "segment"])
def test_slabs_do_not_change_a_result(trained, noisy, monkeypatch, task):
    model = fastdiff.load(trained(task), "cpu", precision="fp32")
    scan = scans.Scan(np.tile(noisy.data, 3), noisy.affine)
    expected = model.predict_with_uncertainty(scan, samples=2, steps=1, batch_size=1)
    monkeypatch.setitem(slicewise._SLAB_PIXELS, "cpu", 1)
    actual = model.predict_with_uncertainty(scan, samples=2, steps=1, batch_size=1)
    np.testing.assert_array_equal(*([x.data for x in pair] for pair in (actual, expected)))


def test_running_out_of_memory_halves_the_batch_and_then_says_so(denoiser, noisy):
    expected, capacity = denoiser.predict(noisy, steps=2).data, [2]

    def limit_batch_size(_, args):
        if len(args[0]) > capacity[0]:
            raise torch.OutOfMemoryError

    denoiser.net.register_forward_pre_hook(limit_batch_size)
    np.testing.assert_allclose(denoiser.predict(noisy, steps=2).data, expected, atol=0.01)
    capacity[0] = 0
    with pytest.raises(fastdiff.InputError, match="does not fit the memory"):
        denoiser.predict(noisy)


def test_strength_zero_returns_the_coarse_mask(trained, phantoms, noisy):
    coarse = fastdiff.read(phantoms / "coarse/patient2.nii.gz")
    result = fastdiff.load(trained("refine"), "cpu").predict(noisy, coarse=coarse, strength=0)
    np.testing.assert_array_equal(result.data, coarse.data)


def test_every_real_format_goes_through_predict_and_keeps_its_geometry(shared, denoiser, cli, tmp_path):
    # Two of the scans are pure noise, so the model is made to remove none.
    for weight in denoiser.net.head.parameters():
        torch.nn.init.zeros_(weight)
    denoiser.save(tmp_path / "model")
    names = json.loads((shared / "data/formats/expected.json").read_text())
    assert len(names) == 18
    for index, name in enumerate(names):
        path, out = shared / "data/formats" / name, tmp_path / str(index)
        status, _, errors = cli("predict", tmp_path / "model", path, "--out", out, "--unchecked")
        assert status == 0, errors
        (written,) = scans.find(out).values()
        source, result = map(fastdiff.read, [*scans.find(path).values(), written])
        assert (result.data.shape, result.source.format) == (source.data.shape, source.source.format), name
        np.testing.assert_allclose(result.affine, source.affine, atol=1e-4, err_msg=name)
        assert np.corrcoef(result.data.ravel(), source.data.ravel())[0, 1] > 0.99, name
