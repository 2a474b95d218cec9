"""Small synthetic data sets on which a model learns something within seconds."""

import numpy as np
from scipy import ndimage

from fastdiff import scans

AFFINE = np.array([[-0.9, 0.1, 0, 20], [0.1, 0.9, 0.2, -31], [0, -0.05, 2.5, 7], [0, 0, 0, 1]])
SHAPE = (33, 40, 7)


def write_phantoms(directory, cases=5, shape=SHAPE):
    for case in range(cases):
        rng = np.random.default_rng(case)
        field = ndimage.gaussian_filter(rng.standard_normal(shape), (3, 3, 1))
        field /= field.std()
        clean = 500 + 300 * np.tanh(2 * field)
        masks = np.select([field > 0.7, field < -0.7], [1, 4]).astype(np.uint8)
        volumes = {
            "clean": clean,
            "noisy": clean + rng.normal(0, 60, shape),
            "contrast": 90 - clean / 10,
            "masks": masks,
            "coarse": np.roll(masks, 2, 0),
        }
        for name, data in volumes.items():
            scan = scans.Scan(data, AFFINE, is_mask=data.dtype == np.uint8)
            scans.write(scan, directory / name / f"patient{case}.nii.gz")
        scans.write(
            scans.Scan(clean[..., ::2], AFFINE * (1, 1, 2, 1)), directory / f"thick/patient{case}.nii.gz"
        )
    return directory


def get_datasets(task, directory):
    source, target = {
        "denoise": ("noisy", "clean"),
        "translate": ("clean", "contrast"),
        "superres": (None, "clean"),
        "segment": ("noisy", "masks"),
        "refine": ("noisy", "masks"),
        "self-denoise": ("noisy", None),
        "self-superres": ("clean", None),
        "paired-superres": ("thick", "clean"),
    }[task]
    return {"input": [directory / source] if source else [], "target": target and directory / target}


def read_contents(directory):
    """Every file's bytes, to show that nothing changed."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
