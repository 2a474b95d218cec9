"""Rigid registration from any initial position, and the decision whether to trust its result.

A motion is a 4×4 matrix that maps a point of the fixed scan to the same tissue in the moving one, in RAS+ mm.
"""

from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

from fastdiff.errors import InputError
from fastdiff.scans.geometry import MIN_OVERLAP, reorient_voxels
from fastdiff.scans.identity import check_same_patient, compare_frames_of_reference
from fastdiff.scans.intensity import suggest_intensity
from fastdiff.scans.matching import Match, Matcher, Volume
from fastdiff.scans.scan import Scan

_MIN_LENGTH, _MIN_VOXELS = 4, 2000  # along each axis, and in all
_FINE_MM, _COARSE_RATIO = 2.0, 2.5
_MIN_FINE_VOXELS, _MAX_FINE_VOXELS, _MAX_SEARCH_VOXELS = 20_000, 600_000, 250_000
_ROTATION_STEP_DEGREES, _ROTATION_RADIUS = 10, 2.3  # the radius is in steps
_CANDIDATE_COUNT = 4
_TIE = 0.95  # a match with this fraction of the best score is as good
_MIN_CORRECTION = 0.35  # in fine voxels; a smaller one is within the method's error

# Edge correlations. At the fine voxel size, two people's heads reach 0.12, or 0.25 if each block may shift;
# one person's scans of different contrasts reach 0.3 or more unless the anatomy has deformed.
_STRONG, _STRONG_LOCAL, _CONSISTENT, _MIN_LOCAL = 0.25, 0.3, 0.1, 0.2
_MAX_LOCAL_GAIN = 1.4
_CHANCE = 12  # over the square root of the voxel count: the most that a search finds in unrelated textures
_COARSE_EVIDENCE, _COARSE_GAIN = 0.2, 0.03
# Normalised mutual information: under the first, intensities are unrelated; over the second, outlines match.
_MIN_DEPENDENCE, _OUTLINE_DEPENDENCE = 0.07, 0.5
# Without a strong match, headers are trusted if they agree this well.
_TRUSTED_OVERLAP, _TRUSTED_MM = 0.8, 25.0


def measure_displacement(motion: np.ndarray, grid: Scan) -> float:
    """The mean distance in mm by which `motion` moves the points of `grid`."""
    steps = [np.linspace(0, length - 1, 5) for length in grid.voxels.shape[:3]]
    points = grid.affine @ np.array(list(product(*steps, [1]))).T
    return float(np.linalg.norm(motion @ points - points, axis=0).mean())


def can_register(scan: Scan, grid: Scan) -> bool:
    """False if a scan is too thin, or too small at the other's pixel size, for a match to be evidence."""
    if min(*scan.voxels.shape[:3], *grid.voxels.shape[:3]) < _MIN_LENGTH:
        return False
    pixel_size = max(sorted(one.spacing)[1] for one in (scan, grid))
    return min(scan.field_volume, grid.field_volume) >= _MIN_VOXELS * pixel_size**3


def register_rigid(scan: Scan, grid: Scan) -> np.ndarray | None:
    """The motion from `grid` to `scan`, or None if their headers are already best or a scan is too small.

    The origins may be unrelated, and the orientations up to about 25° apart. The result is deterministic.
    Raises `InputError` if the scans are of different patients, or if no position matches.
    """
    is_same_patient = check_same_patient(grid, scan)
    if not can_register(scan, grid):
        return None
    is_swapped = scan.field_volume < grid.field_volume  # the fixed scan sets the cost
    registration = _Registration(*((grid, scan) if is_swapped else (scan, grid)))
    try:
        motion = registration.run(is_same_patient, compare_frames_of_reference(scan, grid))
    except InputError as error:
        raise InputError(
            f"{scan.label}: cannot be registered to {grid.label}: {error}. If their headers are right, "
            "use --align header"
        ) from None
    motion = np.linalg.inv(motion) if is_swapped else motion
    return motion if measure_displacement(motion, grid) > _MIN_CORRECTION * registration.fine_size else None


def _list_rotations() -> np.ndarray:
    steps = [step for step in product(range(-2, 3), repeat=3) if 0 < np.linalg.norm(step) < _ROTATION_RADIUS]
    return Rotation.from_rotvec(_ROTATION_STEP_DEGREES * np.array(steps), degrees=True).as_matrix()


class _Registration:
    def __init__(self, scan: Scan, grid: Scan) -> None:
        self._grid = grid
        moving, fixed = Volume.from_scan(scan), Volume.from_scan(grid)
        pixel_size = float(max(np.median(volume.spacing) for volume in (moving, fixed)))
        smallest, largest = np.cbrt(fixed.extent.prod() / [_MAX_FINE_VOXELS, _MIN_FINE_VOXELS]).tolist()
        self.fine_size = max(min(_FINE_MM, largest), smallest, pixel_size)
        self._is_sharp = pixel_size < 0.8 * self.fine_size
        self._coarse_size = max(
            min(_COARSE_RATIO * self.fine_size, max(self.fine_size, largest * 2)),
            float(np.cbrt(moving.extent.prod() / _MAX_SEARCH_VOXELS)),
        )
        self._fine, self._coarse = (Matcher(moving, fixed, s) for s in (self.fine_size, self._coarse_size))
        self._are_both_ct = all(suggest_intensity(one).mode == "ct" for one in (scan, grid))
        self._is_blank = not (np.ptp(moving.data) and np.ptp(fixed.data))
        # Slices are usually planned on the anatomy, so parallel voxel axes are a likely orientation too.
        parallel = Volume(moving.data, reorient_voxels(scan, grid.affine)[1]).get_frame(1)
        self._likely_rotations = [np.eye(3), parallel @ fixed.get_frame(1).T]

    def run(self, is_same_patient: bool, is_same_frame: bool | None) -> np.ndarray:
        if self._is_blank:
            raise InputError("one of them has a single value")
        header = self._coarse.measure(np.eye(4))
        near_header = [self._coarse.refine(header.motion)] if header.overlap >= MIN_OVERLAP else []
        candidates = near_header + self._search(self._likely_rotations, near_header)
        if candidates and (best := self._choose(candidates)).correlation >= _STRONG:
            refined = self._fine.refine(best.motion)
            if refined.correlation >= max(_STRONG, _CHANCE / refined.voxel_count**0.5):
                return self._require_unique(best, candidates, near_header, refined)

        candidates += self._search(list(_list_rotations()), candidates)
        if not candidates:
            raise InputError("their edges match in no position")
        best = self._choose(candidates)
        refined = self._fine.refine(best.motion)
        local = self._fine.measure_locally(refined.motion)
        is_consistent = refined.correlation >= _CONSISTENT and local < _MAX_LOCAL_GAIN * refined.correlation
        is_significant = refined.correlation > _CHANCE / max(refined.voxel_count, 1) ** 0.5
        if is_significant and (refined.correlation >= _STRONG or is_consistent or local >= _STRONG_LOCAL):
            return self._require_unique(best, candidates, near_header, refined)

        # The detail does not match rigidly: the anatomy has deformed, a scan is blurry, or the pair is wrong.
        header_dependence, best_dependence = (
            self._coarse.measure_dependence(m.motion) for m in (header, best)
        )
        expects_detail = self._is_sharp and (self._are_both_ct or best_dependence > _OUTLINE_DEPENDENCE)
        if expects_detail and local < _MIN_LOCAL and not (is_same_patient or is_same_frame):
            raise InputError("their detail matches in no position, as in scans of two patients")
        has_evidence = best.correlation >= _COARSE_EVIDENCE
        is_near = self._measure_distance(best, header) * self._coarse_size < _TRUSTED_MM
        if is_same_frame is None:
            is_header_trusted = is_near and header.overlap >= _TRUSTED_OVERLAP
        else:
            is_header_trusted = (
                is_same_frame and (is_near or not has_evidence) and header.overlap >= MIN_OVERLAP
            )
        if is_header_trusted and header_dependence >= _MIN_DEPENDENCE:
            # A blurry scan's edges lie where its intensity happens to be steepest, so they move no header.
            is_better = (
                self._is_sharp and has_evidence and best.correlation > header.correlation + _COARSE_GAIN
            )
            return best.motion if is_better else header.motion
        if is_same_patient and has_evidence:
            return self._require_unique(best, candidates, near_header, best)
        raise InputError(
            f"their edges correlate at only {refined.correlation:.2f} in the best position, where "
            f"{_STRONG} is expected. They may show different patients or body parts"
        )

    def _measure_distance(self, first: Match, second: Match) -> float:
        """In coarse voxels."""
        return (
            measure_displacement(np.linalg.solve(first.motion, second.motion), self._grid) / self._coarse_size
        )

    def _search(self, rotations: list[np.ndarray], known: list[Match]) -> list[Match]:
        """The refined best poses with these rotations, but for those that are already `known`."""
        peaks, matches = self._coarse.search(rotations)[:_CANDIDATE_COUNT], list[Match]()
        for height, motion in peaks:
            start = Match(motion, 0, 0, 0)
            if height > 0.6 * peaks[0][0] and all(
                self._measure_distance(start, m) > 0.5 for m in known + matches
            ):
                matches.append(self._coarse.refine(motion))
        return [match for match in matches if match.overlap >= MIN_OVERLAP]

    @staticmethod
    def _choose(candidates: list[Match]) -> Match:
        """The first of the best, so that a tie goes to the headers."""
        top = max(match.score for match in candidates)
        return next(match for match in candidates if match.score >= min(top, _TIE * top))

    def _require_unique(
        self, best: Match, candidates: list[Match], near_header: list[Match], refined: Match
    ) -> np.ndarray:
        is_tied = any(m.score > _TIE * best.score and self._measure_distance(m, best) > 2 for m in candidates)
        if is_tied and not (near_header and best is near_header[0]):
            raise InputError("they match equally well in several positions")
        return refined.motion
