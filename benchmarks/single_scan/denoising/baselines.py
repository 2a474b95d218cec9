"""Denoising baselines. Each takes a case and returns an array like its scan's."""

import time

import numpy as np
import torch
from scipy import ndimage, special
from skimage.restoration import denoise_nl_means

from benchmarks.single_scan.denoising.cases import NoisyCase, RealCase
from fastdiff.nets import UNet, UNetShape
from fastdiff.tasks.recipe import MUON
from fastdiff.training.optimiser import Optimiser

SCORED_BRAIN_SLICES = slice(58, 82)  # the middle 24, since the filters would take minutes for a whole brain
_NLM_RADII = 4, 1  # of non-local means: its search, and its patches


def remove_rician_bias(case: NoisyCase, means: np.ndarray) -> np.ndarray:
    """The signal whose Rician mean this is, given the true noise size."""
    if not case.rician:
        return means
    signal = np.linspace(0, 100, 5000)
    q = signal**2 / 4
    mean = np.sqrt(np.pi / 2) * ((1 + 2 * q) * special.i0e(q) + 2 * q * special.i1e(q))
    return case.sigma * np.interp(means / case.sigma, mean, signal)


def run_non_local_means(case: NoisyCase, strength: float) -> np.ndarray:
    values = case.scan.data.astype(np.float32)
    slab, (search, patch) = SCORED_BRAIN_SLICES, _NLM_RADII
    near = np.s_[..., slab.start - search - patch : slab.stop + search + patch] if case.rician else ...
    values[near] = denoise_nl_means(
        values[near], 2 * patch + 1, search, strength * case.sigma, sigma=case.sigma
    )
    return remove_rician_bias(case, values)


def run_bm3d(case: NoisyCase, use_true_spectrum: bool) -> np.ndarray:
    import bm3d as library

    vars(np).setdefault("trapz", np.trapezoid)  # it calls a name that NumPy has dropped
    values, noise = case.scan.data.astype(np.float32), case.sigma
    if use_true_spectrum:
        power = (abs(np.fft.fft2(values - case.truth.data, axes=(0, 1))) ** 2).mean(2)
        noise = ndimage.gaussian_filter(power, 2, mode="wrap") / 255**2
    else:
        noise /= 255
    profile = library.BM3DProfile()
    profile.num_threads = 1
    for index in range(values.shape[2])[SCORED_BRAIN_SLICES if case.rician else slice(None)]:
        values[..., index] = 255 * library.bm3d(values[..., index] / 255, noise, profile)
    return remove_rician_bias(case, values)


def run_noise2void(case: NoisyCase, seconds: float) -> np.ndarray:
    """On fastdiff's own engine and optimiser, with a neighbouring slice on each side, which both help it."""
    torch.manual_seed(0)
    values = torch.from_numpy(np.moveaxis(case.scan.data, 2, 0).astype(np.float32))
    mean, std = values.mean(), values.std()
    values = (torch.cat([values[1:2], values, values[-2:-1]]) - mean) / std
    net, level, rng = UNet(3, 1, UNetShape((32, 32), 1, 0)), torch.zeros(8), np.random.default_rng(0)
    optimiser = Optimiser(net, MUON)
    start, iteration = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / seconds) < 1:
        corners = rng.integers(np.subtract(values.shape, (2, 31, 31)), size=(8, 3))
        crops = torch.stack([values[k : k + 3, i : i + 32, j : j + 32] for k, i, j in corners])
        crops = crops.flip([axis for axis in (1, 2, 3) if rng.random() < 0.5])
        target, hidden = crops[:, 1].clone(), torch.rand(8, 32, 32) < 0.1
        shift = rng.choice([-2, -1, 1, 2], 2).tolist()
        crops[:, 1] = torch.where(hidden, target.roll(shift, (1, 2)), target)
        optimiser.set_rates(iteration, progress)
        net.zero_grad()
        (net(crops, level)[:, 0] - target)[hidden].square().mean().backward()
        optimiser.update_weights()
        iteration += 1
    with torch.no_grad():
        planes = [net(values[None, k : k + 3], level[:1])[0, 0] for k in range(len(values) - 2)]
    return remove_rician_bias(case, (torch.stack(planes, 2) * std + mean).numpy())


def run_bm4d(case: RealCase) -> np.ndarray:
    """Given the root mean square of the true error, in every volume."""
    import bm4d

    vars(np).setdefault("trapz", np.trapezoid)
    profile, sigma = bm4d.BM4DProfile(), float((case.scan.data - case.reference)[case.mask].std())
    profile.num_threads = 1
    return sigma * bm4d.bm4d(case.scan.data / sigma, 1.0, profile)


def run_ants(case: RealCase) -> np.ndarray:
    """`DenoiseImage`, an adaptive non-local means. It ignores negative values, so they are shifted."""
    import ants

    offset = min(float(case.scan.data.min()), 0)
    image = ants.from_numpy((case.scan.data - offset).astype(np.float32))
    return ants.denoise_image(image, noise_model="Gaussian" if offset else "Rician").numpy() + offset


def run_mp_pca(case: RealCase) -> np.ndarray:
    from dipy.denoise.localpca import mppca

    return mppca(case.scan.data.astype(np.float32), patch_radius=2)
