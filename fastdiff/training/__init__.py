"""One trainer for every task: the step, validation, calibration and resuming."""
