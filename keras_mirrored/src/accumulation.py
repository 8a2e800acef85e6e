"""Keras's gradient accumulation in the form that the compiler knows, so that only an update exchanges gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from keras import ops
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.optimizers.base_optimizer import BaseOptimizer

from mirrored.graph.elementwise import where
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import Cycle, Trace, active_trace


@contextmanager
def replaced(optimizer: Any, **methods: Any) -> Iterator[None]:
    """Inside, the optimizer has these methods in place of its class's."""
    with ExitStack() as undo:
        for name, method in methods.items():
            vars(optimizer)[name] = method
            undo.callback(vars(optimizer).pop, name, None)
        yield


def accumulates(optimizer: Any) -> bool:
    """Whether it accumulates gradients, and in Keras's own way."""
    inner = _inner(optimizer)
    is_usual = type(inner)._backend_apply_gradients is BaseOptimizer._backend_apply_gradients
    return bool(inner.gradient_accumulation_steps) and is_usual


def apply_in_cycles(optimizer: Any, step: Trace, *arguments: Any, **named: Any) -> Any:
    """Call `optimizer.apply`, and tell the trace of the `step` when an update is due and which variables are sums."""
    apply, inner = partial(type(optimizer).apply, optimizer, *arguments, **named), _inner(optimizer)
    if active_trace() is not step or in_stateless_scope():  # then the stored counter does not predict the updates
        return apply()
    steps, start, sums = inner.gradient_accumulation_steps, len(step.nodes), list[Any]()
    due = (inner._iterations.value + 1) % steps == 0
    with replaced(inner, _backend_apply_gradients=partial(_accumulate, inner, due, sums)):
        result = apply()
    step.cycles.append(Cycle(inner._iterations.storage, steps, due))
    if not any(node.op.is_control_flow for node in step.nodes[start:]):  # partial sums would be exchanged to enter it
        step.accumulators.update(variable.storage for variable in sums)
    return result


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _accumulate(optimizer: Any, due: Tensor, sums: list[Any], gradients: list[Any], weights: list[Any]) -> None:
    """Replace `_backend_apply_gradients`, which hides the flag that is `due`. Appends the accumulators to `sums`."""
    own = [optimizer._accumulated_gradients[optimizer._get_variable_index(weight)] for weight in weights]
    totals = list(map(ops.add, own, gradients))
    for accumulator, total in zip(own, totals, strict=True):
        accumulator.assign(total)
    sums += own

    def update() -> None:
        means = optimizer._clip_gradients([total / optimizer.gradient_accumulation_steps for total in totals])
        optimizer._apply_weight_decay(weights)
        optimizer._backend_update_step(means, weights, optimizer.learning_rate)

    ops.cond(due, update, lambda: None)
    for accumulator in optimizer._accumulated_gradients:
        if accumulator is not None:
            accumulator.assign(where(due, 0, accumulator.value))
    optimizer._update_model_variables_moving_average(optimizer._trainable_variables)
    if optimizer.use_ema and optimizer.ema_overwrite_frequency:
        optimizer._backend_maybe_overwrite_model_variables(optimizer._trainable_variables)
