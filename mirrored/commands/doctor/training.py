"""Checks that train one small model in two places, and compare the weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mirrored import config, layers, mixed_precision, optimizers, seeds
from mirrored.devices.device import Scope
from mirrored.graph.tensor import Array
from mirrored.models import Model, Sequential

# The relative error allowed in a weight's change. A wrong kernel gives an error of about 1.
_TOLERANCES = {"float32": 0.01, "mixed_float16": 0.1, "mixed_bfloat16": 0.2}


class Workload(NamedTuple):
    model: Model
    batch_size: int
    rows: int


def convolutional() -> Workload:
    """A small CNN. Its last batch has one row, to test the case in which every replica computes the same row."""
    convolutions = [layers.Conv2D(32, 3, activation="tanh") for _ in range(2)]
    rest = [layers.BatchNormalization(), layers.Flatten(), layers.Dense(8)]
    return Workload(Sequential([layers.Input((8, 8, 32)), *convolutions, *rest]), 16, 49)


def attentive() -> Workload:
    x = layers.Input((24, 64))
    attended = layers.MultiHeadAttention(2, 32, use_bias=False)(x, x, use_causal_mask=True)
    return Workload(Model(x, layers.Dense(8)(layers.Dense(64, "relu")(x + attended))), 8, 32)


def wide() -> Workload:
    """A model with a 1 MiB gradient, to test each algorithm's path for large buckets.

    The batch is large too, so that the compiler reduces that gradient and does not gather its operands instead.
    """
    stack = [layers.Dense(512, "tanh"), layers.Dense(512, "tanh"), layers.Dense(8)]
    return Workload(Sequential([layers.Input((8,)), *stack]), 1024, 2048)


def agreement(build: Callable[[], Workload], scope: Scope, reference: Scope, policy: str = "float32") -> str:
    """Train in `scope` and in `reference`, and raise unless the weights change alike."""
    got, wanted = (_changes(build, each, policy) for each in (scope, reference))
    error = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, wanted, strict=True)])
    if not error <= (allowed := _TOLERANCES[policy]):
        raise RuntimeError(f"The changes to a weight differ by {error:.0%}, where {allowed:.0%} is allowed.")
    return f"the weights agree to {error:.1e} of their change"


def _changes(build: Callable[[], Workload], scope: Scope, policy: str) -> list[Array]:
    """What an epoch adds to each weight."""
    config.set_tf32(False)
    mixed_precision.set_global_policy(policy)
    seeds.set_random_seed(0)
    with scope:
        model, batch_size, rows = build()
        rng = np.random.default_rng(0)
        x, y = (rng.normal(size=(rows, *filter(None, each.shape))) for each in (*model.inputs, *model.outputs))
        # A fixed scale keeps small gradients from vanishing in float16, and never skips a step.
        model.compile(optimizers.SGD(0.01, momentum=0.5, loss_scale_factor=256), "mse", auto_scale_loss=False)
        initial = model.get_weights()
        model.fit(x, y, batch_size, verbose=0)
        _check_mirrored(model, len(scope.devices))
        return [new - old for new, old in zip(model.get_weights(), initial, strict=True)]


def _check_mirrored(model: Model, replicas: int) -> None:
    for weight in model.weights:
        if len({weight.storage.on_replica(replica).tobytes() for replica in range(replicas)}) > 1:
            raise RuntimeError(f"The replicas' copies of {weight.path} have drifted apart.")
