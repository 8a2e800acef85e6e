"""Which Keras wrote a file. Several options kept their names from one version to the next, but not their meanings."""

import re
from dataclasses import dataclass
from typing import Any, Self

from mirrored.serialization import find_custom, objects_in

_LAST_KERAS_2 = "2.15.0"


@dataclass(frozen=True)
class Origin:
    version: tuple[int, ...]
    is_standalone: bool  # the package that ended with 2.3.1, as opposed to `tf.keras`
    backend: str | None = None
    has_masks: bool = False  # whether any layer of the model can make one
    has_integers: bool = False  # whether any input or cast gives them

    @classmethod
    def of(cls, keras_version: Any, model_config: Any, backend: str | None = None) -> Self:
        """Identify the writer. With no version in the file, the key for the input's shape tells Keras 2 from 3."""
        entries = [entry for entry in objects_in(model_config) if isinstance(entry.get("config"), dict)]
        if keras_version is None:
            keras_version = _LAST_KERAS_2 if spells_as_keras_2(model_config) else "3"
        version = tuple(int(number) for number in re.findall(r"\d{1,9}", str(keras_version))[:3])
        is_standalone = version[:1] == (2,) and version < (2, 4) and "tf" not in str(keras_version)
        return cls(version, is_standalone, backend, any(map(_can_mask, entries)), any(map(_gives_integers, entries)))

    @property
    def is_keras_2(self) -> bool:
        return self.version[:1] == (2,)

    def standalone_before(self, *version: int) -> bool:
        return self.is_standalone and self.version < version


def spells_as_keras_2(model_config: Any) -> bool:
    configs = (entry.get("config") for entry in objects_in(model_config))
    return any(isinstance(config, dict) and "batch_input_shape" in config for config in configs)


def _gives_integers(entry: dict[str, Any]) -> bool:
    return "int" in str(entry["config"].get("dtype")) or entry["config"].get("function") == "cast"


def _can_mask(entry: dict[str, Any]) -> bool:
    kind = str(entry["class_name"])
    return kind == "Masking" or bool(entry["config"].get("mask_zero")) or hasattr(find_custom(kind), "compute_mask")
