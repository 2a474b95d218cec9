"""Readers and writers. `scans.io` imports each module, and therefore its library, on first use."""
