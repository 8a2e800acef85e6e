"""The base of Keras's layers."""

from typing import Any


class BackendLayer:
    def _trace_dependencies(self: Any) -> list[Any]:
        """What `mirrored.function` watches for changes, in place of all of Keras's bookkeeping.

        That is which weights train, the public numbers and strings of each layer, and where a model runs.
        """
        settings = [
            (id(layer), layer.trainable, [x for name, x in vars(layer).items() if _is_setting(name, x)])
            for layer in self._flatten_layers()
        ]
        weights = [(id(weight), weight.trainable) for weight in self.weights]
        return [repr((settings, weights)), getattr(self, "_runner", None)]


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | float | str) and not name.startswith(("_", "stop_"))
