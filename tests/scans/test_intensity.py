import numpy as np
import pytest

from fastdiff import InputError, Scan, read
from fastdiff.inference.input_checks import check_scan, create_fingerprint, measure_scan
from fastdiff.scans.intensity import can_be_hounsfield


@pytest.mark.parametrize("seed", range(5))
def test_a_ct_cropped_or_masked_to_one_tissue_can_be_in_hounsfield_units(seed):
    rng, shape = np.random.default_rng(seed), (32, 32, 8)
    mask = rng.random(shape) < rng.uniform(0.2, 0.8)
    brain = rng.normal(rng.uniform(25, 40), rng.uniform(2, 6), shape)
    brain[:3], brain[3, :16] = 70, 300  # a haemorrhage and a calcification
    bone = rng.uniform(250, 700) * rng.normal(1, 0.2, shape)
    for values in (brain * mask, bone, (200 + rng.exponential(300, shape)) * mask):
        assert can_be_hounsfield(Scan(values))
    for values in (brain + 1024, bone * mask):
        assert not can_be_hounsfield(Scan(values))


def test_a_skull_stripped_mri_is_not_in_hounsfield_units(shared):
    paths = [path for name in ("t1", "t2") for path in shared.glob(f"data/brats/train/*/{name}.nii.gz")]
    assert len(paths) == 18 and not any(can_be_hounsfield(read(path)) for path in paths)


def test_cr_and_dx_are_one_modality(rng):
    dx, cr, mg = (Scan(rng.uniform(0, 4000, (16, 16)), modality=name) for name in ("DX", "CR", "MG"))
    for trained, other in ((dx, cr), (cr, dx)):
        fingerprint = create_fingerprint("input", [measure_scan(trained, "axial")])
        check_scan(other, "axial", "relative", fingerprint)
        with pytest.raises(InputError, match="got MG"):
            check_scan(mg, "axial", "relative", fingerprint)
