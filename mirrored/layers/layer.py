"""The base class of layers and models."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar, Self

from mirrored import regularizers, tree
from mirrored.graph import dtypes
from mirrored.graph.normalization import widen
from mirrored.graph.reductions import reduce
from mirrored.graph.tensor import Tensor, as_tensor
from mirrored.graph.trace import current_scope, current_trace, is_unconfined, scoped
from mirrored.layers import masks
from mirrored.layers.arguments import Arguments
from mirrored.layers.building import LayerBuilder
from mirrored.layers.context import Call, added_losses, blaming, enclosing_call, setting
from mirrored.layers.ids import EXACT_UP_TO, largest_id
from mirrored.layers.probing import probe
from mirrored.layers.symbolic import KerasTensor, LayerCall, map_shapes, symbols
from mirrored.mixed_precision import as_policy
from mirrored.naming import snake_case, unique_name
from mirrored.omitted import EAGER_LOOPS, omits
from mirrored.serialization import Catalog, find_custom, serialize
from mirrored.variables import autocast as autocast_to

catalog: Catalog["Layer"] = Catalog("layer")


@omits(
    {
        "stateless_call": EAGER_LOOPS,
        "add_metric": "Keep a `metrics.Mean` as an attribute, and call its `update_state`.",
        "add_variable": "Use `add_weight`.",
        "path": "Use `name`, with which the `path` of each of its own weights starts.",
        "compute_output_spec symbolic_call": "Use `compute_output_shape`, or call the layer on an `Input`.",
        "input_dtype": "Use `compute_dtype`.",
        "save_own_variables load_own_variables": "Files hold what `add_weight` made, so keep all state there.",
        "quantize enable_lora": "Save the model as `.keras`, and do this in Keras.",
    }
)
class Layer(LayerBuilder):
    """Base class of layers. A subclass makes its weights in `build`, and computes in `call` with `mirrored.ops`.

    `call` sees the whole batch, however many devices share it. It may take `training`, `mask` and `<argument>_mask`,
    which are filled in for it. A layer that keeps the time steps in place sets `supports_masking`; one that moves them
    overrides `compute_mask`.

    Every layer takes these keyword arguments:

    - `name`: unique within a model. By default, one is generated.
    - `trainable`: false to freeze its weights.
    - `dtype`: a mixed-precision policy or its name. The default is the global policy.
    - `autocast`: whether float inputs are cast to the policy's compute dtype.
    - `activity_regularizer`: a penalty on its outputs, which is added to the loss.
    """

    supports_masking = False
    input_spec: Any = None
    # Keras options that this layer lacks, each with the values that are accepted because they turn it off.
    _unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    _input_dtype: str | None = None  # of the Input that a Sequential makes for it, if float32 will not do
    _largest_id: float = 0  # the largest integer that it looks up, which must reach it unrounded
    # Runs an eager call `(layer, args, kwargs)`, on a GPU if worthwhile. `mirrored.training` sets it.
    _call_anywhere: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        *,
        activity_regularizer: Any = None,
        trainable: bool = True,
        dtype: Any = None,
        autocast: bool = True,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if name is not None and (not isinstance(name, str) or "/" in name):
            raise ValueError(f"A layer's `name` must be a string with no '/', but got {name!r}.")
        self.name = name or unique_name(snake_case(type(self).__name__))
        self.activity_regularizer = regularizers.get(activity_regularizer)
        self.dtype_policy = as_policy(dtype)
        self.autocast = autocast
        self._trainable = bool(trainable)
        self._nodes: list[LayerCall] = []
        # As the first layer of a Sequential, it may stand in for an Input.
        width = kwargs.pop("input_dim", None)
        self._input_shape = kwargs.pop("input_shape", None if width is None else (width,))
        self._refuse(kwargs)
        if type(self).compute_mask is not Layer.compute_mask:
            self.supports_masking = True

    def _refuse(self, options: dict[str, Any]) -> None:
        for option, value in options.items():
            if option not in self._unsupported:
                raise ValueError(f"{type(self).__name__} has no argument `{option}`, but got {value!r} for it.")
            if value not in self._unsupported[option]:
                raise ValueError(
                    f"{type(self).__name__} does not support `{option}={value!r}`. "
                    "Leave it out, or write a subclass that does this with `mirrored.ops`."
                )

    @property
    def compute_dtype(self) -> str:
        """The dtype of its computations and outputs, which is 16-bit under a mixed policy."""
        return self.dtype_policy.compute_dtype

    @property
    def variable_dtype(self) -> str:
        """The dtype of its weights."""
        return self.dtype_policy.variable_dtype

    @property
    def dtype(self) -> str:
        """The same as `variable_dtype`."""
        return self.variable_dtype

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs. Subclasses define this; to use a layer, call the layer itself."""
        raise NotImplementedError(f"{type(self).__name__} needs a `call` method that computes its outputs.")

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """The mask of the outputs, given that of the inputs."""
        return previous_mask if self.supports_masking else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run on arrays or tensors. On symbolic tensors, add a node to their graph."""
        if "_nodes" not in vars(self):
            raise RuntimeError(f"{type(self).__name__}.__init__ must call `super().__init__()`.")
        if not symbols((args, kwargs)):
            return Layer._call_anywhere(self, args, kwargs) if is_unconfined() else self._run(*args, **kwargs)
        outputs = self._infer(args, kwargs)
        self._nodes.append(LayerCall(self, args, kwargs, outputs))
        return outputs

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments, outer = Arguments(type(self).call, args, kwargs), enclosing_call.get()
        if outer is None and (ledger := added_losses()):
            for layer in self._flatten_layers():
                ledger.pop(layer, None)
        largest = outer.largest_id if outer else cache(partial(largest_id, self))
        call = Call(_pass_training(arguments, outer), largest, self)
        arguments.convert(lambda: self.compute_dtype == "float64" or call.has_ids_beyond("float32"))
        if self.autocast:
            self._cast_inputs(arguments, call)
        inputs = arguments.first
        weights_dtype = None if self.compute_dtype == self.variable_dtype else self.compute_dtype
        path = f"{current_scope.get()}/{self.name}".lstrip("/")
        with blaming(self, inputs), setting(enclosing_call, call), autocast_to(weights_dtype), scoped(path):
            self._prepare(arguments)
            mask = masks.pass_masks(arguments)
            outputs = self.call(*arguments.args, **arguments.kwargs)
            if self.activity_regularizer is not None:
                self._penalize(outputs)
            if self.supports_masking and not self._has_own_masks(outputs, inputs):
                outputs = masks.with_masks(outputs, self.compute_mask(inputs, mask))
        return outputs

    def _cast_inputs(self, arguments: Arguments, call: Call) -> None:
        """Give floats the compute dtype, except where that could round ids on their way to a lookup."""
        given, dtype = arguments.float_dtypes(), self.compute_dtype
        sources = given - {dtype}
        wider = {source for source in sources if EXACT_UP_TO[source] > EXACT_UP_TO[dtype]}
        if wider and call.has_ids_beyond(dtype):
            has_lookup = largest_id(self) > EXACT_UP_TO[dtype]
            if has_lookup or (dtype not in given and self._is_stateless()):
                sources -= wider
        if sources:
            arguments.cast(sources, dtype)

    def _is_stateless(self) -> bool:
        """Whether it has no weights and will build none, so that it may only be passing ids along."""
        return type(self).build is Layer.build and not self._declared and not self._sublayers()

    @staticmethod
    def _has_own_masks(outputs: Any, inputs: Any) -> bool:
        """Whether nested layers have masked every output already."""
        passed_on = set(map(id, tree.flatten(inputs)))
        return all(masks.masks_of(y) is not None and id(y) not in passed_on for y in tree.flatten(outputs))

    def _prepare(self, arguments: Arguments) -> None:
        """Check the inputs, and build for them if this is the first call."""
        if self.input_spec is not None:
            specs, inputs = tree.flatten(self.input_spec), tree.flatten(arguments.first)
            if len(specs) != len(inputs):
                raise ValueError(f"expected {len(specs)} input tensor(s), but got {len(inputs)}.")
            for spec, x in zip(specs, inputs, strict=True):
                spec.check(x)
        if not self.built and not self._building:
            self._build_for(arguments)

    def _infer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = Arguments(type(self).call, args, kwargs)
        with blaming(self, arguments.first):
            self._prepare(arguments)
        try:
            return self._probe(args, kwargs)
        except ValueError:
            # Tracing failed at every sample size, so fall back on the layer's own `compute_output_shape`.
            all_known = all(None not in x.shape[1:] for x in symbols(args))
            if all_known or (outputs := self._declared_outputs(arguments.first)) is None:
                raise
            return outputs

    def _probe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return probe(self._run, args, kwargs, list(self._arguments.values()), thorough=not self._declares_shape())

    def _declares_shape(self) -> bool:
        return type(self).compute_output_shape is not Layer.compute_output_shape

    def _declared_outputs(self, inputs: Any) -> Any:
        """Its symbolic outputs, if it knows them without tracing."""
        if not self._declares_shape():
            return None
        shapes = self.compute_output_shape(tree.map_structure(lambda x: getattr(x, "shape", None), inputs))
        return map_shapes(lambda shape: KerasTensor(shape, self.compute_dtype), shapes)

    def compute_output_shape(self, input_shape: Any, *other_shapes: Any) -> Any:
        """The shape of the outputs for inputs of this shape. It builds the layer if need be."""
        args = tuple(map_shapes(KerasTensor, shape) for shape in (input_shape, *other_shapes))
        self._prepare(Arguments(type(self).call, args, {}))
        return tree.map_structure(lambda y: y.shape, self._probe(args, {}))

    @property
    def input(self) -> Any:
        """The symbolic input of its first call."""
        inputs = self._first_node().inputs or symbols(self.output)
        return inputs[0] if len(inputs) == 1 else inputs

    @property
    def output(self) -> Any:
        """The symbolic output of its first call."""
        return self._first_node().outputs

    def _first_node(self) -> LayerCall:
        if not self._nodes:
            raise AttributeError(f"Layer {self.name!r} has not been called on a symbolic `Input` yet.")
        return self._nodes[0]

    def add_loss(self, loss: Any) -> None:
        """Add a term to the training loss, from inside `call`. A tensor that is not a scalar is summed."""
        if symbols(loss) or callable(loss):
            raise ValueError("`add_loss` takes a tensor, and belongs in the `call` of a layer.")
        terms = [reduce("sum", widen(as_tensor(term))) for term in tree.flatten(loss)]
        if (trace := current_trace()) and trace.outer:
            trace.discard(
                RuntimeError("`add_loss` cannot be called in a `while_loop`. Carry the loss, and add it after.")
            )
        added_losses().setdefault(self, []).extend(terms)

    def _penalize(self, outputs: Any) -> None:
        for y in tree.flatten(outputs):
            if isinstance(y, Tensor) and dtypes.is_float(y.dtype):
                self.add_loss(self.activity_regularizer(widen(y)) / (max(len(y), 1) if y.ndim else 1))

    @property
    def losses(self) -> list[Tensor]:
        """The `add_loss` terms of its last call, including nested layers', then the weight regularization terms."""
        ledger = added_losses()
        added = [loss for layer in self._flatten_layers() for loss in ledger.get(layer, ())] if ledger else []
        regularized = [w for w in self.trainable_weights if w.regularizer is not None]
        with autocast_to(None):
            return added + [as_tensor(w.regularizer(widen(w.value))) for w in regularized]

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, ready for JSON."""
        config = super().get_config()
        common = {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}
        taken = inspect.signature(type(self).__init__).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
        config |= {key: value for key, value in common.items() if takes_any or key in taken or key in config}
        if "autocast" not in self._arguments:
            config.pop("autocast", None)
        if self.activity_regularizer is None:
            config.pop("activity_regularizer", None)
        return serialize(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Make a layer from the result of `get_config`, deserializing any arguments that were layers."""
        return cls(**{key: _revived(value) for key, value in config.items()})

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={getattr(self, 'name', None)!r} built={self.built}>"


def _pass_training(arguments: Arguments, outer: Call | None) -> bool | None:
    """Resolve `training`: the caller's, else the enclosing call's, else the default. Pass it if `call` takes it."""
    choices = (arguments["training"], outer.training if outer else None, arguments.defaults.get("training"))
    training = next((choice for choice in choices if choice is not None), None)
    if "training" in arguments.defaults:
        arguments["training"] = training
    else:
        arguments.kwargs.pop("training", None)
    return training


def layer_class(name: str) -> type[Layer] | None:
    """The user's or the built-in layer class of this name, if there is one."""
    try:
        found = find_custom(name) or catalog.find(name)
    except ValueError:
        return None
    return found if isinstance(found, type) and issubclass(found, Layer) else None


def _revived(value: Any) -> Any:
    if isinstance(value, list):
        return [_revived(item) for item in value]
    is_layer = isinstance(value, dict) and layer_class(str(value.get("class_name")))
    return catalog.get(value) if is_layer else value
