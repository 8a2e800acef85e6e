"""What calls to layers share: the `training` flag, added losses, and the wording of their errors."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from mirrored import tree
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import current_trace
from mirrored.layers.ids import EXACT_UP_TO

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    """A layer's call that is in progress."""

    training: bool | None
    largest_id: Callable[[], float]  # the largest id that any layer under the outermost call looks up
    layer: Any = None

    def has_ids_beyond(self, dtype: str) -> bool:
        """Whether the model looks up ids that this float dtype cannot represent exactly."""
        return self.largest_id() > EXACT_UP_TO[dtype]


enclosing_call: ContextVar[Call | None] = ContextVar("enclosing_call", default=None)
# While a file loads: the size of its largest array, so that a bad config cannot allocate a larger weight.
weight_limit: ContextVar[int | None] = ContextVar("weight_limit", default=None)

_eager_losses: MutableMapping[Any, list[Tensor]] = WeakKeyDictionary()


def current_layer_name() -> str:
    """The name of the innermost layer that is being called, or "" if there is none."""
    call = enclosing_call.get()
    return call.layer.name if call and call.layer is not None else ""


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable for the duration of a `with` block."""
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)


def added_losses() -> MutableMapping[Any, list[Tensor]]:
    """What each layer gave to `add_loss`. Traced losses stay with their trace, and go when it does."""
    trace = current_trace()
    return _eager_losses if trace is None or trace.is_immediate else trace.notes.setdefault(added_losses, {})


@contextmanager
def blaming(layer: Any, inputs: Any) -> Iterator[None]:
    """Prefix an error's message with the name and input shapes of the innermost layer that it came from."""
    try:
        yield
    except (ValueError, TypeError, IndexError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str) and not hasattr(error, "layer_name"):
            shapes = tree.map_structure(lambda leaf: getattr(leaf, "shape", leaf), inputs)
            where = f"Layer {layer.name!r} ({type(layer).__name__}), on input of shape {shapes}"
            error.args = (f"{where}: {error.args[0]}",)
            vars(error)["layer_name"] = layer.name
        raise
