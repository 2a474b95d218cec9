"""A run's directory: the best model at its top, and under `training/` what resuming needs."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from fastdiff.checkpoints import serialisation, store
from fastdiff.checkpoints.migration import FORMAT, migrate_run
from fastdiff.config.layout import Layout
from fastdiff.config.training import RunConfig
from fastdiff.errors import InputError
from fastdiff.files import STAGING_PREFIX, clear_drafts, reject_existing, require_writable, stage_output
from fastdiff.scans.transforms import load_transforms, save_transforms
from fastdiff.training.configuration import list_differences
from fastdiff.training.optimiser import Optimiser

STATE_DIRECTORY, CONFIG_FILE, STATE_FILE = "training", "run.json", "state.safetensors"
TRANSFORMS_FILE = "registrations.npz"
_MAX_DRIFT = 0.05  # of a fingerprint's peak; another resampling changes its statistics by less
_logger = logging.getLogger(__name__)


@dataclass
class TrainingState:
    iteration: int = 0
    seconds: float = 0.0
    validated: int = 0  # how many of the points at which validation is due have passed
    best: float | None = None  # the best validation score
    finished: bool = False
    recent_loss: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)  # an entry for each validation


class RunDirectory:
    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self.state_directory = path, path / STATE_DIRECTORY
        self._config_path, self._state_path = (
            self.state_directory / CONFIG_FILE,
            self.state_directory / STATE_FILE,
        )
        self._lock = FileLock(self.state_directory / ".lock", blocking=False)
        self.stored_config, self._is_migrated = None, False
        if not self._config_path.is_file():
            self._reject_other_files()
            require_writable(path)
        elif not resume:
            raise InputError(
                f"{path}: already holds a run; pass --resume to continue it, or choose another name"
            )
        self.stored_spec = store.read_spec(path) if (path / store.SPEC_FILE).exists() else None
        transforms_path = self.state_directory / TRANSFORMS_FILE
        self.transforms = load_transforms(transforms_path) if transforms_path.is_file() else {}
        if self._config_path.is_file():
            self.stored_config = self._read_config()

    def _read_config(self) -> RunConfig:
        fields = serialisation.read_json(self._config_path)
        self._is_migrated = fields["format"] < FORMAT
        with serialisation.wrap_damage_errors(self._config_path):
            config = RunConfig.model_validate_json(json.dumps(migrate_run(fields)), strict=True)
        if not (spec := self.stored_spec):
            return config
        return config.replace(
            network=spec.network, intensity=tuple(x.intensity for x in spec.layout.channels)
        )

    def _reject_other_files(self) -> None:
        """A run that was killed while it was being created leaves only a staging directory."""
        if not self.path.is_dir() or any(not x.name.startswith(STAGING_PREFIX) for x in self.path.iterdir()):
            reject_existing(self.path)

    def lock(self) -> None:
        """The system releases the lock when the process dies, however it dies."""
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(f"{self.path}: another process is training this run") from None
        except (OSError, NotImplementedError) as error:
            raise InputError(f"{self.state_directory}: cannot be locked: {error}") from error

    def close(self) -> None:
        self._lock.release()

    def check_config(self, config: RunConfig, differences: Sequence[str] = ()) -> None:
        """Raise if `config` is not the stored one, or if there are further `differences`."""
        if self.stored_config and (
            differences := [*differences, *list_differences(config, self.stored_config)]
        ):
            raise InputError(f"{self.path}: cannot resume, as it was started with {'; '.join(differences)}")

    def open(self, config: RunConfig, layout: Layout) -> None:
        """Create the directory, or check that it was created with this configuration."""
        if not (stored := self.stored_config):
            self._reject_other_files()
            # The run appears by one rename, which fails if another process has created it meanwhile.
            with stage_output(self.state_directory) as staging_path:
                serialisation.write_json(staging_path / CONFIG_FILE, config.model_dump(mode="json"))
                if self.transforms:
                    save_transforms(staging_path / TRANSFORMS_FILE, self.transforms)
            self.lock()
            return
        # An earlier release may have prepared the same scans differently, so its digest is not decisive.
        is_same_data = config.data_digest == stored.data_digest
        is_accepted = is_same_data or (self._is_migrated and self._matches_fingerprints(layout))
        self.check_config(config, [] if is_accepted else ["other scans"])
        if self._is_migrated:
            _logger.warning(
                f"{self.path}: was started by an earlier release, so validation may include slices that it "
                "has trained on." + ("" if is_same_data else " Check that these are the scans that it had.")
            )
            serialisation.write_json(self._config_path, config.model_dump(mode="json"))
        for directory in (self.path, self.state_directory):
            clear_drafts(directory)

    def _matches_fingerprints(self, layout: Layout) -> bool:
        """False if the stored model's statistics show that it was trained on other scans than `layout`'s."""
        stored_channels = self.stored_spec.layout.channels if self.stored_spec else ()
        pairs = [
            (x.fingerprint, y.fingerprint) for x, y in zip(stored_channels, layout.channels, strict=False)
        ]
        return all(
            np.allclose(
                old.percentiles + old.peaks, new.percentiles + new.peaks, 0, _MAX_DRIFT * old.peaks[1]
            )
            for old, new in pairs
            if old and new
        )

    def save_state(self, optimiser: Optimiser, state: TrainingState) -> None:
        serialisation.write_tensors(
            self._state_path, optimiser.get_state(), {"record": json.dumps(asdict(state))}
        )

    def restore_state(self, optimiser: Optimiser) -> TrainingState:
        if not self._state_path.exists():
            return TrainingState()
        tensors, metadata = serialisation.read_tensors(self._state_path)
        stored_shapes, shapes = (
            {name: x.shape for name, x in state.items() if name.startswith("weights/")}
            for state in (tensors, optimiser.get_state())
        )
        if shapes != stored_shapes:
            raise InputError(
                f"{self.path}: cannot resume, as it was started with a network of other weight shapes"
            )
        with serialisation.wrap_damage_errors(self._state_path):
            optimiser.restore_state(tensors)
            return TrainingState(**json.loads(metadata["record"]))
