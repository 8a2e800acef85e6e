"""What the adapter translates: shapes, data, callbacks, steps and ops."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mirrored
from tests.helpers import compiled, replicas


@pytest.fixture
def data(rng):
    x = rng.normal(size=(12, 4)).astype("float32")
    return x, x.sum(1, keepdims=True)


def linear():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    return model


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: ops.max_pool(x, 32, padding="same"), (None, None, 3)),
        (lambda x: x[:, :64], (None, None, 3)),
        (lambda x: x[:, :5], (None, None, 3)),
        (lambda x: x[:, 1000:], (None, None, 3)),
        (lambda x: ops.max_pool(x, 1000), (None, None, 3)),
        (lambda x: ops.reshape(x, (ops.shape(x)[0], -1, 125)), (None, None, 125)),
        (lambda x: ops.reshape(x, (-1, 4, 3)), (None, 4, 3)),
        (lambda x: ops.max_pool(x, 20), (None, None, 3)),
        (lambda x: ops.sum(x, 1) + ops.zeros((ops.shape(x)[0], 1)), (None, 3)),
    ],
)
def test_none_stays_none(function, shape):
    assert keras.src.backend.compute_output_spec(function, keras.KerasTensor((None, None, 3))).shape == shape


def test_inferring_a_shape_draws_no_noise():
    def noisy(x):
        return x + keras.random.normal((*ops.shape(x)[:-1], 1 << 40), seed=1)  # more than any memory holds

    shape = keras.src.backend.compute_output_spec(noisy, keras.KerasTensor((None, None, 1))).shape
    assert shape == (None, None, 1 << 40)


def test_a_tensor_may_come_before_a_symbolic_one():
    assert (ops.ones(3) * keras.Input((3,))).shape == (None, 3)


def test_every_kind_of_data_trains_alike(data):
    x, y = data

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return x[4 * index :][:4], y[4 * index :][:4]

    def fit(*given, **options):
        return linear().fit(*given, shuffle=False, validation_data=data, verbose=0, **options).history

    expected = fit(x, y, batch_size=4)
    assert list(expected) == ["loss", "mae", "val_loss", "val_mae"]
    for source in (Batches(), (Batches()[index] for index in range(3))):
        found = fit(source)
        np.testing.assert_allclose(list(found.values()), list(expected.values()), rtol=1e-5)


def test_callbacks_see_groups_of_batches(data):
    model, seen = linear(), []
    model.steps_per_execution = 2
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append((batch, logs["loss"])))
    history = model.fit(*data, batch_size=4, callbacks=[hook], verbose=0).history
    assert [batch for batch, _ in seen] == [1, 3]
    assert seen[-1][1] == pytest.approx(history["loss"][0])


@pytest.mark.parametrize(("group", "steps"), [(1, [3, 1, 3]), (2, [4, 4, 4])])
def test_an_epoch_ends_where_the_data_do(data, group, steps):
    model, ends = linear(), [0]
    model.steps_per_execution = group
    hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(int(model.optimizer.iterations)))
    model.fit(*data, batch_size=3, epochs=3, steps_per_epoch=3, callbacks=[hook], verbose=0)
    assert np.diff(ends).tolist() == steps


def test_keras_backups_resume(data, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def fit(*more):
        model, backup = linear(), keras.callbacks.BackupAndRestore(tmp_path / "backup")
        return model.fit(*data, epochs=4, shuffle=False, callbacks=[backup, *more], verbose=0).history["loss"]

    whole = fit()
    with pytest.raises(KeyboardInterrupt):
        fit(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    assert fit() == whole[2:]


def test_a_subclassed_model_with_its_own_step_is_saved_whole(data, tmp_path):
    class Own(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = layers.Dense(1)

        def call(self, x):
            return self.dense(x)

        def train_step(self, data):
            with mirrored.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    model = Own()
    model.compile(keras.optimizers.SGD(0.2), "mse")
    with replicas("cpu", 2):
        assert model.fit(*data, epochs=60, verbose=0).history["loss"][-1] < 1e-2
    model.save(tmp_path / "own.keras")
    loaded = keras.saving.load_model(tmp_path / "own.keras", {"Own": Own})
    assert loaded.built
    assert int(loaded.optimizer.iterations) == 60
    np.testing.assert_array_equal(loaded.predict_on_batch(data[0]), model.predict_on_batch(data[0]))


def test_a_function_is_traced_again_only_when_a_layer_changes(data):
    model, traces = linear(), []

    @mirrored.function
    def step(x, y):
        traces.append(len(model.trainable_weights))
        with mirrored.GradientTape() as tape:
            loss = ops.mean((model(x) - y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    losses = [float(step(*data)) for _ in range(3)]
    model.layers[0].bias.trainable = False
    step(*data)
    assert traces == [2, 1]
    assert losses == sorted(losses, reverse=True)


def test_gradient_accumulation_and_lora(data):
    model = linear()
    model.layers[0].enable_lora(1)
    model.compile(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2), "mse")
    model.train_on_batch(*data)
    assert not np.any(model.layers[0].kernel.numpy())
    model.train_on_batch(*data)
    assert np.all(model.layers[0].kernel.numpy())


def test_an_eager_step_sees_values(data):
    seen = []
    peek = layers.Lambda(lambda x: seen.append(float(ops.max(x))) or x)
    model, plain = keras.Sequential([keras.Input((4,)), peek, linear()]), linear()
    model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    for each in (model, plain):
        each.fit(*data, batch_size=4, shuffle=False, verbose=0)
    assert seen[-3:] == data[0].reshape(3, -1).max(1).tolist()
    np.testing.assert_allclose(model.get_weights()[0], plain.get_weights()[0], atol=1e-6)


def test_gradients_outside_a_step(data):
    x = data[0]
    np.testing.assert_allclose(ops.grad(ops.sin)(x), np.cos(x), atol=1e-6)
    np.testing.assert_allclose(ops.jvp(lambda a, b: a * b, (x, x), (x, 2 * x))[1], 3 * x * x, rtol=1e-5)


def test_ops_that_need_values_say_so(data):
    assert ops.unique(ops.array([3, 1, 3])).tolist() == [1, 3]
    with pytest.raises(NotImplementedError, match="`nonzero` needs the values"):
        compiled(ops.nonzero, data[0])


def test_a_histogram_finds_its_range_in_a_step(data):
    counts, edges = compiled(lambda x: ops.histogram(ops.ravel(x), 5), data[0], count=2)
    np.testing.assert_array_equal(counts, np.histogram(data[0], 5)[0])
    np.testing.assert_allclose(edges, np.histogram(data[0], 5)[1], atol=1e-6)


def test_integers_narrow_only_if_they_fit():
    assert [ops.convert_to_tensor(np.array([value])).dtype for value in (7, 2**40)] == ["int32", "int64"]
