"""Calling a compiled function: choosing its step, running it, and reporting what went wrong on the devices."""

import functools
import inspect
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from typing import Any, overload

from mirrored import tree
from mirrored.backends import backend_for
from mirrored.backends.base import Workspace
from mirrored.devices.device import Placement, placement_in_force
from mirrored.graph.tensor import Tensor, as_tensor
from mirrored.graph.trace import current_trace
from mirrored.layers.context import enclosing_call
from mirrored.layers.symbolic import symbols
from mirrored.runtime.device_tensor import ResultPool, is_resident, write_input
from mirrored.runtime.faults import StepOutcome
from mirrored.runtime.function import Function
from mirrored.runtime.step import Step
from mirrored.training.checks.finite_state import NOT_FINITE
from mirrored.training.checks.replay import first_cause
from mirrored.training.functions.arguments import CallArguments
from mirrored.training.functions.variant import Variant, call
from mirrored.training.loop import lockstep
from mirrored.training.loop.interrupts import InterruptGuard

_MOST_VARIANTS = 32
_MANY_TRACES = 10

Body = Callable[..., Any]


@overload
def function(f: Body, *, whole: str | Collection[str] = ()) -> Body: ...
@overload
def function(f: None = None, *, whole: str | Collection[str] = ()) -> Callable[[Body], Body]: ...
def function(f: Body | None = None, *, whole: str | Collection[str] = ()) -> Any:
    """Compile a function of tensors, like `tf.function` or `jax.jit`. Use it as a decorator.

    `f` runs under the strategy or device in force at each call. It may use models, variables, `GradientTape` and
    optimizers, so it can be the step of your own training loop. Its Python code runs only while it is traced, as for
    new shapes, and the compiled programs are cached.

    - Axis 0 of each array argument is the batch, which is split across the replicas.
    - `whole` names the parameters that are not batches, such as a table or a learning rate. Every replica gets all of
      such an argument, and a Python number passed for it becomes a tensor.
    - Any other argument is a constant, so each new value needs a new trace.

    Arguments and results may be nested in lists, tuples and dicts. Results are tensors of the whole batch, which stay
    on the devices until `np.asarray` or `float` reads them.

    ```pycon
    >>> @mirrored.function(whole="scale")
    ... def scaled_mean(x, scale):
    ...     return scale * ops.mean(x)
    >>> with mirrored.MirroredStrategy(["cpu"] * 2):
    ...     float(scaled_mean(np.arange(4.0), 2.0))
    3.0

    ```
    """
    if f is None:
        return functools.partial(function, whole=whole)
    if not callable(f):
        raise TypeError(f"`function` takes a function, but got {f!r:.60}. Give options by name: `whole=[...]`.")
    dispatcher = _Dispatcher(f, [whole] if isinstance(whole, str) else list(whole))

    @functools.wraps(f, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return dispatcher.call(f, args, kwargs)

    return compiled


class _Dispatcher:
    """The cache of one function's programs. Calls never overlap, so the programs share a workspace."""

    def __init__(self, body: Body, whole: list[str]) -> None:
        self._name = getattr(body, "__name__", type(body).__name__)
        self._signature, self._whole = inspect.signature(body), whole
        if unknown := [name for name in whole if name not in self._signature.parameters]:
            raise ValueError(
                f"`whole` must name parameters of `{self._name}`, which has {list(self._signature.parameters)}, "
                f"but got {unknown}."
            )
        self._clear()

    def _clear(self) -> None:
        self._lock = threading.RLock()
        self._variants: OrderedDict[Hashable, Variant] = OrderedDict()
        self._workspaces: weakref.WeakValueDictionary[Placement, Workspace] = weakref.WeakValueDictionary()
        self._pools: weakref.WeakKeyDictionary[Step, ResultPool] = weakref.WeakKeyDictionary()
        self._placement = placement_in_force()
        self._outcome = StepOutcome()  # of the latest call
        self._traces = 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_name", "_signature", "_whole")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._clear()

    def call(self, body: Body, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None
        if symbols([*args, *kwargs.values()]):
            return call(body, bound)
        arguments = CallArguments(bound, self._whole)
        if current_trace() or enclosing_call.get():  # inline it into the caller's trace
            return call(body, arguments.with_tensors([as_tensor(given.value) for given in arguments.inputs]))
        with self._lock:
            variant = self._variant_for(body, arguments)
            placement = self._placement = variant.placement(self._placement)
            with placement.group.together():
                tensors = arguments.tensors(variant.floats)
                compiled, step = variant.step_for(arguments, tensors, placement, self._workspace_for(placement))
                try:
                    return self._run(compiled, step, tensors)
                except ValueError as error:
                    if str(error) == NOT_FINITE and step.backend.devices[0].kind == "cpu" and placement.group.size == 1:
                        error.args = (f"{error} {_cause_of_nan(body, arguments, tensors)}".strip(),)
                    raise

    def _variant_for(self, body: Body, arguments: CallArguments) -> Variant:
        if (variant := self._variants.pop(arguments.key, None)) is None:
            self._count_trace(f"the constants among its arguments keep changing: {list(arguments.constants)}")
            variant = self._new_variant(body, arguments)
        self._variants[arguments.key] = variant
        if len(self._variants) > _MOST_VARIANTS:
            self._variants.popitem(last=False)
        if variant.refresh(arguments):
            self._count_trace("a global, a closure's variable or an attribute that it reads keeps changing")
        return variant

    def _new_variant(self, body: Body, arguments: CallArguments) -> Variant:
        """Make a variant that is dropped, with its memory, when an object among its arguments is deleted."""
        variant, forget = Variant(body), functools.partial(_forget, weakref.ref(self._variants), arguments.key)
        for value in arguments.objects.values():
            with suppress(TypeError):  # then its assumptions keep it alive, so no other object gets its id
                variant.watchers.append(weakref.ref(value, forget))
        return variant

    def _count_trace(self, cause: str) -> None:
        self._traces += 1
        if self._traces == _MANY_TRACES:
            warnings.warn(
                f"`{self._name}` has been compiled {self._traces} times, which is slow, because {cause}. "
                "Pass a number that changes as an argument that `whole` names, or keep it in a `Variable`.",
                stacklevel=5,
            )

    def _workspace_for(self, placement: Placement) -> Workspace:
        if (workspace := self._workspaces.get(placement)) is None:
            workspace = self._workspaces[placement] = Workspace(backend_for(placement.devices, placement.group))
        return workspace

    def _run(self, compiled: Function, step: Step, tensors: list[Tensor]) -> Any:
        """Run a step and return its results.

        The previous call's errors are read only after this one is prepared, so that the host and the devices overlap.
        """
        backend = step.backend
        if backend.group.size > 1:
            tensors = self._agree(compiled, step, tensors)
        pool = self._pools.setdefault(step, ResultPool())
        reserved = pool.reserve(step)
        try:
            self._outcome.raise_once()
        except ValueError as error:
            error.add_note(f"It came from the previous call of `{self._name}`. This call has not run.")
            raise
        for number, tensor in enumerate(tensors):
            write_input(step, number, tensor, number in compiled.whole_inputs)
        with InterruptGuard() as guard:
            guard.whole(functools.partial(lockstep.run, step))
        outcome = self._outcome = StepOutcome(compiled.faults)
        results, masks = step.pack(pool.keep(step, reserved, outcome.raise_if_failed))
        if backend.group.size > 1 or backend.devices[0].kind == "cpu":
            outcome.raise_once()
        for tensor, mask in zip((y for y in tree.flatten(results) if isinstance(y, Tensor)), masks, strict=True):
            tensor.mask = mask
        return results

    def _agree(self, compiled: Function, step: Step, tensors: list[Tensor]) -> list[Tensor]:
        """Check that all workers make the same call. Replicated inputs must match bit for bit, so use the chief's."""
        group, doing = step.backend.group, f"calling `{self._name}`"
        local = [number for number, x in enumerate(tensors) if not is_resident(x, step.backend)]
        common = [number for number in local if number in compiled.whole_inputs or len(tensors[number]) == 1]
        lockstep.agree_on_step(step, doing, {"the arguments": lockstep.describe(tensors), "those on the host": local})
        chiefs = group.from_chief(doing, lambda: {number: tensors[number] for number in common}) if common else {}
        return [chiefs.get(number, tensor) for number, tensor in enumerate(tensors)]


def _cause_of_nan(body: Body, arguments: CallArguments, tensors: list[Tensor]) -> str:
    def replay() -> list[Tensor]:
        call(body, arguments.with_tensors([Tensor(x.shape, x.dtype, x.data) for x in tensors]))
        return []

    return first_cause(replay)


def _forget(variants: "weakref.ref[OrderedDict[Hashable, Variant]]", key: Hashable, _: object) -> None:
    if (cache := variants()) is not None:
        cache.pop(key, None)
