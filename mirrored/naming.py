"""Default names for objects: `dense`, `dense_1`, `dense_2`..."""

import re
from collections import Counter

_used: Counter[str] = Counter()


def snake_case(name: str) -> str:
    """As Keras spells it: `Conv2D` is `conv2d` and `ReLU` is `re_lu`."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def unique_name(stem: str) -> str:
    count = _used[stem]
    _used[stem] += 1
    return f"{stem}_{count}" if count else stem


def reserve(name: str) -> None:
    """Keep automatic names from colliding with this one, so that new layers can be added to a loaded model."""
    match = re.fullmatch(r"(.+)_(\d{1,9})", name)
    stem, count = (match[1], int(match[2])) if match else (name, 0)
    _used[stem] = max(_used[stem], count + 1)


def reset_names() -> None:
    _used.clear()
