"""The parts of the task that denoises scans without a target."""
