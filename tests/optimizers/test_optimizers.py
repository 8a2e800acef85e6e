import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mirrored import ops, optimizers
from mirrored.runtime.function import Function
from mirrored.tape import GradientTape
from mirrored.variables import Variable
from tests.helpers import replicas


class Halving(optimizers.schedules.LearningRateSchedule):
    def __init__(self, start):
        self.start = start

    def __call__(self, step):
        return self.start * 0.5 ** ops.cast(step, "float32")


class Momentum(optimizers.Optimizer):
    """Written as Keras's guide does."""

    def __init__(self, learning_rate=0.1, **kwargs):
        super().__init__(learning_rate=learning_rate, **kwargs)

    def build(self, variables):
        if self.built:
            return
        super().build(variables)
        self.momenta = [self.add_variable_from_reference(v, name="momentum") for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        m = self.momenta[self._get_variable_index(variable)]
        self.assign(m, m * 0.9)
        self.assign_sub(m, gradient * learning_rate)
        self.assign_add(variable, m)


def descent(optimizer, weight, backend="cpu", count=1, scaled=True, statistic=None):
    """A compiled step whose gradient is the mean of the rows that it is given."""

    def step(rows):
        with GradientTape() as tape:
            loss = ops.sum(ops.mean(rows, axis=0) * weight)
            if statistic is not None:
                statistic.assign_add(ops.mean(rows * rows))
            loss = optimizer.scale_loss(loss) if scaled else loss
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    function = Function(step, replicas(backend, count).devices)
    return lambda rows: function(np.asarray(rows, "float32"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.SGD(Halving(0.5), momentum=0.9, nesterov=True, clipvalue=0.2),
        lambda: optimizers.AdamW(0.1, amsgrad=True, global_clipnorm=0.5, gradient_accumulation_steps=2),
        lambda: optimizers.LossScaleOptimizer(optimizers.RMSprop(0.1, centered=True, momentum=0.5), 8, 2),
        lambda: Momentum(loss_scale_factor=4),
    ],
)
def test_compiled_steps_match_eager_ones(rng, backend, make):
    start, batches = rng.normal(size=3), rng.normal(size=(5, 4, 3))
    (traced, weight), (eager, expected) = ((make(), Variable(start)) for _ in range(2))
    step = descent(traced, weight, backend, count=2)
    for rows in batches:
        step(rows)
        eager.apply([rows.mean(0)], [expected])
    for ours, theirs in zip([weight, *traced.variables], [expected, *eager.variables], strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


def test_a_new_learning_rate_needs_no_new_trace(backend):
    optimizer, weight = optimizers.SGD(1.0), Variable([0.0])
    step = descent(optimizer, weight, backend)
    step([[1]])
    optimizer.learning_rate = 0.5
    step([[1]])
    optimizer.learning_rate.assign(0.25)
    step([[1]])
    assert (float(weight), int(optimizer.iterations)) == (-1.75, 3)


def test_a_schedule_sees_steps_from_zero_and_round_trips():
    optimizer, weight = optimizers.SGD(Halving(1.0)), Variable([0.0])
    for _ in range(3):
        optimizer.apply([[1.0]], [weight])
    assert (float(weight), float(optimizer.learning_rate), len(optimizer.variables)) == (-1.75, 0.125, 1)
    assert optimizers.deserialize(optimizers.serialize(optimizer), {"Halving": Halving}).learning_rate == 1
    with pytest.raises(TypeError, match="schedule"):
        optimizer.learning_rate = 0.1


@pytest.mark.parametrize("make", [Momentum, lambda: optimizers.SGD(0.1, momentum=0.9)])
def test_weights_may_become_trainable_later(make):
    optimizer, late, early = make(), Variable([0.0, 0.0]), Variable([0.0])
    optimizer.apply([[1.0]], [early])
    optimizer, early = copy.deepcopy((optimizer, early))
    optimizer.apply([[1.0, 1.0], [1.0]], [late, early])
    assert_allclose([*late.numpy(), *early.numpy()], [-0.1, -0.1, -0.29], rtol=1e-6)
    assert [slot.shape for slot in optimizer.variables[2:]] == [(2,), (1,)]


def test_decay_spares_what_is_excluded_and_constraints_come_last():
    kernel, bias, other, capped = (Variable([1.0], name=name) for name in ("kernel", "bias", "other", "capped"))
    capped.constraint = lambda w: ops.maximum(w, 0.75)
    optimizer = optimizers.SGD(1.0, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([other], ["bias"])
    optimizer.apply([[0.0]] * 4, [kernel, bias, other, capped])
    assert [float(w) for w in (kernel, bias, other, capped)] == [0.5, 1, 1, 0.75]


def test_missing_gradients():
    a, b = Variable([1.0], name="a"), Variable([1.0], name="b")
    with pytest.warns(UserWarning, match="will not train: b"):
        optimizers.SGD(1.0).apply([[1.0], None], [a, b])
    assert (float(a), float(b)) == (0, 1)
    with pytest.raises(ValueError, match="No variable has a gradient"):
        optimizers.SGD().apply([None], [a])


@pytest.mark.parametrize(
    "options",
    [
        {"ema_momentum": 2, "use_ema": True},
        {"clipnorm": 1, "clipvalue": 1},
        {"gradient_accumulation_steps": 1},
        {"beta_1": 2},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        optimizers.Adam(**options)


@pytest.mark.parametrize("bad", [np.inf, 1e30], ids=["gradient", "statistic"])
def test_an_overflow_on_one_replica_skips_the_step(backend, bad):
    optimizer = optimizers.LossScaleOptimizer(optimizers.Adam(0.1), initial_scale=8, dynamic_growth_steps=2)
    weight, statistic, scale = Variable([0.0]), Variable(0.0), optimizer.loss_scale_variables[1]
    step = descent(optimizer, weight, backend, count=2, statistic=statistic)
    step([[1], [2]])
    state = [weight, statistic, *optimizer.variables]
    before = [variable.numpy() for variable in state]
    step([[1], [bad]])
    for variable, value in zip(state, before, strict=True):
        assert_array_equal(variable, value)
    scales = [float(scale)]
    for _ in range(2):
        step([[1], [2]])
        scales.append(float(scale))
    assert (scales, int(optimizer.iterations)) == ([4, 4, 8], 3)


@pytest.mark.parametrize("scaled", [True, False])
def test_a_step_is_right_with_or_without_scale_loss(scaled):
    weight = Variable([0.0])
    descent(optimizers.LossScaleOptimizer(optimizers.SGD(1.0)), weight, scaled=scaled)([[3]])
    assert float(weight) == -3


def test_a_collapsed_scale_stops_training(backend):
    optimizer, weight = optimizers.LossScaleOptimizer("sgd"), Variable([0.0])
    step = descent(optimizer, weight, backend)
    with pytest.raises(ValueError, match="mixed_bfloat16"):
        list(map(step, [[[np.nan]]] * 50))
    assert (float(optimizer.loss_scale_variables[1]), float(weight)) == (1, 0)
    step([[1]])
    assert float(weight) < 0


def test_configs_round_trip():
    optimizer = optimizers.LossScaleOptimizer(optimizers.AdamW(0.5, 0.1, amsgrad=True, clipnorm=2), 64)
    optimizer.learning_rate = 0.25
    again = optimizers.get(optimizers.serialize(optimizer))
    assert (again.learning_rate, again.weight_decay, again.amsgrad, again.clipnorm) == (0.25, 0.1, True, 2)
    assert again.loss_scale_variables[1] == 64
    keras_2 = {"class_name": "Custom>SGD", "config": {"momentum": 0.5, "jit_compile": False}}
    assert optimizers.get(keras_2).momentum == 0.5
