"""Default names for objects."""

import re


def snake_case(name: str) -> str:
    """As Keras spells it: `Conv2D` is `conv2d` and `ReLU` is `re_lu`."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()
