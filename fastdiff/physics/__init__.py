"""Models of how scans are measured: noise, slice profiles, and the errors of segmentation tools."""
