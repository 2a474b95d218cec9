"""TIFF through tifffile, with the axes and calibration of ImageJ and OME."""
