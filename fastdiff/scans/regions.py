"""The body in a CT."""

import numpy as np
from scipy import ndimage

from fastdiff.errors import InputError
from fastdiff.scans.case import Case
from fastdiff.scans.geometry import from_stack, to_stack
from fastdiff.scans.intensity import can_be_hounsfield
from fastdiff.scans.padding import fill_padding
from fastdiff.scans.scan import Scan

_SKIN_HU = -400


def is_body(region: object) -> bool:
    """Whether `region` is the word "body" instead of a collection of masks."""
    return isinstance(region, str) and region == "body"


def find_body(ct: Scan) -> np.ndarray:
    """A mask shaped as `ct.voxels`. In each slice, opening drops the couch and filling adds the lungs."""
    inside = to_stack(fill_padding(ct), "axial") > _SKIN_HU
    for index in np.ndindex(inside.shape[:3]):
        inside[index] = ndimage.binary_fill_holes(ndimage.binary_opening(inside[index], iterations=2))
    return from_stack(inside, ct, "axial").voxels.astype(bool)


def restrict_to_body(case: Case, roles: list[str]) -> None:
    """By the first of these scans that is a CT."""
    images = [case.scans[role] for role in roles if not case.scans[role].is_mask]
    ct = next(filter(can_be_hounsfield, images), None)
    if ct is None:
        raise InputError(
            f"{case.scans[roles[0]].label}: region body needs a CT in Hounsfield units; give masks instead"
        )
    case.restrict(find_body(ct))
