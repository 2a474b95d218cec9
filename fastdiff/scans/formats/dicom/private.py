"""The private tags that a result keeps, because SUV and diffusion analysis need them."""

from copy import copy

from pydicom import Dataset

_GROUP, _CREATOR, _ACQUISITION_OFFSET = 0x0009, "FASTDIFF", 0x01
# Element offsets by group and private creator. None depends on the stored pixel values.
_QUANTITATIVE_TAGS = {
    # PET: Philips' factors from rescaled counts to SUV and to Bq/ml; the time of decay correction.
    (0x7053, "PHILIPS PET PRIVATE GROUP"): (0x00, 0x09),
    (0x7053, ""): (0x00, 0x09),  # anonymisers often keep the factors without their creator
    (0x0009, "GEMS_PETD_01"): (0x0D,),
    (0x0071, "SIEMENS MED PT"): (0x22,),
    # Diffusion MR: the b-value, gradient direction and b-matrix.
    (0x0019, "SIEMENS MR HEADER"): (0x0C, 0x0E, 0x27),
    (0x0043, "GEMS_PARM_01"): (0x39,),
    (0x0019, "GEMS_ACQU_01"): (0xBB, 0xBC, 0xBD),
    (0x2001, "PHILIPS IMAGING DD 001"): (0x03,),
    (0x2005, "PHILIPS MR IMAGING DD 001"): (0xB0, 0xB1, 0xB2),
    (_GROUP, _CREATOR): (_ACQUISITION_OFFSET,),
}
# In the enhanced classes, dciodvfy accepts these only while ImageType is ORIGINAL.
_ACQUISITION_KEYWORDS = (
    *("PulseSequenceName", "MRAcquisitionType", "EchoPulseSequence", "MultipleSpinEcho"),
    *("MultiPlanarExcitation", "PhaseContrast", "VelocityEncodingAcquisitionSequence"),
    *("TimeOfFlightContrast", "ArterialSpinLabelingContrast", "SteadyStatePulseSequence"),
    *("EchoPlanarPulseSequence", "SaturationRecovery", "SpectrallySelectedSuppression"),
    *("OversamplingPhase", "GeometryOfKSpaceTraversal", "RectilinearPhaseEncodeReordering"),
    *("SegmentedKSpaceTraversal", "CoverageOfKSpace", "NumberOfKSpaceTrajectories"),
    *("BulkMotionCompensationTechnique", "BulkMotionSignalSource"),
    *("CardiacRRIntervalSpecified", "IntervalsAcquired", "IntervalsRejected"),
)
_CANDIDATES = {(group, offset) for (group, _), offsets in _QUANTITATIVE_TAGS.items() for offset in offsets}


def remove_unused_private_tags(dataset: Dataset) -> None:
    """Private tags take most of a long series' header memory. Only the candidates' creators are parsed."""
    private_tags = {tag for tag in dataset.keys() if tag.is_private}  # noqa: SIM118 (iterating parses them)
    for tag in list(private_tags):
        offset = tag.element & 0xFF
        if tag.element >= 0x1000 and (tag.group, offset) in _CANDIDATES:
            creator = dataset.get(tag.private_creator)
            name = str(creator.value).strip().upper() if creator is not None else ""
            if offset in _QUANTITATIVE_TAGS.get((tag.group, name), ()):
                private_tags -= {tag, tag.private_creator}
    for tag in private_tags:
        del dataset[tag]


def copy_private_tags(source: Dataset, header: Dataset) -> None:
    """Copy the private tags that `remove_unused_private_tags` left in `source`."""
    for element in source:
        if element.is_private:
            header.add(copy(element))


def move_acquisition_attributes(header: Dataset) -> None:
    """Move what a derived enhanced image may not state into a private sequence.

    dcm2niix still reads it there, and needs MRAcquisitionType to give a result its source's voxel order.
    """
    moved = Dataset()
    for keyword in _ACQUISITION_KEYWORDS:
        if keyword in header:
            moved.add(header[keyword])
            del header[keyword]
    if moved:
        header.private_block(_GROUP, _CREATOR, create=True).add_new(_ACQUISITION_OFFSET, "SQ", [moved])
