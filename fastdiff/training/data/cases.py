"""Reading and checking every case before training starts."""

import logging
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from fastdiff import scans
from fastdiff.errors import InputError
from fastdiff.inference.input_checks import ScanStatistics, measure_scan
from fastdiff.inference.input_order import MAX_ORDERED_INPUTS, compute_joint_histograms
from fastdiff.progress import show_progress
from fastdiff.scans import Intensity
from fastdiff.scans.case import REGION, Alignment, Case, read_scans, summarise_notes
from fastdiff.scans.labels import check_labels, merge_labels
from fastdiff.scans.padding import fill_padding
from fastdiff.scans.pairing import Sources
from fastdiff.scans.regions import restrict_to_body
from fastdiff.scans.transforms import TransformCache, use_transform_cache
from fastdiff.tasks.parts.loader import CaseLoader, TrainingVolume
from fastdiff.tasks.parts.positions import BodyMoments, measure_body
from fastdiff.tasks.parts.resizing import compute_working_size, get_known_spacing, resize_planes
from fastdiff.tasks.parts.roles import COARSE, TARGET, VALID
from fastdiff.tasks.parts.slices import to_image_stack
from fastdiff.training.data.cache import CachedVolume, DiskError, VolumeCache
from fastdiff.training.data.split import CachedCase

_ANCHOR_COUNT = 512
_MAX_WORKERS = 16  # each holds one case in memory
_RELATIVE = Intensity.parse("relative")
_logger = logging.getLogger(__name__)


def _sample_anchors(foreground: np.ndarray) -> np.ndarray:
    """An even sample of the true voxels of (S, H, W), found without listing them all at once."""
    stride = int(np.count_nonzero(foreground)) // _ANCHOR_COUNT | 1
    anchors, skipped = [], 0
    for index, plane in enumerate(foreground):
        pixels = np.flatnonzero(plane)
        rows, columns = np.divmod(pixels[-skipped % stride :: stride], plane.shape[1])
        anchors.append(np.stack([np.full_like(rows, index), rows, columns], 1))
        skipped += len(pixels)
    return np.concatenate(anchors).astype(np.int32)


class CaseReader:
    """Writes each case to the cache, and collects for each role what the model must know of its scans."""

    def __init__(
        self,
        loader: CaseLoader,
        roles: Sequence[str],
        cache: VolumeCache,
        axis: scans.Axis | None,
        channel_counts: Sequence[int],
        measures_body: bool,
        transforms: TransformCache,
    ) -> None:
        self.transforms = transforms
        self.loader, self.cache, self.axis, self.measures_body = loader, cache, axis, measures_body
        self.mask_roles = [role for role in roles if role in loader.mask_roles]
        other_roles = *self.mask_roles, *loader.auxiliary_roles, REGION
        self.image_roles = [role for role in roles if role not in other_roles]
        self.input_roles = [role for role in self.image_roles if role != TARGET]
        self.channel_counts = dict(zip(self.image_roles, channel_counts, strict=False))
        self.cases: list[CachedCase] = []
        self.errors: list[str] = []
        self.labels: dict[str, list[tuple[str, Set[int]]]] = defaultdict(list)  # each file's name and labels
        self.names: dict[str, list[str]] = defaultdict(list)
        self.statistics: dict[str, list[ScanStatistics]] = defaultdict(list)
        self.suggestions: dict[str, list[Intensity]] = defaultdict(list)
        self.joint_histograms: list[np.ndarray] = []
        self.target_minimum = np.inf

    def read(self, cases: Mapping[str, Sources], alignment: Alignment, is_body_only: bool) -> None:
        """Files are read in this thread, as the decoders are not thread-safe; workers align the cases."""
        worker_count, notes = min(torch.get_num_threads(), _MAX_WORKERS), {}
        pending: deque[tuple[str, Future[tuple[Case, scans.Axis]]]] = deque()

        def align_case(sources: Sources, axis: scans.Axis | None) -> tuple[Case, scans.Axis]:
            with use_transform_cache(self.transforms):
                case, axis = self.loader.load(sources, alignment, axis)
            if is_body_only:
                restrict_to_body(case, self.image_roles[::-1])
            return case, axis

        def finish_case(name: str, future: Future[tuple[Case, scans.Axis]]) -> None:
            try:
                case, axis = future.result()
                self._add_case(name, case, axis)
                notes[name] = case.notes
            except DiskError:
                raise
            except InputError as error:
                self.errors.append(str(error))
            advance(1)

        with (
            ThreadPoolExecutor(worker_count) as pool,
            show_progress("Reading and aligning", len(cases)) as advance,
        ):
            for name, sources in cases.items():
                try:
                    future = pool.submit(align_case, {**read_scans(sources, self.mask_roles)}, self.axis)
                except InputError as error:
                    future = Future()
                    future.set_exception(error)
                pending.append((name, future))
                # The first case chooses the axis for the others.
                while len(pending) >= (worker_count if self.axis else 1):
                    finish_case(*pending.popleft())
            while pending:
                finish_case(*pending.popleft())
        for note in summarise_notes(notes):
            _logger.info(note)

    def _extract_stacks(self, case: Case, axis: scans.Axis) -> dict[str, np.ndarray]:
        stacks: dict[str, np.ndarray] = {}
        for group in self.loader.group_by_units(self.image_roles):
            count = self.channel_counts.get(group[0])
            for role in group:
                stacks[role] = to_image_stack(fill_padding(case.scans[role]), axis, count)
                count = stacks[role].shape[2]
        for role in self.mask_roles:
            mask = case.scans[role]
            present = set(scans.list_mask_labels(mask).tolist())
            if len(present) > 2 and mask.label.lower().endswith((".jpg", ".jpeg")):
                raise InputError(f"{mask.label}: expected a mask, got a JPEG with {len(present)} grey values")
            self.labels[role].append((mask.label, present))
            stacks[role] = scans.to_stack(mask, axis)
        if (valid_mask := case.stack_mask(case.valid_mask, axis)) is not None:
            if not valid_mask.any():
                raise InputError(f"{case.grid.label}: none of its voxels lies in the region")
            stacks[VALID] = valid_mask
        return stacks

    def _add_case(self, name: str, case: Case, axis: scans.Axis) -> None:
        grid, self.axis = case.grid, self.axis or axis
        stacks = self._extract_stacks(case, axis)
        volume_count, slice_count = stacks[self.input_roles[0]].shape[:2]
        if slice_count < (min_count := self.loader.min_slice_count):
            raise InputError(f"{grid.label}: expected {min_count} or more {axis} slices, got {slice_count}")

        for role in self.image_roles:
            scan = case.scans[role]
            self.channel_counts[role] = stacks[role].shape[2]
            self.names[role].append(scan.label)
            self.statistics[role].append(
                measure_scan(scan, axis)._replace(spacing=case.spacings[role].get(axis))
            )
            self.suggestions[role].append(scans.suggest_intensity(scan))
        if 1 < len(self.input_roles) <= MAX_ORDERED_INPUTS:
            self.joint_histograms.append(
                compute_joint_histograms([stacks[role] for role in self.input_roles])
            )
        series = [{role: stack[time] for role, stack in stacks.items()} for time in range(volume_count)]
        volumes = [
            replace(self._cache_volume(volume), spacing=get_known_spacing(grid, axis))
            for volume in self.loader.extract_volumes(case, axis, series)
        ]
        directory = grid.path.parent if grid.path and volume_count == slice_count == 1 else None
        self.cases.append(CachedCase(name, volumes, directory))

    def _cache_volume(self, volume: TrainingVolume) -> CachedVolume:
        arrays, first = volume.arrays, volume.arrays[self.input_roles[0]]
        cached = self.cache.add(
            np.concatenate(parts, dtype=np.float32) for parts in zip(*arrays.values(), strict=True)
        )
        target = arrays.get(TARGET, first)
        minimum = target.min(where=arrays.get(VALID, True), initial=target.max())
        self.target_minimum = min(self.target_minimum, float(minimum))
        return replace(
            cached,
            has_valid_mask=VALID in arrays,
            windows=tuple(_RELATIVE.compute_window(arrays[role]) for role in self.image_roles),
            minimum=float(first.min()),
            body=measure_body(first) if self.measures_body else BodyMoments(),
            acquisition=volume.acquisition,
            anchors=_sample_anchors(
                self.loader.find_foreground(arrays) if volume.foreground is None else volume.foreground
            ),
        )

    def resolve_labels(self, model_labels: Sequence[int]) -> tuple[int, ...]:
        """The labels of any target masks, unless an initial model has its own."""
        if not self.labels[TARGET]:
            return ()
        labels = tuple(model_labels) or merge_labels(present for _, present in self.labels[TARGET])
        for name, present in (*self.labels[TARGET], *self.labels[COARSE]):
            try:
                check_labels(name, present, labels)
            except InputError as error:
                self.errors.append(str(error))
        if len(labels) < 2:
            self.errors.append(
                f"{self.labels[TARGET][0][0]}: expected masks of two labels or more, got {[*labels]}"
            )
        return labels

    def suggest_rule(self, role: str) -> Intensity:
        """One rule for a dataset. Among CTs, a scan in other units is an error, not a reason to change."""
        suggestions, fits = self.suggestions[role], [x.hounsfield for x in self.statistics[role]]
        if not all(fits) and 2 * sum(rule.mode == "ct" for rule in suggestions) > len(suggestions):
            self.errors += [
                f"{name}: expected Hounsfield units, like the other CTs of its dataset; or choose --intensity"
                for name, rule, fit in zip(self.names[role], suggestions, fits, strict=True)
                if not fit and rule.mode != "ct"
            ]
        return scans.choose_intensity(suggestions, all(fits))

    def resample_volume(
        self, name: str, volume: CachedVolume, pixel_size: Sequence[float] | None
    ) -> CachedVolume:
        old_size = volume.height, volume.width
        if (size := compute_working_size(name, old_size, volume.spacing, pixel_size)) == old_size:
            return volume
        image_channels = sum(self.channel_counts.values())

        def resize_slice(planes: np.ndarray) -> np.ndarray:
            images, masks = torch.from_numpy(np.array(planes))[None].tensor_split([image_channels], 1)
            parts = [resize_planes(images, size)]
            parts += [resize_planes(masks, size, "nearest-exact")] if masks.numel() else []
            return torch.cat(parts, 1)[0].numpy()

        resized, zooms = (
            self.cache.add(map(resize_slice, self.cache.read(volume))),
            np.divide(size, old_size).tolist(),
        )
        return replace(
            volume,
            offset=resized.offset,
            height=size[0],
            width=size[1],
            anchors=(volume.anchors * (1, *zooms)).astype(np.int32),
            body=volume.body.rescale(*zooms),
        )
