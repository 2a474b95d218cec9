"""The names of a case's scans and arrays."""

TARGET, COARSE = "target", "coarse"
VALID = "valid"  # the voxels that count in the loss and in validation


def list_input_roles(count: int) -> list[str]:
    return ["input"] if count == 1 else [f"input {number + 1}" for number in range(count)]
