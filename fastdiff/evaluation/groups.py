"""Groups of labels that are scored as one structure, such as a whole tumour."""

import re
from collections.abc import Iterable, Mapping, Sequence

from fastdiff.errors import InputError

Groups = dict[str, list[int]]
GroupsLike = str | Sequence[str] | Mapping[str, int | Iterable[int]]


def is_label_value(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+", text))


def parse_groups(specification: GroupsLike | None) -> Groups:
    """From "NAME=1,4", a list of those, or {"NAME": [1, 4]}."""
    texts: Sequence[object]
    if isinstance(specification, Mapping):
        listed = {
            n: v if isinstance(v, Iterable) and not isinstance(v, str) else [v]
            for n, v in specification.items()
        }
        texts = [f"{name}={','.join(map(str, values))}" for name, values in listed.items()]
    else:
        texts = (
            specification
            if isinstance(specification, list | tuple)
            else []
            if specification is None
            else [specification]
        )

    groups: Groups = {}
    for text in texts:
        name, _, numbers = (part.strip() for part in str(text).rpartition("="))
        values = [value.strip() for value in numbers.split(",")]
        if not name or not all(map(is_label_value, values)):
            raise InputError(f"label: expected a name and whole numbers, as in core=1,4; got {text!r}")
        if is_label_value(name) or name in groups:
            raise InputError(f"label: expected a unique, non-numeric name; got {text!r}")
        groups[name] = sorted(set(map(int, values)))
        if 0 in groups[name]:
            raise InputError(f"label: 0 is the background, which is not scored; got {text!r}")
    return groups
