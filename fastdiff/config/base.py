"""The base class of every configuration, and the conversion of its errors to one-line messages."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fastdiff.errors import InputError

Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def replace(self, **changes: object) -> Self:
        """A validated copy with `changes` applied."""
        return type(self)(**dict(self) | changes)


_Config = TypeVar("_Config", bound=Config)
_Value = TypeVar("_Value")


def format_validation_error(error: ValidationError) -> str:
    """The first error, with the name of its field."""
    first = error.errors()[0]
    if cause := first.get("ctx", {}).get("error"):
        return str(cause)
    message = first["msg"].replace("Input should be", "expected").lower()
    value = first["input"]
    suffix = f", got {value!r}" if isinstance(value, str | int | float) else ""
    return f"{'.'.join(map(str, first['loc']))}: {message}{suffix}"


def validate_options(cls: type[_Config], keywords: Mapping[str, Any]) -> _Config:
    """Validate a caller's keywords. None selects the default, and NumPy scalars are accepted."""
    values = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in keywords.items()
        if value is not None
    }
    try:
        return cls.model_validate(values, strict=True)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None


def get_choice(parameter: str, name: str, choices: Mapping[str, _Value]) -> _Value:
    if not isinstance(name, str) or name not in choices:
        raise InputError(f"{parameter}: expected one of {', '.join(choices)}; got {name!r}")
    return choices[name]
