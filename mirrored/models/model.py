"""`Model`, in its subclassed and its functional form."""

import copy
import json
import os
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Generic, Self, TypeVar, cast

from mirrored import exporting, naming, tree
from mirrored.cluster.joining import joined
from mirrored.layers.arguments import Arguments
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.operation import Operation
from mirrored.layers.symbolic import KerasTensor, symbols
from mirrored.layers.tracking import clock
from mirrored.models import configs, summary
from mirrored.models.matching import in_sorted_order, matched
from mirrored.models.network import Network, history
from mirrored.omitted import EAGER_LOOPS, omits
from mirrored.saving import describing, persistence
from mirrored.saving.persistence import FilePath
from mirrored.serialization import custom_object_scope
from mirrored.training.trainer import Trainer

T = TypeVar("T")


class _Overridable(Generic[T]):
    """A read-only property that an instance may shadow by assigning to its name, as Keras allows."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, model: Any, cls: type | None = None) -> T:
        return cast(T, self) if model is None else self._getter(model)


@catalog.add()
@omits(
    {
        "stateless_compute_loss compute_loss_and_updates": EAGER_LOOPS,
        "make_train_function make_test_function make_predict_function": "Leave it out: the first call compiles.",
        "train_function test_function predict_function": "Use `train_on_batch` and its kin.",
        "get_state_tree set_state_tree": "Use `get_weights` and `set_weights`.",
    }
)
class Model(Trainer):
    """A layer that can be trained (`compile`, `fit`), evaluated and saved.

    `Model(inputs, outputs)` makes a functional model from the layers between those symbolic tensors, each a tensor,
    list or dict. A subclass either passes those to `super().__init__`, or makes its layers there and defines `call`.

    A model does not cast its inputs to half precision. Its layers do, so tokens and labels stay exact.

    ```pycon
    >>> inputs = mirrored.Input((4,))
    >>> model = mirrored.Model(inputs, layers.Dense(2)(inputs))
    >>> model.output_shape, model.count_params()
    ((None, 2), 10)

    ```
    """

    # Constant: `compile` accepts these arguments but ignores them.
    jit_compile, steps_per_execution = True, 1

    _network: Network | None = None
    _first_dtypes: Sequence[str] = ()  # of the inputs that it was built for, which `export` declares
    _was_given_graph: bool  # as opposed to a subclass that makes one from arguments of its own
    _not_in_config: tuple[str, ...] = ("inputs", "outputs")

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        is_functional = cls is Model and (args or "inputs" in kwargs)
        model = super().__new__(Functional if is_functional else cls, *args, **kwargs)
        model._was_given_graph = bool(symbols([*args, kwargs.get("inputs")]))
        return model

    def __init__(self, inputs: Any = None, outputs: Any = None, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(name=name, **{"autocast": False} | kwargs)
        if inputs is not None or outputs is not None:
            self._network = Network(inputs, outputs)
            self.built = True

    def build(self, input_shape: Any) -> None:
        """Make every layer's weights, for inputs of this shape. The first call to the model does this too."""
        if type(self).build is Model.build:  # an override makes the weights by itself
            self.compute_output_shape(input_shape)

    def _build_for(self, arguments: Arguments) -> None:
        super()._build_for(arguments)
        self._first_dtypes = [str(x.dtype) for x in tree.flatten(arguments.first) if hasattr(x, "dtype")]

    def _build_with(self, shapes: dict[str, Any]) -> None:
        if type(self).build is Model.build:  # its layers are built as they are reached
            self._build_shapes, self.built = shapes, True
        else:
            super()._build_with(shapes)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        """Compute the outputs: a functional model runs its layers, and a subclass overrides this."""
        return super().call() if self._network is None else self._network.run(inputs, mask)

    def _infer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Infer the outputs. In `model(model.inputs)` a list is not ambiguous, even for a dict of inputs."""
        own = symbols(self._network.inputs) if self._network else []
        is_own = list(map(id, symbols(args[:1]))) == list(map(id, own))
        return super()._infer(in_sorted_order(self, args) if is_own else args, kwargs)

    def _declared_outputs(self, inputs: Any) -> Any:
        network = self._graph()
        if network is None or [x.shape[1:] for x in symbols(inputs)] != [x.shape[1:] for x in symbols(network.inputs)]:
            return super()._declared_outputs(inputs)
        matched(network.inputs, inputs)  # raises if their names do not fit
        return tree.map_structure(copy.copy, network.outputs)

    def _sublayers(self) -> list[Any]:
        in_graph = [] if self._network is None else self._network.layers
        return list(dict.fromkeys([*in_graph, *super()._sublayers()]))

    @property
    def layers(self) -> list[Layer]:
        """The layers that it holds directly. A nested model counts as one."""
        return [layer for layer in self._sublayers() if not isinstance(layer, Operation)]

    def get_layer(self, name: str | None = None, index: int | None = None) -> Layer:
        """One of `layers`, by its name or by its position."""
        layers = self.layers
        if (name is None) == (index is None):
            raise ValueError(f"`get_layer` needs either a name or an index, but got {name!r} and {index!r}.")
        for position, layer in enumerate(layers):
            if layer.name == name or index in (position, position - len(layers)):
                return layer
        names = [layer.name for layer in layers]
        raise ValueError(f"Model {self.name!r} has no layer {name or index!r}. Its layers are {names}.")

    def _graph(self) -> Network | None:
        return self._network

    def _require_graph(self) -> Network:
        if (network := self._graph()) is None:
            raise AttributeError(f"Model {self.name!r} has no symbolic inputs: it does not start with an `Input`.")
        return network

    @property
    def input(self) -> Any:
        """The symbolic input, or the list or dict of them that the model was made with."""
        return super().input if self._graph() is None else self._require_graph().inputs

    @property
    def output(self) -> Any:
        """The symbolic output, or the list or dict of them that the model was made with."""
        return super().output if self._graph() is None else self._require_graph().outputs

    @_Overridable
    def inputs(self) -> list[KerasTensor]:
        """The symbolic inputs, as a flat list."""
        return symbols(self._require_graph().inputs)

    @_Overridable
    def outputs(self) -> list[KerasTensor]:
        """The symbolic outputs, as a flat list."""
        return symbols(self._require_graph().outputs)

    @_Overridable
    def input_shape(self) -> Any:
        """The shape of `input`, or of each of several, with None for the batch and other unknown sizes."""
        return summary.shapes_of(self.input)

    @_Overridable
    def output_shape(self) -> Any:
        """The shape of `output`, or of each of several, with None for the batch and other unknown sizes."""
        return summary.shapes_of(self.output)

    @_Overridable
    def output_names(self) -> list[str]:
        """The key of each output in a dict, or else the name of its layer."""
        outputs = self._require_graph().outputs
        if isinstance(outputs, dict) and len(outputs) == len(self.outputs):
            return sorted(outputs)
        return [y.name for y in self.outputs]

    def summary(
        self,
        line_length: int | None = None,
        positions: Sequence[float] | None = None,
        print_fn: Callable[[str], Any] | None = None,
        expand_nested: bool = False,
        show_trainable: bool = False,
        layer_range: Sequence[str] | None = None,
    ) -> None:
        """Print a table of the layers, with their output shapes and parameter counts.

        - `print_fn`: called with the whole text, instead of `print`.
        - `expand_nested`: also list the layers of nested models.
        - `show_trainable`: add a column that says which layers are frozen.
        - `layer_range`: the names of the first and the last layer to list.
        - `line_length`, `positions`: ignored. Columns fit their contents.
        """
        if print_fn or joined().is_chief:
            (print_fn or print)(summary.describe(self, expand_nested, show_trainable, layer_range))

    def save(
        self, filepath: FilePath, overwrite: bool = True, zipped: bool | None = None, include_optimizer: bool = True
    ) -> None:
        """Write the architecture, weights and training state to a `.keras` or `.h5` file, atomically."""
        persistence.save_model(self, filepath, overwrite, zipped, include_optimizer)

    def save_weights(self, filepath: FilePath, overwrite: bool = True, max_shard_size: float | None = None) -> None:
        """Write the weights and training state to a `.weights.h5` file, atomically."""
        persistence.save_weights(self, filepath, overwrite, max_shard_size)

    def load_weights(self, filepath: FilePath, skip_mismatch: bool = False, by_name: bool = False) -> None:
        """Load the weights from a model or weights file of any supported format. On failure, no weight changes."""
        persistence.load_weights(self, filepath, skip_mismatch, by_name)

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "onnx",
        verbose: bool | None = None,
        input_signature: Any = None,
        opset_version: int | None = None,
    ) -> None:
        """Write the inference-mode forward pass to an ONNX file, atomically. This needs the extra `onnx`.

        `input_signature` is a list that holds the inputs, with an `InputSpec`, an `Input` or an array for each. It
        defaults to what the model declares, or was first called with. Sizes that are None stay dynamic.
        """
        exporting.export_model(self, filepath, format, verbose, input_signature, opset_version)

    def _last_symbols(self) -> Any:
        return self._network and self._network.outputs

    def __getstate__(self) -> dict[str, Any]:
        # With the calls first and in order, pickle never has to recurse along the whole graph.
        names = [layer.name for layer in self._flatten_layers()]
        return {"_pickled": (history(self._last_symbols()), next(clock), names), **super().__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In another process, layers that are added later must still come later, and get names of their own.
        _, time, names = state["_pickled"]
        deque(islice(clock, max(0, time - next(clock))), maxlen=0)
        for name in names:
            naming.reserve(name)
        super().__setstate__({key: value for key, value in state.items() if key != "_pickled"})

    def get_config(self) -> dict[str, Any]:
        if self._network is None or not self._was_given_graph:
            return super().get_config()
        return {"name": self.name, "trainable": self.trainable, **configs.network_config(self._network)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Self:
        with custom_object_scope(custom_objects):
            if "output_layers" not in config:
                return super().from_config(config)
            inputs, outputs = configs.connect(config)
        rest = {k: v for k, v in config.items() if k not in ("layers", "input_layers", "output_layers")}
        return cls(inputs=inputs, outputs=outputs, **rest)

    def to_json(self, **kwargs: Any) -> str:
        """The architecture, without weights, as JSON for `model_from_json`. `kwargs` go to `json.dumps`."""
        return json.dumps(describing.model_config(self), **kwargs)


@catalog.add()
class Functional(Model):
    """What `Model(inputs, outputs)` gives."""
