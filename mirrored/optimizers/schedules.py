"""Learning rates that follow the step count."""

from collections.abc import Mapping
from typing import Any

from mirrored.serialization import Catalog, Configurable, custom_object_scope, serialize

__all__ = ["LearningRateSchedule", "deserialize", "serialize"]

catalog: Catalog["LearningRateSchedule"] = Catalog("learning rate schedule")


class LearningRateSchedule(Configurable):
    """Subclass it with a `__call__(step)` written in `ops`. It is traced, and steps count from 0."""

    def __call__(self, step: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__(step)`.")


def deserialize(config: Any, custom_objects: Mapping[str, Any] | None = None) -> LearningRateSchedule:
    with custom_object_scope(custom_objects):
        return catalog.get(config)
