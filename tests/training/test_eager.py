"""Gradients outside a step, `run_eagerly`, and naming what made a NaN."""

import inspect
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mirrored
from mirrored import GradientTape, callbacks, layers, mixed_precision, ops, optimizers
from mirrored.training.checks import replay
from tests import test_promises as promises
from tests.helpers import replicas
from tests.test_promises import assert_close
from tests.training.models import assert_same_weights, batches_of, classifier, regressor, table, trained

X, Y = table()


def recurrent(rng):
    stack = [layers.Embedding(5, 3, mask_zero=True), layers.LSTM(4, activity_regularizer="l2"), layers.Dense(3)]
    return mirrored.Sequential(stack), rng.integers(0, 5, (promises.ROWS, 4))


BUILDS = [promises.dense, promises.residual, promises.transformer, promises.subclassed, recurrent]
LOSS = mirrored.losses.SparseCategoricalCrossentropy(from_logits=True)


def built(build, optimizer, **options):
    mirrored.utils.set_random_seed(1)
    model, x = build(np.random.default_rng(2))
    model.compile(optimizer, LOSS, metrics=["accuracy"], **options)
    return model, x[:19], Y[:19]


def loop(model, x, y):
    for inputs, labels in batches_of(x, y):
        with GradientTape() as tape:
            loss = model.optimizer.scale_loss(LOSS(labels, model(inputs, training=True)) + sum(model.losses))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return model


@pytest.mark.parametrize("build", BUILDS)
def test_eager_steps_and_an_eager_loop_learn_what_compiled_ones_do(build):
    def results(**options):
        with replicas("cpu", 2):
            model, x, y = built(build, optimizers.SGD(0.02, 0.5), **options)
            logs = trained(model, x, y, shuffle=False, validation_data=(x, y)).history.history
            return [*model.get_weights(), *logs.values(), model.predict(x, 8, verbose=0)]

    wanted = results()
    assert_close(results(run_eagerly=True), wanted)
    weights = loop(*built(build, optimizers.SGD(0.02, 0.5))).get_weights()
    assert_close(weights, wanted[: len(weights)])


def test_loss_scaling_and_accumulation_work_eagerly():
    mixed_precision.set_global_policy("mixed_float16")

    def make(**options):
        return built(promises.dense, optimizers.SGD(0.02, gradient_accumulation_steps=2), **options)

    wanted = trained(*make(), shuffle=False)
    for model in (trained(*make(run_eagerly=True), shuffle=False), loop(*make())):
        assert_close(model.trainable_weights, wanted.trainable_weights, 2e-3)
        assert int(model.optimizer._iterations) == int(wanted.optimizer._iterations) > 1


def test_python_sees_the_whole_batch_of_every_step():
    seen = []

    def look(x):
        seen.append(x.numpy())
        return x if ops.max(x) > 0 else -x

    model = regressor(layers.Lambda(look))
    model.run_eagerly = True
    seen.clear()
    with replicas("cpu", 3):
        trained(model, X, Y, shuffle=False)
    assert_array_equal(np.concatenate(seen), X)
    model.run_eagerly = False
    with pytest.raises(TypeError, match=r"has no value.*run_eagerly"):
        trained(model, X, Y)
    assert len(model._programs.placement.devices) == 3


def test_debug_print_prints_once_a_step(capsys):
    model = regressor(layers.Lambda(lambda x: mirrored.debug.print("{:.0f}", ops.sum(x)) or x))
    model.run_eagerly = True
    trained(model, X[:16], Y[:16], shuffle=False)
    assert capsys.readouterr().out.split() == [f"{x.sum():.0f}" for x in np.split(X[:16], 2)]


def test_an_eager_fit_resumes_in_mid_epoch(tmp_path):
    def fit(folder, *others):
        model = classifier()
        model.run_eagerly = True
        backup = callbacks.BackupAndRestore(tmp_path / folder, save_freq=1)
        return trained(model, X, Y, callbacks=[backup, *others]).history.history

    with pytest.raises(ZeroDivisionError):
        fit("broken", callbacks.LambdaCallback(on_train_batch_end=lambda batch, _: 1 / (batch - 3)))
    assert fit("broken") == fit("whole")


def test_bad_data_change_nothing_eagerly_either():
    model, x = classifier(), X.copy()
    model.run_eagerly, x[19] = True, np.nan
    with pytest.raises(ValueError, match="Label 3"):
        trained(model, X, Y * 0 + 3)
    with pytest.warns(UserWarning, match="step 2 .* row 19"):
        trained(model, x, Y, shuffle=False, callbacks=[callbacks.TerminateOnNaN()])
    assert_close(model.get_weights(), trained(classifier(), X[:16], Y[:16], shuffle=False).get_weights())


def test_gradients_for_inputs_and_for_what_lies_between():
    model = classifier()
    both = mirrored.Model(model.inputs, [model.layers[0].output, model.outputs[0]])

    def gradients(x):
        with GradientTape() as tape:
            tape.watch(x)
            hidden, outputs = both(x * 0.5)
            best = outputs[:, 1]
        return tape.gradient(best, {"x": x, "hidden": hidden})

    x = ops.convert_to_tensor(X)
    eager, compiled, captured = gradients(x), mirrored.function(gradients)(X), mirrored.function(lambda: gradients(x))()
    for name in ("x", "hidden"):
        assert np.abs(eager[name]).max() > 0
        assert_close([np.asarray(compiled[name]), np.asarray(captured[name])], [eager[name].numpy()] * 2)
    assert_array_equal(x, X)


def test_nested_and_reentered_tapes():
    w, x = mirrored.Variable(2.0), ops.convert_to_tensor(3.0)
    with GradientTape() as outer:
        with GradientTape() as inner:
            y = w * x**3
        slope = inner.gradient(y, x)
    assert list(map(float, [slope, *outer.gradient(slope, [x, w])])) == [54, 36, 27]
    w.assign(5)
    with outer:
        z = y * w
    assert list(map(float, outer.gradient(z, [w, x]))) == [27 * 5 + 54, 54 * 5]
    assert outer.gradient(z, mirrored.Variable(1.0)) is None
    assert z.node is None


def test_loops_branches_and_custom_gradients_under_an_eager_tape():
    @ops.custom_gradient
    def doubled_gradient(x):
        return x, lambda g: 2 * g

    x = ops.convert_to_tensor(1.5)
    with GradientTape() as tape:
        y = ops.while_loop(lambda v: v < 4, lambda v: v * v, mirrored.remat(doubled_gradient)(x))
        y = ops.cond(y > 0, lambda: mirrored.function(ops.negative)(y), lambda: y)
    assert_allclose(tape.gradient(y, x), -2 * 4 * 1.5**3)


def test_mistakes_with_a_tape():
    weight, optimizer = mirrored.Variable(np.ones(2)), optimizers.Adam()
    with GradientTape() as tape:
        with pytest.raises(TypeError, match="convert_to_tensor"):
            tape.watch(X)
        with pytest.raises(RuntimeError, match="nest another"), tape:
            pass
        with pytest.raises(ValueError, match="token 9"):
            layers.Embedding(3, 2)(np.array([9]))
        loss = ops.sqrt(ops.sum(weight - 1))
    with pytest.raises(ValueError, match="NaN or infinite"):
        optimizer.apply([tape.gradient(loss, weight)], [weight])
    assert (weight.numpy().tolist(), int(optimizer.iterations)) == ([1, 1], 0)


class Logarithm(layers.Layer):
    def call(self, x):
        masked = ops.where(x > 9, ops.sqrt(-1 - x), x)  # this NaN goes nowhere
        return ops.log(masked - 1)


class Norm(layers.Layer):
    def call(self, x):
        return ops.sqrt(ops.sum(x * x, -1, keepdims=True))


def place_of(cls):
    lines, first = inspect.getsourcelines(cls)
    return re.escape(f"{__file__}, line {first + len(lines) - 1}.")


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_the_error_names_the_operation(backend, run_eagerly):
    cases = {
        f"NaN is made by `log` in layer 'mine', at {place_of(Logarithm)}": [Logarithm(name="mine")],
        f"NaN is made by the gradient of `sqrt` in layer 'mine', at {place_of(Norm)}": [
            layers.Dense(2, kernel_initializer="zeros"),
            Norm(name="mine"),
        ],
    }
    for message, front in cases.items():
        model = regressor(*front, layers.Dense(2, "tanh"))
        model.run_eagerly = run_eagerly
        with replicas(backend, 2), pytest.raises(ValueError, match=message) as caught:
            trained(model, X, Y + 1)
        assert "learning rate" not in str(caught.value)


def test_the_replay_changes_nothing_and_knows_optimizers_variables_and_functions(monkeypatch):
    model = regressor(layers.BatchNormalization(), optimizer=optimizers.SGD(3e38, name="mine"))
    with pytest.raises(ValueError, match=r"`multiply` in optimizer 'mine'.*lower the learning rate"):
        trained(model, X, Y * 100)
    assert_same_weights(model, regressor(layers.BatchNormalization()))
    model.layers[-1].bias.assign([np.nan])
    with pytest.raises(ValueError, match=r"a variable of shape \(1,\)"):
        trained(model, X, Y)
    total = mirrored.Variable(0.0)
    with replicas("cpu"), pytest.raises(ValueError, match=r"infinity is made by `divide`, at .*test_eager"):
        mirrored.function(lambda x: total.assign(1 / ops.min(x)))(X)
    monkeypatch.setattr(replay, "_MOST_BYTES", 100)
    with pytest.raises(ValueError, match="too large to replay"):
        trained(model, X, Y)
