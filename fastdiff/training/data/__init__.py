"""From training scans to batches."""
