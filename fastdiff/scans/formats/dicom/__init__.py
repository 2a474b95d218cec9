"""DICOM images and segmentations. `series` is the entry point for reading and writing."""
