"""A model that is a plain stack of layers."""

from collections.abc import Iterable
from typing import Any, Self

from mirrored.layers.arguments import Arguments, parameters
from mirrored.layers.inputs import InputLayer
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.masks import with_masks
from mirrored.layers.probing import declared_shape
from mirrored.layers.strings import STRING
from mirrored.layers.symbolic import KerasTensor, is_shape, map_shapes
from mirrored.models import configs
from mirrored.models.matching import conform
from mirrored.models.model import Model
from mirrored.models.network import Network
from mirrored.serialization import custom_object_scope, reviving, with_shared_layers


@catalog.add()
class Sequential(Model):
    """A model that feeds each layer's output to the next.

    If the first of `layers` is an `Input`, the others are built as they are added. Otherwise the first call builds
    them.
    """

    _not_in_config = ("inputs", "outputs", "layers")

    def __init__(
        self,
        layers: Iterable[Any] | None = None,
        trainable: bool = True,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, trainable=trainable, **kwargs)
        self._stack: list[Layer] = []
        self._symbols: list[Any] = []  # once the input is known: it, then the output of each layer
        self._has_declared_input = False
        for layer in layers or ():
            self.add(layer)

    def add(self, layer: Layer | KerasTensor) -> None:
        """Append a layer. The first may be an `Input`."""
        if isinstance(layer, KerasTensor) and layer.node and isinstance(layer.node.layer, InputLayer):
            layer = layer.node.layer
        if not isinstance(layer, Layer) and any(cls.__module__.startswith("keras.") for cls in type(layer).__mro__):
            raise ValueError(
                f"{layer!r} is Keras's, but this Sequential holds `mirrored.layers`. Import the layers from there, or "
                "build the whole model in Keras after `mirrored.set_as_keras_backend()`."
            )
        if not isinstance(layer, Layer):
            raise ValueError(f"A Sequential holds layers, but got {layer!r}.")
        if isinstance(layer, InputLayer):
            if self._stack or self._symbols:
                raise ValueError(f"Only the first layer of {self.name!r} can be an Input.")
            self._symbols, self._has_declared_input, self.built = [layer.output], True, True
            return
        if any(other.name == layer.name and other is not layer for other in self._stack):
            raise ValueError(f"Model {self.name!r} has a layer called {layer.name!r} already.")
        if not self._stack and not self._symbols:
            self._input_dtype = layer._input_dtype
            if layer._input_shape is not None:
                self.add(InputLayer(layer._input_shape, dtype=self._input_dtype))
            elif isinstance(layer, Model) and layer._graph() and isinstance(layer.input, KerasTensor):
                self.add(InputLayer(batch_shape=layer.input.shape, dtype=layer.input.dtype))
        if self._symbols:
            self._symbols.append(layer(self._symbols[-1]))
        self._stack.append(layer)
        self.built = bool(self._symbols)

    def pop(self) -> Layer:
        """Remove the last layer, and return it."""
        if not self._stack:
            raise ValueError(f"Model {self.name!r} has no layer to pop.")
        del self._symbols[len(self._stack) :]
        return self._stack.pop()

    def build(self, input_shape: Any = None) -> None:
        if input_shape is None:
            raise ValueError(f"Model {self.name!r} has no Input, so `build` needs the shape of a batch.")
        if is_shape(input_shape):
            self._connect(InputLayer(batch_shape=input_shape, dtype=self._input_dtype).output)
        else:
            self._infer((map_shapes(KerasTensor, input_shape),), {})

    def _build_for(self, arguments: Arguments) -> None:
        x = arguments.first
        if (shape := declared_shape(x)) is not None and x.mask is None:
            try:  # prefer a float Input, since later batches may hold floats even if this one does not
                self._connect(InputLayer(shape[1:], dtype=x.dtype if x.dtype == STRING else self._input_dtype).output)
            except TypeError:  # a layer needs integers, to index with
                self._connect(InputLayer(shape[1:], dtype=x.dtype).output)
        self.built = True

    def _connect(self, x: KerasTensor) -> None:
        chain = [x]
        for layer in self._stack:
            chain.append(layer(chain[-1]))
        self._symbols = chain

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        """Apply the layers to `inputs`, in order."""
        x = conform(self._symbols[0], inputs, mask)[0] if self._has_declared_input else with_masks(inputs, mask)
        for layer in self._stack:
            x = layer(x)
        return x

    def _sublayers(self) -> list[Any]:
        return list(dict.fromkeys([*self._stack, *super()._sublayers()]))

    def _graph(self) -> Network | None:
        return Network(self._symbols[0], self._symbols[-1]) if self._symbols else None

    def _last_symbols(self) -> Any:
        return self._symbols[-1:]

    def get_config(self) -> dict[str, Any]:
        if "layers" not in parameters(type(self).__init__):  # a subclass that makes its own stack
            return super().get_config()
        start = [x.node.layer for x in self._symbols[:1]]
        entries = with_shared_layers(lambda: [configs.layer_entry(layer) for layer in start + self._stack])
        return {"name": self.name, "trainable": self.trainable, "layers": entries}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Self:
        if "layers" not in config:
            return super().from_config(config, custom_objects)
        with custom_object_scope(custom_objects), reviving():
            layers = [configs.entry_layer(entry) for entry in config["layers"]]
        model = cls(layers, trainable=config.get("trainable", True), name=config.get("name"))
        if not model.built and config.get("build_input_shape"):
            model.build(map_shapes(tuple, config["build_input_shape"]))
        return model
