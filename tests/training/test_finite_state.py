"""No step stores NaN or infinity."""

import numpy as np
import pytest

import mirrored
from mirrored import layers, mixed_precision, ops, optimizers
from mirrored.training.compiled import ModelPrograms
from mirrored.training.planning import batch_specs
from tests.helpers import replicas
from tests.training.models import regressor, table, trained

X, Y = table(16)
RULES = [cls for cls in map(optimizers.__dict__.get, optimizers.__all__) if hasattr(cls, "update_step")]
RULES = [cls for cls in RULES if cls not in (optimizers.Optimizer, optimizers.LossScaleOptimizer)]


def state_of(model):
    return [variable.numpy() for variable in (*model.weights, *model.optimizer.variables)]


def assert_refused(model, attempt):
    model.optimizer.built or model.optimizer.build(model.trainable_weights)
    before = state_of(model)
    with pytest.raises(ValueError, match="NaN or infinite"):
        attempt()
    for now, then in zip(state_of(model), before, strict=True):
        np.testing.assert_array_equal(now, then)


def with_late_nan(optimizer):
    """The gradient of the norm of a bias of zeros is NaN, though the loss is finite."""
    last = layers.Dense(3, bias_regularizer=lambda b: ops.sqrt(ops.sum(b * b)))
    model = mirrored.Sequential([mirrored.Input((4,)), layers.Dense(8, "relu"), last])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "float64"])
@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}, {"clipvalue": 1.0, "use_ema": True}])
def test_a_nan_gradient_of_a_late_weight(backend, count, policy, options):
    mixed_precision.set_global_policy(policy)
    model = with_late_nan(optimizers.Adam(**options))
    with replicas(backend, count):
        assert_refused(model, lambda: model.train_on_batch(X, X[:, :3]))


def test_the_backup_stays_finite(tmp_path):
    model, backup = with_late_nan("adam"), mirrored.callbacks.BackupAndRestore(tmp_path, save_freq=1)
    assert_refused(model, lambda: trained(model, X, X[:, :3], callbacks=[backup]))
    model.layers[-1].bias.regularizer = None
    assert all(np.isfinite(array).all() for array in state_of(trained(model, X, X[:, :3], callbacks=[backup])))


def applying(optimizer, weight):
    return mirrored.function(lambda g: optimizer.apply([ops.sum(g, 0)], [weight]) or weight[0])


@pytest.mark.parametrize("rule", RULES, ids=lambda cls: cls.__name__)
def test_every_rule_takes_what_it_can_and_refuses_the_rest(rule, rng):
    """Beside the same rule run at once, which checks each new value."""
    weight, optimizer = mirrored.Variable(rng.normal(size=(3, 4))), rule()
    step = applying(optimizer, weight)
    for size in (1, 0, 1e-30, 1e12, 1e25, 3e38, np.inf, np.nan, 1):
        gradient = (rng.uniform(-1, 1, (3, 4)) * size).astype("float32")
        twin, other = mirrored.Variable(weight.numpy()), rule()
        other.build([twin]), optimizer.built or optimizer.build([weight])
        other.set_weights([variable.numpy() for variable in optimizer.variables])
        wanted = before = [variable.numpy() for variable in (weight, *optimizer.variables)]
        try:
            step(gradient[None])
        except ValueError:
            assert not size <= 1e12
        else:
            other.apply([gradient], [twin])
            wanted = [variable.numpy() for variable in (twin, *other.variables)]
        for now, then in zip((weight, *optimizer.variables), wanted, strict=True):
            assert np.isfinite(now.numpy()).all(), (size, wanted is before)
            np.testing.assert_allclose(now.numpy(), then, rtol=1e-5)


class Rooting(optimizers.Optimizer):
    """It looks like Adam, but what is under its root may be negative."""

    def build(self, variables):
        super().build(variables)
        self.means = self.add_optimizer_variables(variables, "mean")

    def update_step(self, gradient, variable, learning_rate):
        mean = self.means[self._get_variable_index(variable)]
        mean.assign(0.9 * mean + 0.1 * gradient)
        variable.assign_sub(learning_rate * gradient / (ops.sqrt(mean) + 1e-7))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("make", "scale"),
    [
        (lambda: regressor(optimizer=optimizers.Adam()), 1e12),  # the loss and gradients are finite, their squares not
        (lambda: regressor(optimizer=optimizers.SGD(3e38)), 10),
        (lambda: regressor(optimizer=optimizers.Adam(float("nan"))), 1),
        (lambda: regressor(optimizer=optimizers.Adam(epsilon=0)), 0),
        (lambda: regressor(optimizer=Rooting(0.1)), 1),
        (lambda: regressor(layers.Dense(2, kernel_constraint=ops.log)), 1),
        (lambda: regressor(layers.BatchNormalization()), 1e20),
    ],
    ids=["slot", "update", "rate", "zero by zero", "own rule", "constraint", "moving variance"],
)
def test_what_goes_wrong_after_the_gradient(backend, count, make, scale):
    model = make()
    with replicas(backend, count):
        assert_refused(model, lambda: trained(model, X * scale, Y, shuffle=False))


def test_under_loss_scaling_too(backend):
    mixed_precision.set_global_policy("mixed_float16")
    optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(), initial_scale=1.0)
    model = regressor(layers.Dense(2, kernel_constraint=ops.log), optimizer=optimizer)
    with replicas(backend, 2):
        assert_refused(model, lambda: model.train_on_batch(X, Y))


def test_slots_that_someone_has_spoiled_do_not_reach_the_weights():
    model = trained(regressor(), X, Y)
    for slot in model.optimizer.variables[2:4]:
        slot.assign(-np.ones(slot.shape))
    assert all(np.isfinite(array).all() for array in state_of(trained(model, X, Y)))


def test_a_users_own_state(backend):
    best, total = mirrored.Variable(np.full(4, -np.inf)), mirrored.Variable(np.ones(4))

    @mirrored.function
    def step(x):
        best.assign(ops.maximum(best, ops.max(ops.where(x > 0, x, -np.inf), 0)))
        return ops.sum(total.assign(total * ops.sum(x)))

    with replicas(backend, 2):
        float(step(np.array([[0, 1e30, 0, 0], [0, 0, 2, 0]])))
        with pytest.raises(ValueError, match="NaN or infinite"):
            float(step(np.full((2, 4), 1e30)))
    np.testing.assert_allclose([best.numpy(), total.numpy()], [[-np.inf, 1e30, 2, -np.inf], [1e30] * 4])


def test_a_metric_may_be_nan():
    class Ratio(mirrored.Metric):
        def __init__(self):
            super().__init__(name="ratio")
            self.value = mirrored.Variable(0.0)

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign(ops.sum(y_pred * 0) / 0)

        def result(self):
            return self.value

    model = regressor()
    model.compile("sgd", "mse", metrics=[Ratio()])
    assert np.isnan(model.train_on_batch(X, Y)[1])


def test_an_uncompiled_loop_keeps_its_moving_statistics():
    model = mirrored.Sequential([mirrored.Input((4,)), layers.BatchNormalization(), layers.Dense(1)])
    model.compile("sgd", "mse")

    def step(x):
        with mirrored.GradientTape() as tape:
            loss = ops.mean(model(x, training=True) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    step(X)
    np.testing.assert_allclose(model.layers[0].moving_mean, 0.01 * X.mean(0), atol=1e-7)
    assert_refused(model, lambda: step(X * np.nan))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_adapt_stores_no_statistic_that_is_not_finite(value):
    layer, x = layers.Normalization(), X.copy()
    layer.adapt(x)
    before, x[3, 1] = layer.get_weights(), value
    with pytest.raises(ValueError, match="NaN, infinity or huge"):
        layer.adapt(x)
    np.testing.assert_equal(layer.get_weights(), before)


def wide(optimizer):
    model = mirrored.Sequential([mirrored.Input((2304,)), layers.Dense(2304, use_bias=False)])
    model.compile(optimizer, lambda y_true, y_pred: ops.sum(y_true * y_pred, -1))
    return model


@pytest.mark.parametrize("count", [1, 2])
def test_a_large_gradient_is_judged_by_its_operands(backend, count):
    model, ones = wide("adam"), np.ones((2, 2304), "float32")
    with replicas(backend, count):
        model.train_on_batch(ones * 1e6, ones * 1e6)
        assert_refused(model, lambda: model.train_on_batch(ones * 1e10, ones * 1e10))


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "rmsprop"])
@pytest.mark.parametrize(("rows", "passes"), [(8, 0.02), (4096, 1)])
def test_the_check_reads_each_gradient_at_most_once_and_no_slot(optimizer, rows, passes):
    model = wide(optimizer)
    with replicas("cpu") as strategy:
        function = ModelPrograms(model, strategy._placement).function("train")
        instructions = function.program_for(batch_specs(model, rows), mirrored.topology(["cpu"])).instructions
    checked = sum(x.size for i in instructions if i.op in ("max_abs", "all_finite") for x in i.inputs)
    assert 0 < checked <= passes * 2304**2 + 8
    assert sum(any(x.slot.kind == "state" and x.size > 1 for x in i.inputs) for i in instructions) == 2  # use, update
