"""An optimizer's state, to a file and back."""

from typing import Any

from mirrored.optimizers.optimizer import Optimizer
from mirrored.saving import structure
from mirrored.saving.contents import OptimizerState
from mirrored.saving.matching import Pairs, fits


def collect(model: Any) -> dict[str, OptimizerState]:
    """The state of the model's optimizer, and of any others that it or its layers hold as attributes."""
    return {
        path: OptimizerState(optimizer.variables, optimizer.loss_scale_variables, _covers(model, optimizer))
        for path, optimizer in structure.optimizers(model).items()
    }


def _covers(model: Any, optimizer: Optimizer) -> list[int] | None:
    """The positions in `model.weights` that the optimizer has slots for, or None if it has others too.

    They need not be the trainable weights: a GAN's optimizer has only some, and weights may have been frozen since.
    """
    positions = {weight: position for position, weight in enumerate(model.weights)}
    known = all(weight in positions for weight in optimizer._indices)
    return [positions[weight] for weight in optimizer._indices] if known else None


def prepare(model: Any, optimizer: Optimizer, state: OptimizerState) -> None:
    """Make the slots that `state` has values for."""
    if state.covers is None:
        has_slots = len(state.variables) > len(optimizer.variables)
        weights = model.trainable_weights if has_slots and not optimizer.built else []
    else:
        everything = model.weights
        distinct = len(set(state.covers)) == len(state.covers)
        valid = distinct and all(0 <= position < len(everything) for position in state.covers)
        weights = [everything[i] for i in state.covers] if valid and state.covers != _covers(model, optimizer) else []
    if weights:
        optimizer.built = False
        optimizer.build(weights)
        optimizer.built = True


def match(model: Any, optimizer: Optimizer, state: OptimizerState, pairs: Pairs) -> bool:
    """Add the state to `pairs`, if it fits."""
    variables, arrays = optimizer.variables, state.variables
    if pairs.reordered and optimizer._slots.variables:
        return False
    if not fits(variables, arrays) or (state.covers and state.covers != _covers(model, optimizer)):
        return False
    pairs.add("the optimizer", variables, arrays)
    scale = optimizer.loss_scale_variables[: len(state.loss_scale)]  # Keras keeps less of it
    pairs.add("the loss scale", scale, state.loss_scale[: len(scale)])
    return True
