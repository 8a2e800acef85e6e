"""Calls of layers and models outside a step, on a machine with GPUs.

A layer whose Python has no side effects is compiled to one program for each shape. Any other runs its Python on every
call, and the layers and ops inside it go to the GPU one by one.
"""

import math
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mirrored import config, tree
from mirrored.backends.base import Workspace
from mirrored.devices.device import Placement
from mirrored.devices.memory import caches
from mirrored.graph import dtypes
from mirrored.graph.control.unrolling import with_unrolling_fallback
from mirrored.graph.subgraph import all_nodes
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import Trace, active_trace, tracing
from mirrored.layers.arguments import Arguments
from mirrored.layers.context import added_losses, enclosing_call, setting
from mirrored.layers.ids import EXACT_UP_TO
from mirrored.layers.layer import Layer
from mirrored.runtime import offloading
from mirrored.runtime.device_tensor import ResultPool, from_dlpack, gpus_of, is_on_gpu, write_input
from mirrored.runtime.function import Function
from mirrored.runtime.storage import Storage
from mirrored.training.assumptions import Assumptions
from mirrored.training.checks.sizes import check_sizes
from mirrored.training.functions.purity import pure_functions
from mirrored.training.loop.interrupts import InterruptGuard
from mirrored.training.steps import Trainable

_MOST_VARIANTS = 64
_MOST_LIGHT_VARIANTS = 8  # after this many shapes, cheap calls are no longer compiled
_MOST_CHANGES = 8  # after the Python values that a layer reads change this often, stop compiling it
_CONSTANTS = type(None), bool, int, float, str
_READY_DTYPES = frozenset(map(np.dtype, ("bool", "uint8", "int32", "int64", "float16", "float32")))

_Call = Callable[[], Any]


def call_layer(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the result of `layer._run`, from a compiled program where that is possible and faster."""
    if not offloading.may_offload():
        return layer._run(*args, **kwargs)
    run = partial(layer._run, *args, **kwargs)
    remembered, is_eager = (layer._placement, layer.run_eagerly) if isinstance(layer, Trainable) else (None, False)
    with setting(offloading.models_placement, offloading.models_placement.get() or remembered):
        if is_eager or ((chosen := offloading.chosen_placement()) and not offloading.is_gpu(chosen)):
            return _on_host(run)
        layers = layer._flatten_layers()
        is_ordinary = type(layer)._run is Layer._run and type(layer).__hash__ is object.__hash__
        if not (is_ordinary and layer.built and any(each._own_weights() for each in layers)):
            return run()
        programs = _by_layer().get(layer) or _by_layer().setdefault(layer, _LayerPrograms())
        finish = programs.start(_Invocation(layer, layers, args, kwargs), run)
        _by_layer()[layer] = programs  # again, since freeing memory for the program may have cleared the cache
        return finish()


def _by_layer() -> "weakref.WeakKeyDictionary[Layer, _LayerPrograms]":
    return caches().setdefault(_LayerPrograms, weakref.WeakKeyDictionary())


def _on_host(run: _Call) -> Any:
    with tracing(None):
        return run()


class _Invocation:
    """One call of a layer. Calls with equal `key`s differ only in their `inputs`. With no key it cannot be compiled."""

    def __init__(self, layer: Layer, layers: list[Layer], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.layer, self.layers, self.outer = layer, layers, enclosing_call.get()
        largest_id = self.outer.largest_id() if self.outer else max(each._largest_id for each in layers)
        arguments = Arguments(type(layer).call, *tree.map_structure(_borrowed, (args, kwargs)))
        arguments.convert(lambda: layer.compute_dtype == "float64" or largest_id > EXACT_UP_TO["float32"])
        self._arguments = arguments.args, arguments.kwargs
        leaves = tree.flatten(self._arguments)
        self.inputs = [x for x in tree.flatten(list(map(_with_companions, leaves))) if isinstance(x, Tensor)]
        self.key: Hashable = None
        is_usable = all(x.size and (gpus_of(x) or x.data is not None) for x in self.inputs)
        if self.inputs and is_usable and all(isinstance(leaf, (Tensor, *_CONSTANTS)) for leaf in leaves):
            context = self.outer and (self.outer.training,), largest_id, config.current()
            described = tree.map_structure(_described, tree.map_structure(_with_companions, self._arguments))
            self.key = tree.form(self._arguments), repr(described), context

    @property
    def whole_inputs(self) -> frozenset[int]:
        """The inputs to replicate. Only an outermost call is split: ops after an inner one need whole tensors."""
        rows = None if self.outer else self.inputs[0].shape[:1]
        return frozenset(number for number, x in enumerate(self.inputs) if not x.shape or x.shape[:1] != rows)

    def trace(self, placeholders: list[Tensor]) -> Any:
        """The outputs, each with its mask and logits, and the losses that layers add."""
        args, kwargs = _attached(self._arguments, iter(placeholders))
        outputs = self.layer._run(*args, **kwargs)
        if not all(isinstance(y, (Tensor, *_CONSTANTS)) for y in tree.flatten(outputs)):
            raise TypeError("Only tensors can come out of a program.")
        check_sizes(active_trace(), [])
        losses = [(weakref.ref(layer), terms) for layer, terms in added_losses().items()]
        return outputs, [(y.mask, y.logits) for y in tree.flatten(outputs) if isinstance(y, Tensor)], losses

    def finish(self, outputs: Any, companions: list[tuple[Any, Any]], losses: list[tuple[Any, list[Tensor]]]) -> Any:
        """Attach the masks and logits to the outputs and record the losses, as the layer's Python would have."""
        for y, pair in zip((y for y in tree.flatten(outputs) if isinstance(y, Tensor)), companions, strict=True):
            y.mask, y.logits = pair
        ledger = added_losses()
        for layer in self.layers if ledger and not self.outer else ():
            ledger.pop(layer, None)
        for owner, terms in losses:
            if (layer := owner()) is not None:
                ledger.setdefault(layer, []).extend(terms)
        return outputs


def _borrowed(leaf: Any) -> Any:
    """Wrap an array as a tensor without copying, if it needs no conversion. It is read before the call returns."""
    if type(leaf) is np.ndarray and leaf.dtype in _READY_DTYPES:
        return Tensor(leaf.shape, leaf.dtype.name, leaf)
    with suppress(BufferError, ImportError, TypeError, ValueError):  # then it goes through the host
        if is_on_gpu(leaf) and dtypes.to_numpy((tensor := from_dlpack(leaf)).dtype) in _READY_DTYPES:
            return tensor
    return leaf


def _with_companions(leaf: Any) -> Any:
    return [leaf, leaf.mask, leaf.logits] if isinstance(leaf, Tensor) else leaf


def _described(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf


def _attached(nest: Any, tensors: Iterator[Tensor]) -> Any:
    """`nest` with these in place of its tensors, and of their masks and logits."""

    def replaced(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        x = next(tensors)
        x.mask = None if leaf.mask is None else next(tensors)
        x.logits = leaf.logits and (leaf.logits[0], next(tensors))
        return x

    return tree.map_structure(replaced, nest)


@dataclass
class _Variant:
    """The cost of the calls with one key, as found by a trace, and their program."""

    multiply_adds: float
    largest_state: Storage | None
    is_early: bool  # whether the layer had seen few other shapes
    has_failed: bool = False
    function: Function | None = None
    pool: ResultPool = field(default_factory=ResultPool)

    def placement(self, invocation: _Invocation) -> Placement | None:
        """Where to run the program, or None if that is not worth it."""
        backend, homes = self.largest_state and self.largest_state.backend, list(map(gpus_of, invocation.inputs))
        chosen = offloading.chosen_placement([*homes, backend.devices if backend else None])
        if self.multiply_adds >= offloading.HEAVY:
            return chosen or offloading.default_placement()
        is_model = isinstance(invocation.layer, Trainable) and self.multiply_adds > 0
        return chosen if self.is_early and (is_model or any(homes)) else None


class _LayerPrograms:
    """The programs of one layer, with no strong reference to it. They never overlap, so they share a workspace."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._variants: OrderedDict[Hashable, _Variant | None] = OrderedDict()  # None if the Python has to run
        self._assumptions, self._changes = Assumptions(), 0
        self._state: Hashable = None
        self._functions: list[weakref.ref[types.FunctionType]] = []
        self._workspace: tuple[Placement, Workspace] | None = None

    def start(self, invocation: _Invocation, run: _Call) -> _Call:
        """Launch the program if it pays. Returns a function that gives the outputs, to call outside the lock."""
        with self._lock:
            if invocation.key is None or (variant := self._variant_for(invocation)) is None:
                return run
            placement = variant.placement(invocation)
            if not placement or not offloading.is_gpu(placement) or variant.has_failed:
                return partial(_on_host, run)
            results = self._run(variant, invocation, placement)
        return partial(invocation.finish, *results) if results else partial(_on_host, run)

    def _roots(self) -> list[Any]:
        return [function() for function in self._functions]

    def _drop_stale(self, invocation: _Invocation) -> None:
        layers = tuple((id(layer), len(layer._declared)) for layer in invocation.layers)
        if (state := (layers, self._assumptions.version(self._roots()))) != self._state:
            self._changes += any(self._variants.values())
            self._state = state
            self._variants.clear()

    def _variant_for(self, invocation: _Invocation) -> _Variant | None:
        if self._changes >= _MOST_CHANGES:
            return None
        self._drop_stale(invocation)
        if invocation.key not in self._variants:
            variant = self._new_variant(invocation)
            self._variants[invocation.key] = variant
        self._variants.move_to_end(invocation.key)
        if len(self._variants) > _MOST_VARIANTS:
            self._variants.popitem(last=False)
        return self._variants[invocation.key]

    def _new_variant(self, invocation: _Invocation) -> _Variant | None:
        if (functions := pure_functions(invocation.layer)) is None:
            return None
        self._functions = list(map(weakref.ref, functions))
        self._drop_stale(invocation)
        try:
            trace = with_unrolling_fallback(Trace, partial(self._try_tracing, invocation))
        except Exception:  # the layer reads values, or the arguments are wrong, which the eager call will report
            return None
        if not all(y.size for node in all_nodes(trace.nodes) for y in node.outputs):
            return None
        state: list[Any] = list(trace.versions)
        largest = max(state, key=lambda storage: math.prod(storage.shape), default=None)
        is_early = len(self._variants) < _MOST_LIGHT_VARIANTS
        return _Variant(offloading.total_multiply_adds(trace.nodes), largest, is_early)

    def _try_tracing(self, invocation: _Invocation, trace: Trace) -> Trace:
        with tracing(trace):
            self._trace(invocation, [trace.placeholder(x.shape, x.dtype) for x in invocation.inputs])
        return trace

    def _trace(self, invocation: _Invocation, placeholders: list[Tensor]) -> Any:
        with self._assumptions.recording(self._roots):
            return invocation.trace(placeholders)

    def _function_for(self, variant: _Variant, invocation: _Invocation, placement: Placement) -> Function:
        if variant.function is None or variant.function.placement != placement:
            workspace = self._workspace[1] if self._workspace and self._workspace[0] == placement else None
            variant.function = Function(list, placement, workspace, invocation.whole_inputs)
            variant.pool, self._workspace = ResultPool(), (placement, variant.function.workspace)
        return variant.function

    def _run(self, variant: _Variant, invocation: _Invocation, placement: Placement) -> Any:
        """Run the program. If it cannot load or a check fails, change nothing and return None, so NumPy runs."""
        try:
            function = self._function_for(variant, invocation, placement)
            with function.using(partial(self._trace, invocation)), tracing(None):
                step = function.step_for([Tensor(x.shape, x.dtype) for x in invocation.inputs])
            reserved = variant.pool.reserve(step)
        except (MemoryError, RuntimeError) as error:
            variant.has_failed, variant.function = True, None
            offloading.warn_of_fallback(f"Layer {invocation.layer.name!r}", error)
            return None
        for number, x in enumerate(invocation.inputs):
            write_input(step, number, x, number in function.whole_inputs)
        if not step.is_undisturbed:
            offloading.return_before_fork(step.state)
        with InterruptGuard() as guard:
            guard.whole(step.run)
            results = variant.pool.keep(step, reserved, lambda: None)
        offloading.return_before_fork(results)
        return None if function.faults.take() else step.pack(results)
