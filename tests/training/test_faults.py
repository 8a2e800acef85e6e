import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import mirrored
from mirrored import callbacks, layers, mixed_precision, ops, optimizers
from mirrored.backends.numpy import backend as numpy_backend
from tests.helpers import replicas
from tests.test_promises import assert_close, assert_mirrored
from tests.training.models import ROWS, assert_same_weights, batches_of, classifier, regressor, table, trained

X, Y = table()


def spoiled(array, row, value=np.nan):
    array = array.astype("float64")
    array.reshape(len(array), -1)[row, -1] = value
    return array


def masked_mse(y_true, y_pred):
    known = ops.logical_not(ops.isnan(y_true))
    return ops.where(known, ops.square(ops.where(known, y_true, 0) - y_pred), 0)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": spoiled(X, 23)}, "`x` has NaN in row 23"),
        ({"x": spoiled(X, 23, 1e300)}, "`x` has infinity .* in row 23"),
        ({"y": spoiled(Y, 23, -np.inf)}, "`y` has infinity .* in row 23"),
        ({"sample_weight": spoiled(np.ones(ROWS), 23)}, "`sample_weight` has NaN in row 23"),
    ],
)
def test_data_that_spoil_the_loss_are_named_and_change_no_weight(backend, count, change, message):
    with replicas(backend, count):
        model, wanted = regressor(), trained(regressor(), X[:16], Y[:16], sample_weight=np.ones(16), shuffle=False)
        with pytest.raises(ValueError, match=f"step 2 .*{message}"):
            trained(model, **{"x": X, "y": Y, "sample_weight": np.ones(ROWS), **change}, shuffle=False)
        assert_same_weights(model, wanted)
        assert int(trained(model, X, Y).optimizer.iterations) == 2 + 7


def test_the_row_is_the_users_however_the_data_come(backend):
    x, y = table(400)
    frame = pd.DataFrame(spoiled(x, 391), columns=list("abcd"))
    cases = {
        "`x` has NaN in row 391, column 'd'": {"x": frame, "y": y, "epochs": 3},
        r"The loss is NaN or infinite\. `x` has NaN in row 391": {"x": frame, "y": y, "validation_split": 0.1},
        r"`validation_data\[0\]` has NaN in row 391": {"x": x, "y": y, "validation_data": (frame, y)},
        "`x` has NaN in row 7 of batch 48": {"x": iter(batches_of(frame.to_numpy(), y))},
        "Label NaN .* `y` has NaN in row 391": {"x": x, "y": spoiled(y, 391)},
    }
    for message, arguments in cases.items():
        model = classifier() if "Label" in message else regressor(layers.Dense(4))
        with replicas(backend, 2), pytest.raises(ValueError, match=message):
            trained(model, **arguments)


@pytest.mark.parametrize(
    "make",
    [
        optimizers.Adam,
        optimizers.RMSprop,
        lambda: optimizers.SGD(momentum=0.9, clipnorm=1.0),
        lambda: optimizers.AdamW(gradient_accumulation_steps=2),
    ],
)
def test_a_nan_that_hides_from_the_loss_but_not_from_the_gradient(backend, make):
    hiding = [layers.Dense(4), layers.Activation(lambda x: ops.where(x > 0, x, 0))]
    with replicas(backend, 2):
        model = regressor(*hiding, optimizer=make())
        with pytest.raises(ValueError, match="`x` has NaN in row 23"):
            trained(model, spoiled(X, 23), Y, shuffle=False)
    assert all(np.isfinite(variable.numpy()).all() for variable in (*model.weights, *model.optimizer.variables))


def test_nan_that_the_model_masks_is_no_fault_and_takes_no_blame(backend):
    def model():
        return regressor(layers.Activation(lambda x: ops.where(ops.isnan(x), 0, x)), loss=masked_mse)

    x, y = np.where(X == 0, np.nan, X), spoiled(Y, slice(None, None, 2))
    with replicas(backend, 2):
        assert_same_weights(trained(model(), x, y, validation_split=0.2), trained(model(), X, y, validation_split=0.2))
        with pytest.raises(ValueError, match=r"`y` has infinity [^.]* in row 23\. Fill"):
            trained(model(), x, spoiled(y, 23, np.inf))


def test_a_users_own_step_is_guarded_too(backend):
    class Own(mirrored.Sequential):
        def train_step(self, data):
            with mirrored.GradientTape() as tape:
                cost = ops.mean(ops.square(self(data) - data))
            for weight, gradient in zip(self.weights, tape.gradient(cost, self.weights), strict=True):
                weight.assign_sub(0.01 * gradient)
            return {"cost": cost}

    model = Own([mirrored.Input((4,)), layers.Dense(4)])
    model.compile()
    with replicas(backend, 2), pytest.raises(ValueError, match="`x` has NaN in row 23"):
        trained(model, spoiled(X, 23))
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_a_loss_that_diverges_stops_an_endless_fit_with_advice(backend):
    model, taken = regressor(optimizer=optimizers.SGD(1e12)), itertools.count()
    with replicas(backend, 2), pytest.raises(ValueError, match="lower the learning rate"):
        model.fit(((X, Y) for _ in taken), verbose=0)
    assert next(taken) < 50
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_a_test_loss_that_is_infinite_on_finite_data_is_a_result():
    assert regressor().evaluate(X, spoiled(Y, 3, 1e30), verbose=0) == np.inf


@pytest.mark.parametrize("rows", [ROWS, 800])
def test_terminate_on_nan_ends_the_fit_without_an_error(backend, rows, capsys):
    x, y = table(rows)
    with replicas(backend, 2), pytest.warns(UserWarning, match="`x` has NaN in row 23"):
        model = trained(regressor(), spoiled(x, 23), y, epochs=3, shuffle=False, callbacks=[callbacks.TerminateOnNaN()])
    with replicas(backend, 2):
        assert_same_weights(model, trained(regressor(), x[:16], y[:16], shuffle=False))
    np.testing.assert_array_equal(model.history.history["loss"], [np.nan])
    assert "nan" in capsys.readouterr().out


def test_loss_scaling_skips_a_bad_row_and_names_it(backend):
    mixed_precision.set_global_policy("mixed_float16")
    optimizer, statistics = optimizers.LossScaleOptimizer(optimizers.SGD(), initial_scale=8.0), []
    model = regressor(norm := layers.BatchNormalization(), optimizer=optimizer)
    note = callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: statistics.append([norm.moving_mean.numpy(), norm.moving_variance.numpy()])
    )
    with replicas(backend, 2), pytest.warns(UserWarning, match="skipped.*`x` has infinity .* row 9"):
        trained(model, spoiled(X[:32], 9, np.inf), Y[:32], shuffle=False, callbacks=[note])
    assert [np.array_equal(a, b) for a, b in itertools.pairwise(statistics)] == [True, False, False]
    assert np.isfinite(model.predict(X, verbose=0)).all()


@pytest.mark.parametrize("token", [5, -1])
def test_a_token_out_of_range_is_never_wrapped(backend, token):
    model = regressor(layers.Embedding(5, 2), layers.Flatten())
    before = model.get_weights()
    with replicas(backend, 2):
        for run in (lambda x: model.train_on_batch(x, Y), model.predict_on_batch):
            with pytest.raises(ValueError, match=f"token {token}, .* 0 to 4"):
                run(spoiled(X, 49, token))
    assert_close(model.get_weights(), before, tolerance=0)


def test_a_last_batch_of_one_row_on_four_replicas(backend):
    with replicas(backend, 4):
        model = trained(classifier(), X[:9], Y[:9])
    with replicas("cpu"):
        wanted = trained(classifier(), X[:9], Y[:9])
    assert_close(*([*m.get_weights(), m.history.history["loss"]] for m in (model, wanted)))


class Failing(mirrored.utils.PyDataset):
    num_batches = 20

    def __getitem__(self, index):
        if index == 2:
            raise self.error
        return X, Y


def test_the_users_exceptions_come_out_as_themselves(backend):
    def fail(*_):
        raise error

    def generator():
        yield X, Y
        fail()

    dataset = Failing(workers=2)
    for error, arguments in [
        (ValueError("mine"), {"x": generator()}),
        (StopIteration(), {"x": X, "y": Y, "callbacks": [callbacks.LambdaCallback(on_train_batch_end=fail)]}),
        (KeyError("mine"), {"x": dataset}),
    ]:
        model, dataset.error = classifier(), error
        with replicas(backend, 2):
            with pytest.raises(type(error)) as caught:
                trained(model, **arguments)
            assert caught.value is error
            assert_mirrored(trained(model, X, Y), 2)


def test_an_error_in_one_replica_comes_out_and_names_the_device(monkeypatch):
    bind, model, error, armed = numpy_backend.bind, classifier(), ArithmeticError("broken"), []

    def failing(instruction, *arguments):
        call = bind(instruction, *arguments)

        def run():
            if instruction.stream.replica == 1 and armed:
                raise error
            call()

        return run

    monkeypatch.setattr(numpy_backend, "bind", failing)
    arm = callbacks.LambdaCallback(on_train_batch_end=lambda batch, _: armed.append(batch))
    with replicas("cpu", 3):
        with pytest.raises(ArithmeticError, match="step 1 on cpu") as caught:
            trained(model, X, Y, shuffle=False, callbacks=[arm])
        armed.clear()
        assert_same_weights(model, trained(classifier(), X[:8], Y[:8], shuffle=False))
    assert caught.value is error


def test_ctrl_c_does_not_wait_for_a_slow_worker(backend):
    class Slow(Failing):
        def __getitem__(self, index):
            if index == 3:
                started.wait(10)
                os.kill(os.getpid(), signal.SIGINT)
                released.wait(10)
                finished.set()
            return X, Y

    started, released, finished, model = threading.Event(), threading.Event(), threading.Event(), classifier()
    start = callbacks.LambdaCallback(on_train_batch_end=lambda *_: (started.set(), time.sleep(0.01)))
    with replicas(backend, 2):
        with pytest.raises(KeyboardInterrupt):
            trained(model, Slow(workers=2), shuffle=False, callbacks=[start])
        assert not finished.is_set()
        released.set()
        assert_mirrored(model, 2)
        trained(model, X, Y)


SCRIPT = """
import sys, numpy as np, mirrored
class Data(mirrored.utils.PyDataset):
    num_batches = 50
    def __getitem__(self, index):
        return np.ones((4, 2)), np.ones(4)
with mirrored.MirroredStrategy([sys.argv[1]] * 2):
    model = mirrored.Sequential([mirrored.layers.Dense(1)])
    model.compile("sgd", "mse")
    half_read = iter(Data(workers=2))
    model.fit(half_read, steps_per_epoch=2, verbose=0)
"""


def test_a_script_that_closes_nothing_exits_quietly(backend):
    device = mirrored.list_devices(backend)[0].name
    root = os.path.dirname(os.path.dirname(mirrored.__file__))
    done = subprocess.run([sys.executable, "-c", SCRIPT, device], capture_output=True, cwd=root, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_threads_train_their_own_models_and_share_one_to_predict(backend):
    def train(model):
        with replicas(backend, 2):
            return trained(model, X, Y, epochs=5, shuffle=False)

    def predict(start):
        return shared.predict(X[start:], 8, verbose=0)

    wanted = [train(classifier()), train(regressor())]
    with ThreadPoolExecutor(4) as pool:
        for model, alone in zip(pool.map(train, [classifier(), regressor()]), wanted, strict=True):
            assert_same_weights(model, alone)
        shared = wanted[0]
        assert_close(pool.map(predict, [0, 8, 16, 24] * 3), list(map(predict, [0, 8, 16, 24] * 3)), tolerance=0)
