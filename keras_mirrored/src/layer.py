"""The mixin that Keras adds to the bases of its `Layer`."""

from typing import Any


class BackendLayer:
    def _trace_dependencies(self: Any) -> list[Any]:
        """The values whose change makes `mirrored.function` trace again, without Keras's internal bookkeeping.

        They are which weights are trainable, each layer's public numbers and strings, and where a model runs.
        """
        settings = [
            (id(layer), layer.trainable, [x for name, x in vars(layer).items() if _is_setting(name, x)])
            for layer in self._flatten_layers()
        ]
        weights = [(id(weight), weight.trainable) for weight in self.weights]
        return [repr((settings, weights)), getattr(self, "_runner", None)]


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | float | str) and not name.startswith(("_", "stop_"))
