"""Units of length, as headers spell them."""

# The first spelling is the one that is written.
_SPELLINGS = {
    1.0: ("mm", "millimeter", "millimetre"),
    1e-3: ("um", "µm", "μm", "\udcb5m", "\\u00b5m", "micron", "micrometer", "micrometre"),
    1e-6: ("nm", "nanometer", "nanometre"),
    1e-7: ("angstrom", "å", "\\u00c5"),
    10.0: ("cm", "centimeter", "centimetre"),
    1000.0: ("m", "meter", "metre"),
    25.4: ("inch", "in", "inche"),
}


def parse_length_unit(unit: str) -> float | None:
    """The length of a unit, or None if it is no known length."""
    name = unit.strip().lower().removesuffix("s")
    return next((length for length, names in _SPELLINGS.items() if name in names and unit != "ms"), None)


def get_unit_name(length: float) -> str:
    return _SPELLINGS[length][0]
