"""Deformable registration: SimpleITK's B-splines by mutual information, after a rigid motion.

Edge correlation, which the optimiser never sees, decides whether each level of the deformation is kept.
"""

import numpy as np
import SimpleITK as sitk

from fastdiff.scans.foreground import find_foreground
from fastdiff.scans.matching import Matcher, Volume
from fastdiff.scans.scan import Scan
from fastdiff.scans.transforms import Deformation

_VOXEL_MM, _MAX_VOXEL_COUNT = 2.5, 400_000
_MARGIN = 10  # in voxels, around the fixed scan: tissue may move in from there
_KNOT_SPACINGS = (24, 14)  # in voxels, at each level
_MAX_CELL_COUNT = 100  # ITK's time for each sample grows with the number of knots
_SPLINE_ORDER = 2
_FIELD_STRIDE = 3
_MAX_COEFFICIENT = 0.4  # of the knot spacing
_MIN_JACOBIAN = 0.2  # a level that compresses tissue further is close to folding it
# An axis shorter than the first knot spacing is stretched, so that a thin slab hardly moves out of its plane.
_SLAB_STRETCH = 4.0
_SAMPLE_COUNT, _BIN_COUNT, _ITERATIONS = 15_000, 24, 30
_EQUALISATION = 0.6  # the weight of the rank; linear bins alone would merge a CT's fat and muscle
_MIN_GAIN, _MIN_RELATIVE_GAIN = 0.02, 0.08  # in edge correlation
_RIGID_LOCAL_GAIN = 1.15  # if shifting blocks separately gains less, the anatomy is rigid


def register_deformable(scan: Scan, grid: Scan, motion: np.ndarray) -> Deformation | None:
    """The deformation of `grid` that precedes the rigid `motion`, or None if none clearly improves the match.

    It is smooth, does not fold, and is deterministic.
    """
    moving, fixed = Volume.from_scan(scan), Volume.from_scan(grid)
    voxel_size = max(
        min(_VOXEL_MM, fixed.extent.max() / 32),
        np.cbrt(fixed.extent.prod() / _MAX_VOXEL_COUNT),
        *(np.median(volume.spacing) for volume in (moving, fixed)),
    )
    matcher = Matcher(moving, fixed, voxel_size)
    if matcher.measure_locally(motion) < _RIGID_LOCAL_GAIN * matcher.measure(motion).correlation:
        return None

    affine, shape = fixed.make_grid(np.eye(4), fixed.get_frame(voxel_size))
    padded_affine, padded_shape = affine.copy(), tuple(length + 2 * _MARGIN for length in shape)
    padded_affine[:3, 3] -= _MARGIN * affine[:3, :3].sum(1)
    interior = (slice(_MARGIN, -_MARGIN),) * 3
    fixed_values, inside = fixed.smooth(0.8 * voxel_size).sample(affine, shape)
    moving_values, moving_inside = moving.smooth(0.8 * voxel_size).sample(
        motion @ padded_affine, padded_shape
    )
    inside &= moving_inside[interior]
    spacing = np.where(np.array(shape) < _KNOT_SPACINGS[0], _SLAB_STRETCH, 1)

    def to_image(values: np.ndarray, margin: int = 0) -> sitk.Image:
        image = sitk.GetImageFromArray(np.ascontiguousarray(values.T))
        image.SetSpacing(spacing.tolist())
        image.SetOrigin((-margin * spacing).tolist())
        return image

    original, mask = to_image(moving_values, _MARGIN), to_image(inside.astype(np.uint8))
    fixed_image = to_image(_equalise_histogram(fixed_values, inside))
    moving_image = to_image(_equalise_histogram(moving_values, moving_inside), _MARGIN)

    def measure_match(transform: sitk.Transform) -> float:
        warped = Volume(sitk.GetArrayFromImage(_warp_image(original, transform)).T[interior], affine)
        return Matcher(warped, Volume(fixed_values, affine), voxel_size).measure(np.eye(4)).correlation

    transform, field = sitk.CompositeTransform(3), None
    correlation = measure_match(transform)
    for knot_spacing in _KNOT_SPACINGS:
        candidate = sitk.CompositeTransform(transform)
        try:
            candidate.AddTransform(
                _fit_spline(fixed_image, _warp_image(moving_image, transform), mask, knot_spacing)
            )
        except RuntimeError:  # ITK found too few samples in the overlap
            break
        candidate_field, candidate_correlation = (
            _sample_field(candidate, fixed_image),
            measure_match(candidate),
        )
        is_better = candidate_correlation - correlation > max(_MIN_GAIN, _MIN_RELATIVE_GAIN * correlation)
        if is_better and compute_jacobians(candidate_field).min() > _MIN_JACOBIAN:
            transform, field, correlation = candidate, candidate_field, candidate_correlation
    if field is None:
        return None
    anatomy = np.moveaxis(
        find_foreground(np.moveaxis(fixed_values, np.argmin(shape), 0)), 0, np.argmin(shape)
    )
    lengths = voxel_size * np.linalg.norm(field, axis=0)[anatomy]
    # The field is smooth, so it is stored subsampled. The padding covers the fixed scan to its edges.
    affine[:3, :3] *= _FIELD_STRIDE
    affine[:3, 3] -= affine[:3, :3].sum(1)
    field = np.pad(field, [(0, 0), *[(_FIELD_STRIDE, 2 * _FIELD_STRIDE)] * 3], "edge")
    field = field[:, *[slice(None, None, _FIELD_STRIDE)] * 3] / _FIELD_STRIDE
    return Deformation(field, affine, float(lengths.mean()), float(lengths.max()))


def compute_jacobians(field: np.ndarray) -> np.ndarray:
    """The ratio of volumes at each voxel of a displacement field (3, I, J, K). It is negative in a fold."""
    derivatives = np.array([np.gradient(component) for component in field])
    return np.linalg.det(np.moveaxis(derivatives, (0, 1), (-2, -1)) + np.eye(3, dtype=np.float32))


def _equalise_histogram(values: np.ndarray, inside: np.ndarray) -> np.ndarray:
    quantiles = np.quantile(values[inside], np.linspace(0.005, 0.995, 33))
    linear = np.interp(values, quantiles[[0, -1]], (0, 1))
    ranks = np.interp(values, quantiles, np.linspace(0, 1, len(quantiles)))
    return (linear + _EQUALISATION * (ranks - linear)).astype(np.float32)


def _warp_image(image: sitk.Image, transform: sitk.Transform) -> sitk.Image:
    return sitk.Resample(image, image, transform, sitk.sitkLinear, useNearestNeighborExtrapolator=True)


def _sample_field(transform: sitk.Transform, grid: sitk.Image) -> np.ndarray:
    """In voxels, of shape (3, I, J, K)."""
    sampler = sitk.TransformToDisplacementFieldFilter()
    sampler.SetReferenceImage(grid)
    return (sitk.GetArrayFromImage(sampler.Execute(transform)) / grid.GetSpacing()).T.astype(np.float32)


def _fit_spline(
    fixed: sitk.Image, moving: sitk.Image, mask: sitk.Image, knot_spacing: float
) -> sitk.Transform:
    size = np.array(fixed.GetSize())
    while (cells := np.maximum(1, np.rint(size / knot_spacing))).prod() > _MAX_CELL_COUNT:
        knot_spacing *= 1.1
    spline = sitk.BSplineTransformInitializer(fixed, cells.astype(int).tolist(), _SPLINE_ORDER)
    bound = float(_MAX_COEFFICIENT * (size * fixed.GetSpacing() / cells).min())
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)  # threads would add up the histogram in any order
    method.SetMetricAsMattesMutualInformation(_BIN_COUNT)
    method.SetMetricFixedMask(mask)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(
        min(1.0, _SAMPLE_COUNT / int(sitk.GetArrayViewFromImage(mask).sum())), seed=1
    )
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsLBFGSB(numberOfIterations=_ITERATIONS, lowerBound=-bound, upperBound=bound)
    method.SetInitialTransform(spline)
    method.Execute(fixed, moving)
    return spline
