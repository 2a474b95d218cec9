"""Resampling a scan onto another's grid by world coordinates."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from fastdiff.scans.geometry import resample_to_even_spacing
from fastdiff.scans.scan import Scan
from fastdiff.scans.transforms import Transform

_FWHM = 2.355  # of a Gaussian, in standard deviations
_ALIASING_RATIO = 1.5  # of voxel sizes; beyond it, interpolation would skip whole voxels
_SPLINE_MARGIN = 8  # in voxels; a cubic spline's boundary error decays to 0.003% over it


class Resampler:
    """From the grid of `source` to `grid`. `transform` maps a point of `grid` to `source`."""

    def __init__(self, source: Scan, grid: Scan, transform: Transform | None = None) -> None:
        self._source, self._even, self._grid = source, resample_to_even_spacing(source), grid
        motion, deformation = transform or Transform()
        # ITK works in voxel indices here, so that it needs to know nothing of shear or uneven slices.
        self._matrix = np.linalg.solve(self._even.affine, motion @ grid.affine)
        self._transform = sitk.CompositeTransform(_make_affine_transform(self._matrix))
        if deformation is not None:
            to_field = np.linalg.solve(deformation.affine, grid.affine)
            field = sitk.GetImageFromArray(deformation.field.T.astype(np.float64), isVector=True)
            self._transform.AddTransform(_make_affine_transform(np.linalg.inv(to_field)))
            self._transform.AddTransform(sitk.DisplacementFieldTransform(field))
            self._transform.AddTransform(_make_affine_transform(to_field))
        self._is_on_lattice = (
            deformation is None
            and grid.slice_positions is None
            and np.allclose(self._matrix, self._matrix.round(), rtol=0, atol=1e-5)
        )

    def resample_scan(self) -> Scan:
        """Cubic for an image, nearest for a mask. Outside the field of view, the edge values are repeated."""
        source, grid = self._even, self._grid
        dtype = source.data.dtype if source.is_mask else np.dtype(np.float32)
        voxels = np.empty(grid.voxels.shape[:3] + source.voxels.shape[3:], dtype)
        for index in np.ndindex(voxels.shape[3:]):
            volume = source.voxels[:, :, :, *index]
            voxels[:, :, :, *index] = (
                self._sample(volume, sitk.sitkNearestNeighbor)
                if source.is_mask
                else self._interpolate(volume)
            )
        resampled = source.with_voxels(voxels, grid.affine, axes=min(len(grid.shape), 3))
        return replace(resampled, slice_positions=grid.slice_positions, padding=None)

    def resample_fraction(self, mask: np.ndarray) -> np.ndarray:
        """For each voxel of the grid, the fraction that comes from the source's voxels in the 3-D `mask`."""
        source = replace(
            self._source, data=mask.astype(np.float32), colour=False, is_mask=False, padding=None
        )
        return self._sample(
            resample_to_even_spacing(source).voxels[..., 0, 0], sitk.sitkLinear, extrapolate=False
        )

    def _interpolate(self, volume: np.ndarray) -> np.ndarray:
        """A cubic spline keeps detail that linear interpolation blurs. Neighbours bound its ringing."""
        volume = self._suppress_aliasing(volume)
        if self._is_on_lattice:
            return self._sample(volume, sitk.sitkNearestNeighbor)
        coefficients = np.pad(volume, _SPLINE_MARGIN, "reflect", reflect_type="odd")
        ndimage.spline_filter(coefficients, output=coefficients)
        values = self._sample(coefficients, sitk.sitkBSplineResamplerOrder3, margin=_SPLINE_MARGIN)
        for bound, apply_bound in (
            (ndimage.minimum_filter, np.maximum),
            (ndimage.maximum_filter, np.minimum),
        ):
            apply_bound(values, self._sample(bound(volume, 3), sitk.sitkNearestNeighbor), out=values)
        return values

    def _suppress_aliasing(self, volume: np.ndarray) -> np.ndarray:
        """A large voxel holds the mean of the small ones in it."""
        spans = np.where(np.array(self._grid.voxels.shape[:3]) > 1, self._matrix[:3, :3], 0)
        ratios = np.linalg.norm(spans, axis=1)
        sigmas = np.sqrt(np.where(ratios > _ALIASING_RATIO, ratios**2 - 1, 0)) / _FWHM
        return ndimage.gaussian_filter(volume, sigmas, output=np.float32, mode="nearest")

    def _sample(
        self, volume: np.ndarray, interpolator: int, *, extrapolate: bool = True, margin: int = 0
    ) -> np.ndarray:
        image = sitk.GetImageFromArray(np.ascontiguousarray(volume.T))
        image.SetOrigin([-margin] * 3)
        *plane, slice_count = self._grid.voxels.shape[:3]
        positions = self._grid.slice_positions
        blocks = [(0.0, slice_count)] if positions is None else [(float(start), 1) for start in positions]
        parts = [
            sitk.Resample(
                image,
                (*plane, count),
                transform=self._transform,
                interpolator=interpolator,
                outputOrigin=(0, 0, start),
                outputDirection=np.eye(3).ravel().tolist(),
                useNearestNeighborExtrapolator=extrapolate,
            )
            for start, count in blocks
        ]
        return np.concatenate([sitk.GetArrayFromImage(part) for part in parts]).T


def _make_affine_transform(matrix: np.ndarray) -> sitk.AffineTransform:
    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())
