"""Validated, immutable settings. This package holds data only."""
